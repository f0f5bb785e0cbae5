"""The whole programs run as their names say, here at small sizes."""

import random

import pytest
import torch

from cudakern.acceleration.blocks.known import Block
from cudakern.bench import accuracy, program_models, programs, timing


@pytest.fixture(autouse=True)
def _small_decoders(monkeypatch, everywhere):
    for sizes in (program_models._LLAMA, program_models._QWEN):
        for name in {"hidden_size", "intermediate_size", "moe_intermediate_size"} & sizes.keys():
            monkeypatch.setitem(sizes, name, 64)


@pytest.mark.parametrize(
    ("text", "dtype", "trained"),
    [
        ("mobilenetv3,fp32,b2,n32,nhwc", torch.float32, 0),
        ("bert,train,b2,n8,l1", torch.float32, 21),
        ("llama,generate,b1,n8,l1", torch.bfloat16, 0),
        ("llama,lora,b2,n8,l1", torch.bfloat16, 4),
        ("qwen3-moe,bf16,b1,n8,l1", torch.bfloat16, 0),
    ],
)
def test_a_case(text, dtype, trained):
    case = programs.case(text)
    _, ours, peer = inputs = case.make_inputs("cpu")
    assert {each.dtype for each in ours.parameters()} == {dtype}
    assert [any(isinstance(x, Block) for x in m.modules()) for m in (ours, peer)] == [True, False]
    assert ours.training == bool(trained)
    assert not trained or sum(each.requires_grad for each in ours.parameters()) == trained
    result = case.ours(*inputs)
    assert "generate" not in text or result.shape == (1, 8 + 16)
    assert accuracy.check_case(case, inputs)["accurate"]


def test_the_unet_keeps_its_inputs_shape():
    assert program_models.UNet((32, 64))(torch.randn(2, 3, 8, 8)).shape == (2, 3, 8, 8)


@pytest.mark.parametrize(("jitter", "most_seconds"), [(0, 2), (0.3, 8)])
def test_a_hosts_drift_does_not_move_the_ratio(monkeypatch, jitter, most_seconds):
    draw, spent = random.Random(0), []

    def loop(contender, _, calls):
        drift = 1 + len(spent) // 7 % 2  # the host's speed changes within some rounds
        spent.append(calls * contender() * (drift + draw.uniform(0, jitter) if jitter else 1))
        return 0, spent[-1] / calls

    monkeypatch.setattr(timing, "loop", loop)
    ours, first, second = timing.step_times(lambda: 5000, lambda: 10_000)
    assert (first / ours, second / ours) == pytest.approx((2, 2), rel=0.04)
    assert most_seconds / 8 < sum(spent) / 1e6 < most_seconds
