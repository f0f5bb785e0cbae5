"""A wrong call raises before any launch, and names the op and the argument."""

import pytest
import torch

from tests.pairwise.calls import every_op, random_call
from tests.pairwise.oracle import CORE, LAYER, PAIR_BIAS, TRANSITION, run

_WITH_NORM = LAYER, TRANSITION, PAIR_BIAS
_UPDATES = LAYER, TRANSITION


def _shorter(tensor):
    return tensor[..., 1:]


# The ops, the argument, its wrong value or how to make that, the error, and what that says.
MISTAKES = [
    ((CORE,), "q", lambda q: q[None], ValueError, r"must be \[B, R, heads, Q, D\]"),
    ((CORE,), "q", lambda q: q[..., :0], ValueError, "with D from 1 up"),
    ((CORE,), "q", torch.Tensor.int, TypeError, "int32"),
    ((CORE,), "k", _shorter, ValueError, r"must be \(2, 3, 2, 5, 16\)"),
    ((CORE,), "k", torch.Tensor.float, TypeError, "float32"),
    ((CORE,), "v", lambda v: v[:, :1], ValueError, r"must be \(2, 3, 2, 5, 16\)"),
    ((CORE,), "bias", lambda bias: bias.expand(2, 3, 2, 5, 5), ValueError, r"\(2, 1, 2, 5, 5\)"),
    ((CORE,), "bias", None, TypeError, "None"),
    ((CORE,), "bias", torch.Tensor.bool, TypeError, "bool"),
    ((CORE,), "scale", float("nan"), ValueError, "must be finite"),
    ((CORE,), "scale", "1", TypeError, "must be a float or None"),
    ((CORE,), "return_aux", True, ValueError, "only False"),
    ((CORE, LAYER), "mask", _shorter, ValueError, "broadcast"),
    ((CORE, LAYER), "mask", [1], TypeError, "list"),
    ((LAYER,), "x", lambda x: x[:, 1:], ValueError, r"must be \[..., N, N, C\]"),
    ((LAYER,), "node", "start", ValueError, '"starting" or "ending"'),
    ((LAYER,), "transpose_bias", 1, TypeError, "True or False"),
    ((LAYER,), "q_weight", lambda weight: weight[1:], ValueError, "multiple of the 4 heads"),
    ((LAYER,), "k_weight", lambda weight: weight[4:], ValueError, r"must be \(128, 16\)"),
    ((LAYER,), "bias_weight", _shorter, ValueError, r"must be \[heads, 16\]"),
    ((LAYER,), "gate_weight", None, TypeError, "None"),
    ((LAYER,), "out_weight", torch.t, ValueError, r"must be \(16, 128\)"),
    ((TRANSITION,), "x", lambda x: x.sum(), ValueError, r"must be \[..., C\]"),
    ((TRANSITION,), "activation", "swish", ValueError, '"silu"'),
    ((TRANSITION,), "activation", None, ValueError, '"silu"'),
    ((TRANSITION,), "up_weight", lambda weight: weight[:0], ValueError, "with H from 1 up"),
    ((TRANSITION,), "gate_weight", None, ValueError, "a gate_bias needs one"),
    ((TRANSITION,), "down_weight", torch.t, ValueError, r"must be \[C, 64\]"),
    ((PAIR_BIAS,), "weight", torch.flatten, ValueError, r"must be \[heads, 16\]"),
    ((PAIR_BIAS,), "bias", _shorter, ValueError, r"must be \(16,\)"),
    (_UPDATES, "x", torch.Tensor.long, TypeError, "int64"),
    (_UPDATES, "gate_bias", _shorter, ValueError, "must be"),
    (_UPDATES, "residual", None, TypeError, "True or False"),
    (_UPDATES, "inplace", "yes", TypeError, "True or False"),
    (_WITH_NORM, "norm_weight", _shorter, ValueError, r"must be \(16,\)"),
    (_WITH_NORM, "norm_bias", torch.Tensor.int, TypeError, "int32"),
    (_WITH_NORM, "norm_bias", lambda bias: bias.to("meta"), ValueError, "meta"),
    (_WITH_NORM, "eps", -1e-5, ValueError, "0 or more"),
    (_WITH_NORM, "eps", "1e-5", TypeError, "must be a float"),
    (_WITH_NORM, "precision", "mxfp8", ValueError, "MXFP8 is not supported"),
]


def small_call(op, device, **keywords):
    return random_call(op, device, n=5, width=16, **keywords)


@pytest.mark.parametrize(
    ("op", "name", "wrong", "error", "says"),
    [
        pytest.param(op, name, *rest, id=f"{op}-{name}")
        for ops, name, *rest in MISTAKES
        for op in ops
    ],
)
def test_each_mistake(device, untuned, op, name, wrong, error, says):
    """After a right call, whose plan must not serve the wrong one."""
    call = small_call(op, device)
    run(call)
    with pytest.raises(error, match=f"^{op}: {name} .*{says}"):
        run(call | {name: wrong(call[name]) if callable(wrong) else wrong})


def test_kv_lengths_are_integers_and_take_the_place_of_a_mask(device):
    call, lengths = small_call(CORE, device), torch.ones(2, 3, 1, 1, 1, device=device)
    with pytest.raises(ValueError, match="mask and kv_lengths are both given"):
        run(call | {"kv_lengths": lengths.int()})
    with pytest.raises(TypeError, match=r"kv_lengths .*int32"):
        run(call | {"kv_lengths": lengths, "mask": None})
    with pytest.raises(ValueError, match="kv_lengths has shape"):
        run(call | {"kv_lengths": lengths.int().view(2, 3), "mask": None})


@pytest.mark.parametrize("option", ["residual", "inplace"])
def test_an_update_has_the_width_of_x(device, option):
    with pytest.raises(ValueError, match=r"down_weight has shape \(8, 64\)"):
        run(small_call(TRANSITION, device, height=8, **{option: True}))


@pytest.mark.parametrize("op", _UPDATES)
def test_in_place_needs_a_writable_x_and_no_gradient(device, op):
    call = small_call(op, device, inplace=True)
    before = call["x"].clone()
    with pytest.raises(ValueError, match=f"^{op}: x "):
        run(call | {"x": call["x"][:1].expand_as(before)})
    call["norm_weight"].requires_grad_()
    with pytest.raises(ValueError, match="inplace=True"):
        run(call)
    assert torch.equal(call["x"], before)


@every_op
def test_an_input_that_is_no_tensor(op):
    call = small_call(op, "cpu")
    with pytest.raises(TypeError, match=f"^{op}: [qxz] .*list"):
        run(call | {"q" if op == CORE else "x": [1.0]})
