"""The models of torchvision, timm and transformers give the same results after `accelerate`."""

import copy
import pickle

import pytest
import timm
import torch
import transformers
from torch.testing import assert_close

import cudakern as ck
from cudakern.acceleration.blocks.known import Block
from cudakern.acceleration.blocks.table import ENTRIES
from cudakern.bench.accuracy import judge
from tests.accelerate.architectures import ARCHITECTURES, LAYERS, WIDTH, in_each_layer
from tests.accelerate.compare import (
    TOLERANCES,
    assert_alike,
    assert_same,
    before_and_after,
    fusions,
    images,
    randomised,
    results,
)

pytestmark = pytest.mark.usefixtures("everywhere")


def pair(name, device, dtype=torch.float64):
    architecture = ARCHITECTURES[name]
    return *before_and_after(architecture.make(), device, dtype), architecture.input(device).to(
        dtype
    )


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_same_outputs_gradients_and_statistics(device, name):
    before, after, x = pair(name, device)
    _, inferred = assert_same(before.eval(), after.eval(), x)
    assert ARCHITECTURES[name].fused in (None, inferred)
    assert_same(before.train(), after.train(), x)


@pytest.mark.parametrize("is_input_last", [False, True])
@pytest.mark.parametrize("are_weights_last", [False, True])
@pytest.mark.parametrize(
    "name", ["torchvision/mobilenet_v2", "torchvision/regnet", "timm/seresnet"]
)
def test_each_layout_gives_pytorchs(name, is_input_last, are_weights_last):
    before, after, x = pair(name, "cpu")
    layouts = torch.contiguous_format, torch.channels_last
    seen = [], []
    for model, strides in zip((before, after), seen, strict=True):
        model.to(memory_format=layouts[are_weights_last]).eval()
        pool = [each for each in model.modules() if isinstance(each, torch.nn.Conv2d)][7]
        pool.register_forward_pre_hook(
            lambda _, x, found=strides: found.append(x[0].stride(1) == 1)
        )
    assert_same(before, after, x.contiguous(memory_format=layouts[is_input_last]))
    assert seen[0] == seen[1]


def test_every_entry_of_the_table_is_some_librarys_block():
    others = [
        timm.layers.ConvNormAct(4, 4),
        timm.layers.ConvMlp(4),
        torch.nn.TransformerDecoderLayer(8, 2),
        *(each.make() for each in ARCHITECTURES.values()),
    ]
    blocks = [x for each in others for x in ck.accelerate(each).modules() if isinstance(x, Block)]
    used = {id(each._entry) for each in blocks}
    assert not [each.classes for each in ENTRIES if id(each) not in used]


def test_training_fuses_each_norm_and_each_mlp(device):
    before, after, x = pair("timm/resnet50", device)
    assert assert_same(before, after, x)[0] == ARCHITECTURES["timm/resnet50"].fused
    before, after, x = pair("transformers/bert", device)  # its dropout comes before the add
    assert assert_same(before.train(), after.train(), x)[0] == in_each_layer("linear gelu")


def test_esmfold2s_mlp(device):
    module = pytest.importorskip("transformers.models.esmfold2.modeling_esmfold2")
    before, after = before_and_after(module.EsmFold2SwiGLU(WIDTH, 24), device, torch.float32)
    assert assert_same(before, after, torch.randn(1, 5, 5, WIDTH, device=device))[1] == {
        "halves silu": 1
    }


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        *("torchvision/resnet18", "torchvision/efficientnet", "timm/mobilenetv3", "timm/convnext"),
        *("transformers/llama", "transformers/bert", "transformers/gpt2", "transformers/t5_gated"),
    ],
)
def test_is_as_accurate_in_bf16(name):
    before, after, x = pair(name, "cuda", torch.bfloat16)
    x = torch.cat([x.normal_().clone() for _ in range(64)])
    with torch.no_grad(), fusions() as seen:
        found = after.eval()(x), before.eval()(x), before.double()(x.double())
    assert seen and found[2].any() and judge(*found).accurate


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_is_as_accurate_under_autocast(device, layout):
    model = randomised(timm.create_model("resnet10t", channels=(16,) * 4, num_classes=128))
    model = model.to(device, memory_format=layout)
    x = images(device, 16, 3, 32, 32).contiguous(memory_format=layout)
    exact = results(copy.deepcopy(model).double(), x)
    with torch.autocast(device, torch.bfloat16), fusions() as seen:
        ours = results(ck.accelerate(copy.deepcopy(model)), x.float())
        peers = results(model, x.float())
    assert seen["conv norm add relu"] == 4
    for name in ("y", "x", "layer1.0.conv1.weight", "fc.weight"):
        assert ours[name].dtype == peers[name].dtype
        assert judge(ours[name], peers[name], exact[name]).accurate, name


@pytest.mark.parametrize("name", ["transformers/mixtral", "transformers/qwen3_moe"])
def test_experts_are_as_accurate_under_autocast(device, name):
    model = randomised(ARCHITECTURES[name].make()).model.layers[0].mlp.experts.to(device)
    x, scores = images(device, 256, WIDTH), torch.rand(256, model.num_experts, device=device)
    weights, index = scores.topk(2)

    def run(experts, x):
        return results(experts, x, lambda x: experts(x, index, weights.to(x.dtype)))

    exact, after = run(copy.deepcopy(model).double(), x), ck.accelerate(copy.deepcopy(model))
    with torch.autocast(device, torch.bfloat16), fusions() as seen:
        ours, peers = run(after, x.float()), run(model, x.float())
    assert seen == {"grouped": 2}
    for key in exact:
        assert ours[key].dtype == peers[key].dtype
        assert judge(ours[key], peers[key], exact[key]).accurate, key


@pytest.mark.parametrize("size", [(7, 8), (1, 2), (10, 9)])
@pytest.mark.parametrize(
    ("taps", "stride", "dilation"), [(3, 2, 1), ((2, 5), (3, 1), 2), (1, 4, 1)]
)
def test_timms_same_padding(device, size, taps, stride, dilation):
    layer = timm.layers.Conv2dSame(4, 6, taps, stride, dilation=dilation, groups=2)
    before, after = before_and_after(torch.nn.Sequential(layer, torch.nn.ReLU()), device)
    after = pickle.loads(pickle.dumps(after))
    assert isinstance(after[0], timm.layers.Conv2dSame) and isinstance(after[0], ck.nn.Conv2d)
    assert assert_same(before, after, images(device, 2, 4, *size))[1] == {"conv relu": 1}


def test_timms_checkpointing_and_sync_batch_norm(device):
    before, after, x = pair("timm/efficientnet_v2", device)
    before.set_grad_checkpointing(), after.set_grad_checkpointing()
    assert any("norm" in each for each in assert_same(before, after, x)[0])
    before, after = map(timm.layers.convert_sync_batchnorm, (before, after))
    assert not any("norm" in each for each in assert_same(before, after, x)[0])


def test_frozen_norms(device):
    from torchvision import models, ops  # noqa: PLC0415

    model = models.resnet18(num_classes=8, norm_layer=ops.FrozenBatchNorm2d)
    before, after = before_and_after(model, device)
    _, inferred = assert_same(before, after, images(device, 2, 3, 33, 36))
    assert inferred == ARCHITECTURES["torchvision/resnet18"].fused
    x = torch.randn(2, 64, 8, 8, device=device)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):  # its result is then in fp32
        assert after.layer1.float()(x).dtype == before.layer1.float()(x).dtype == torch.float32


@pytest.mark.parametrize("reentrant", [False, True])
def test_transformers_checkpointing(device, reentrant):
    before, after, x = pair("transformers/llama", device)
    for each in (before, after):
        each.train().model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert assert_same(before, after, x)[0] == in_each_layer(*("pair silu", "linear add") * 2)


def test_a_language_model_generates_and_saves(device, tmp_path):
    config = ARCHITECTURES["transformers/llama"].make().model.config
    before, after = before_and_after(transformers.LlamaForCausalLM(config), device)
    ids = torch.randint(3, 32, (2, 5), device=device)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    with fusions() as seen:
        generated = pickle.loads(pickle.dumps(after)).generate(ids, **options)
    assert seen == {"pair silu": 3 * LAYERS, "linear add": 3 * LAYERS}
    assert torch.equal(generated, before.generate(ids, **options))
    found, expected = (
        m(ids, output_hidden_states=True, output_attentions=True) for m in (after, before)
    )
    assert_close(
        (found.hidden_states, found.attentions),
        (expected.hidden_states, expected.attentions),
        **TOLERANCES,
    )

    after.save_pretrained(tmp_path / "saved")
    loaded = type(before).from_pretrained(tmp_path / "saved", dtype=torch.float64)
    assert_close(loaded.to(device).state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("torchvision/resnext", "conv"),
        ("timm/efficientnet_v2", "conv"),
        ("transformers/llama", "gated_pair"),
        ("transformers/bert", "fused_linear"),
        ("transformers/gpt2", "fused_linear"),
        ("transformers/whisper", "fused_linear"),
        ("transformers/qwen3_moe", "grouped_mm"),
    ],
)
def test_dynamo_traces_the_blocks_and_keeps_the_fusion(name, op, training):
    before, after, x = pair(name, "cpu")
    graphs = []
    if name == "transformers/whisper" and training:
        pytest.skip("its layer drop breaks the graph")
    compiled = torch.compile(
        after.train(training), fullgraph=True, backend=lambda g, _: graphs.append(g) or g
    )
    if training:
        assert_alike(results(after, x, compiled), results(before.train(), x))
    else:
        with torch.no_grad():
            assert_alike({"y": compiled(x)}, {"y": before.eval()(x)})
    targets = [str(each.target) for each in graphs[0].graph.nodes]
    assert any(each.startswith(f"cudakern.{op}") for each in targets)
    assert not any("function batch_norm" in each for each in targets)
