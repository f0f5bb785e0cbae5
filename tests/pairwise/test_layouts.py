"""Any view that PyTorch takes gives the right result."""

import pytest
import torch

from tests.fixtures.calls import tensors_of
from tests.fixtures.guards import guarded
from tests.fixtures.views import VIEWS, with_idle_strides
from tests.pairwise.calls import every_op, random_call
from tests.pairwise.oracle import CORE, LAYER, PAIR_BIAS, TRANSITION, check

each_setting = pytest.mark.parametrize("setting", ["bf16", "tf32"])


@every_op
@each_setting
@pytest.mark.parametrize("view", VIEWS)
def test_each_view(target, op, setting, view):
    """Of each large tensor in turn, and then of all the parameters."""
    call = random_call(op, target, setting)
    large = [name for name, each in tensors_of(call).items() if each.dim() > 2]
    for names in [*([name] for name in large), [x for x in tensors_of(call) if x not in large]]:
        if names:
            check(call | {name: VIEWS[view](call[name]) for name in names}, f"{names} {view}")


@each_setting
@pytest.mark.parametrize("width", [16, 24, 32])
@pytest.mark.parametrize("is_ending", [False, True])
def test_the_models_strides(target, setting, width, is_ending):
    """q, k and v are columns of one projection, and the bias has its heads last."""
    call = random_call(CORE, target, setting, 37, width=width, rows=37, heads=4)
    dtype = call["q"].dtype
    shapes = (2, 37, 37, 12 * width), (2, 37, 37, 4), (2, 37, 37)
    pairs = [
        guarded(*shape, dtype=dtype, device=target, offset=0, pitch_step=1) for shape in shapes
    ]
    qkv, bias, mask = (each.transpose(1, 2) if is_ending else each for each in pairs)
    call |= zip("qkv", qkv.unflatten(-1, (12, width)).transpose(2, 3).chunk(3, 2), strict=True)
    check(call | {"bias": bias.permute(0, 3, 1, 2)[:, None], "mask": mask[:, :, None, None] > -1})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize(("heads", "first"), [(8, 8), (8, 2), (6, 0)])
def test_a_denoisers_bias(target, dtype, heads, first):
    """It is some of the last dimension of one tensor for all the layers."""
    call = random_call(CORE, target, "ieee", 70, width=48, rows=1, heads=heads, keys=139)
    layers = guarded(2, 70, 139, 16, dtype=dtype, device=target, offset=0, pitch_step=1)
    check(call | {"bias": layers[..., first : first + heads].permute(0, 3, 1, 2)[:, None]})


@each_setting
@pytest.mark.parametrize("names", ["q", "kv", "qkv"])
def test_rows_that_share_their_tensors(target, setting, names):
    call = random_call(CORE, target, setting, 70)
    check(call | {name: call[name][:, :1].expand_as(call[name]) for name in names})


@each_setting
@pytest.mark.parametrize(
    ("op", "options"),
    [
        (LAYER, {"residual": True}),
        (LAYER, {"node": "ending", "inplace": True}),
        (TRANSITION, {"residual": True}),
        (TRANSITION, {"inplace": True}),
        (PAIR_BIAS, {}),
    ],
    ids=str,
)
def test_dimensions_that_do_not_merge(target, setting, op, options):
    call = random_call(op, target, setting, 9, (3, 2, 3), **options)
    shape, dtype = call["x"].shape, call["x"].dtype
    check(call | {"x": guarded(*shape, dtype=dtype, device=target)})
    check(call | {"x": call["x"].clone().transpose(0, 2)})
    check(call | {"x": call["x"].clone().transpose(-2, -3)})


@every_op
def test_any_stride_for_a_dimension_of_size_one(target, op):
    call = random_call(op, target, batch=(1,), **{"rows": 1} if op == CORE else {})
    for stride in (0, 1, 3):
        check(call | {name: with_idle_strides(x, stride) for name, x in tensors_of(call).items()})


@each_setting
def test_weights_that_are_blocks_of_one_matrix(target, setting):
    for op, names in {LAYER: ("q", "k", "v", "gate"), TRANSITION: ("gate", "up")}.items():
        call, keys = random_call(op, target, setting), [f"{name}_weight" for name in names]
        for dim in (0, 1):
            blocks = torch.cat([call[key] for key in keys], dim).chunk(len(keys), dim)
            check(call | dict(zip(keys, blocks, strict=True)))


@every_op
def test_tensors_changed_between_calls_are_read_again(target, op):
    call = random_call(op, target)
    for name, tensor in tensors_of(call).items():
        tensor.data.copy_(tensor.flip(-1))
        check(call, name)
