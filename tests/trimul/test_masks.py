"""Masks whose batch dimensions match those of x only once both are flattened."""

import math

import pytest
import torch
from torch.testing import assert_close

import cudakern as ck
from tests.fixtures.calls import tensors_of
from tests.trimul.backward_oracle import gradients
from tests.trimul.oracle import assert_update, exact, random_call, run

pytestmark = pytest.mark.usefixtures("poisoned", "untuned")

N, C = 11, 64
TIGHT = {"rtol": 1e-9, "atol": 1e-9}
each_shape = pytest.mark.parametrize(
    ("batch", "shape"),
    [
        ((), (1, N, N)),
        ((2,), (1, 1, N, N)),
        ((2,), (2, 1, N, N)),
        ((2, 2), (4, N, N)),
        ((3, 1), (3, N, N)),
        ((6,), (2, 3, N, N)),
        ((2, 3), (3, 2, 1, N)),
    ],
    ids=str,
)


def call_with(device, setting, batch, shape, **keywords):
    """The mask's dimensions lie in reverse, so that no view can merge them."""
    mask = torch.rand(shape[::-1], device=device).add(0.25).permute(*reversed(range(len(shape))))
    mask = mask.double() if setting == "fp64" else mask.bfloat16()
    return random_call(device, setting, N, C, batch=batch, mask=mask, **keywords)


def flattened(call):
    return call | {"x": call["x"].reshape(-1, N, N, C), "mask": call["mask"].flatten(0, -3)}


def exact_by_items(call):
    return exact(flattened(call)).view(call["x"].shape)


@each_shape
@pytest.mark.parametrize("option", [{}, {"residual": True}, {"residual": True, "inplace": True}])
def test_each_item_takes_its_own_mask(device, batch, shape, option):
    call = call_with(device, "bf16", batch, shape, **option)
    for _ in range(2):  # the second call may reuse the first one's plan
        x = call["x"].clone()
        result = run(call | {"x": x})
        assert result.shape == x.shape and (result is x) == ("inplace" in option)
        assert_update(result.view(-1, N, N, C), flattened(call))


@each_shape
def test_gradients(device, batch, shape):
    call = call_with(device, "fp64", batch, shape, residual=True)
    question = call, list(tensors_of(call)), torch.randn_like(call["x"])
    assert_close(gradients(run, *question), gradients(exact_by_items, *question), **TIGHT)


@each_shape
def test_a_training_step_in_bf16_is_that_of_the_flat_call(device, batch, shape):
    call = call_with(device, "bf16", batch, shape)
    question = call, ["x", "mask"], torch.randn_like(call["x"])
    expected = gradients(lambda each: run(flattened(each)).view(each["x"].shape), *question)
    assert_close(gradients(run, *question), expected)


@pytest.mark.parametrize("names", [["x"], ["mask"], ["x", "mask"]])
@pytest.mark.parametrize(("batch", "shape"), [((), (1, N, N)), ((2, 2), (4, N, N))], ids=str)
def test_vmap(device, batch, shape, names):
    call, *items = (call_with(device, "fp64", batch, shape) for _ in range(4))
    batched = {name: torch.stack([item[name] for item in items]) for name in names}
    expected = [exact_by_items(call | {name: item[name] for name in names}) for item in items]
    assert_close(torch.vmap(lambda each: run(call | each))(batched), torch.stack(expected), **TIGHT)


def test_compiles_once_for_dynamic_shapes(device):
    torch.compiler.reset()
    compiled = torch.compile(ck.trimul, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, stance in (((2, 3), "default"), ((4, 5), "fail_on_recompile")):
        call = call_with(device, "fp64", batch, (math.prod(batch), N, N))
        call |= {name: each.contiguous().clone() for name, each in tensors_of(call).items()}
        with torch.compiler.set_stance(stance):
            assert_close(run(call, compiled), exact_by_items(call), **TIGHT)


@each_shape
def test_other_libraries_arrays(batch, shape):
    call = call_with("cpu", "fp64", batch, shape)
    result = run(call | {name: each.numpy() for name, each in tensors_of(call).items()})
    assert_close(torch.from_numpy(result), exact_by_items(call), **TIGHT)


@each_shape
def test_explain_describes_the_flat_call(batch, shape):
    call = call_with("meta", "bf16", batch, shape)
    call["mask"] = call["mask"].contiguous()
    ours, flat = (ck.explain(ck.trimul, **each) for each in (call, flattened(call)))
    assert str(ours) == str(flat)


def test_an_empty_batch(device):
    call = call_with(device, "bf16", (3, 0), (0, 2, N, N))
    assert run(call).shape == (3, 0, N, N, C)
