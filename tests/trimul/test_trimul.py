"""Each of trimul's options, against float64."""

import enum
import itertools

import pytest
import torch

import cudakern as ck
from tests.fixtures.calls import ARITHMETICS, SETTINGS
from tests.trimul.oracle import (
    DIRECTIONS,
    GATES,
    PARAMETERS,
    PROJECTIONS,
    assert_update,
    check,
    exact,
    random_call,
    run,
)

pytestmark = pytest.mark.usefixtures("poisoned", "untuned")

OPTIONAL = [name for name in PARAMETERS if name not in [f"{p}_weight" for p in PROJECTIONS]]
WIDTHS = """
    64/64 64/128 128/128 256/256 256/128 384/128 768/128
    32/32 96/96 100/100 192/192 512/512 384/256 63/65 129/7 5/136
"""
Precision = enum.Enum(  # cuEquivariance's
    "Precision",
    {"NONE": -1, "DEFAULT": 0, "TF32": 1, "TF32x3": 2, "IEEE": 3, "MXFP8": 4, "BFLOAT16": 5},
)


@pytest.fixture
def set_tf32():
    yield lambda is_on: setattr(torch.backends.cuda.matmul, "allow_tf32", is_on)
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_oracle_against_a_loop_over_one_element(direction):
    call = random_call("cpu", "fp64", n=5, c=6, h=4, batch=(), direction=direction)
    x, (i, j) = call["x"], (1, 3)

    def layer(name, v):
        weight, bias = call[f"{name}_weight"], call[f"{name}_bias"]
        if name in PROJECTIONS:
            return weight @ v + bias
        return (v - v.mean()) / (v.var(correction=0) + 1e-5).sqrt() * weight + bias

    def ab(*pixel):
        z = layer("norm_in", x[pixel])
        return call["mask"][pixel] * layer("g_in", z).sigmoid() * layer("p_in", z)

    if direction == "outgoing":
        t = sum(ab(i, k)[:4] * ab(j, k)[4:] for k in range(5))
    else:
        t = sum(ab(k, i)[:4] * ab(k, j)[4:] for k in range(5))
    y = layer("g_out", layer("norm_in", x[i, j])).sigmoid() * layer("p_out", layer("norm_out", t))
    torch.testing.assert_close(exact(call)[i, j], y)


@pytest.mark.parametrize("setting", SETTINGS)
def test_directions_gates_and_residual(device, setting):
    """Where the update is narrower than x, the residual promotes it."""
    for direction, gate, residual in itertools.product(DIRECTIONS, GATES, (False, True)):
        check(random_call(device, setting, direction=direction, gate=gate, residual=residual))


def test_cuequivariances_name_and_order_of_arguments(device):
    call = random_call(device, "ieee", direction="incoming", eps=0.5)
    arguments = [call[name] for name in ("x", "direction", "mask", *PARAMETERS, "eps", "precision")]
    assert_update(ck.triangle_multiplicative_update(*arguments), call)


@pytest.mark.parametrize("setting", ["bf16", "tf32", "ieee"])
@pytest.mark.parametrize("widths", WIDTHS.split())
def test_widths(device, setting, widths):
    c, h = map(int, widths.split("/"))
    for direction, gate in zip(DIRECTIONS, GATES, strict=True):
        check(random_call(device, setting, 17, c, h, (1,), direction=direction, gate=gate))


@pytest.mark.parametrize("setting", ["bf16", "ieee"])
@pytest.mark.parametrize("n", [1, 2, 3, 8, 15, 16, 17, 63, 64, 65, 127, 129])
def test_lengths(device, setting, n):
    for direction in DIRECTIONS:
        check(random_call(device, setting, n, batch=(max(1, 64 // n**2),), direction=direction))


@pytest.mark.parametrize(("batch", "n"), [((), 0), ((2,), 0), ((0,), 5), ((3, 0), 5)])
def test_empty(device, batch, n):
    call = random_call(device, "autocast-bf16", n, batch=batch)
    result = run(call)
    assert (result.shape, result.dtype) == (call["x"].shape, torch.bfloat16)
    assert run(call | {"inplace": True}) is call["x"]


@pytest.mark.parametrize("setting", ["bf16", "ieee"])
@pytest.mark.parametrize("gate", GATES)
def test_each_optional_parameter_alone(device, setting, gate):
    full = random_call(device, setting, gate=gate)
    bare = full | dict.fromkeys([*OPTIONAL, "mask"])
    check(bare)
    for name in OPTIONAL:
        check(bare | {name: full[name]}, f"with {name} alone")


@pytest.mark.parametrize("setting", ARITHMETICS)
def test_eps(device, setting):
    for eps in (0, 1e-12, 0.3, 2):
        check(random_call(device, setting, eps=eps, mask=None))


@pytest.mark.parametrize(
    "dtype",
    [
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "bfloat16",
        "float16",
        "float32",
        "float64",
    ],
)
def test_masks_of_each_dtype(device, dtype):
    """A mask is a factor, so values other than 0 and 1 count."""
    dtype = getattr(torch, dtype)
    values = torch.randint(-1 if dtype.is_signed else 0, 3, (2, 21, 21), device=device)
    mask = (values * 0.75 if dtype.is_floating_point else values).to(dtype)
    for setting, direction in zip(("bf16", "tf32"), DIRECTIONS, strict=True):
        check(random_call(device, setting, mask=mask, direction=direction))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_masks_that_broadcast(device, direction):
    call = random_call(device, n=13, batch=(2, 3), direction=direction)
    shapes = [
        (),
        (13,),
        (13, 1),
        (13, 13),
        (3, 13, 13),
        (2, 1, 13, 13),
        (2, 3, 1, 13),
        (2, 1, 1, 1),
    ]
    for shape in shapes:
        check(call | {"mask": torch.rand(shape, device=device) + 0.25}, f"mask {shape}")


@pytest.mark.parametrize("setting", ARITHMETICS)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_one_sided_masks_and_fully_masked_rows(device, setting, direction):
    call = random_call(device, setting, direction=direction)
    mask = call["mask"]
    check(call | {"mask": torch.ones_like(mask).triu()}, "triangular mask")
    mask[0, 3], mask[0, :, 20], mask[1] = 0, 0, 0
    check(call, "a masked row, column and batch item")


@pytest.mark.parametrize(
    ("meaning", "spellings"),
    [
        ("ieee", ["IEEE", "tf32x3", "TF32x3", Precision.IEEE, Precision.TF32x3]),
        ("tf32", ["TF32", Precision.TF32]),
        ("bfloat16", ["BFloat16", "bf16", "BF16", Precision.BFLOAT16]),
        (None, ["none", "None", "default", "DEFAULT", Precision.NONE, Precision.DEFAULT]),
    ],
)
@pytest.mark.parametrize("allows_tf32", [False, True])
def test_spellings_of_precision(device, set_tf32, meaning, spellings, allows_tf32):
    """Only None follows the TF32 flag, which may change between two calls."""
    expected = meaning or ("tf32" if allows_tf32 else "ieee")
    call = random_call(device, "ieee", precision=expected)
    result = check(call)
    run(call | {"precision": meaning})
    set_tf32(allows_tf32)
    values = [each.value for each in spellings if isinstance(each, Precision)]
    for spelling in (meaning, *spellings, *values):
        assert torch.equal(run(call | {"precision": spelling}), result), spelling


@pytest.mark.parametrize("spelling", ["mxfp8", "MXFP8", Precision.MXFP8, Precision.MXFP8.value])
def test_mxfp8_is_refused(device, spelling):
    with pytest.raises(ValueError, match=r"MXFP8 is not supported.*ieee"):
        run(random_call(device, precision=spelling))


@pytest.mark.parametrize("setting", ["bf16", "fp16", "fp64"])
def test_precisions_that_other_dtypes_ignore(device, setting):
    call = random_call(device, setting)
    result = check(call)
    for precision in ("ieee", "tf32") if setting == "fp16" else ("ieee", "tf32", "bfloat16"):
        assert torch.equal(run(call | {"precision": precision}), result), precision


@pytest.mark.parametrize(
    ("option", "dtype"),
    [({}, torch.bfloat16), ({"residual": True}, torch.float32), ({"inplace": True}, torch.float16)],
)
def test_bfloat16_precision_on_fp16_inputs(device, option, dtype):
    call = random_call(device, "fp16", **option)
    result = run(call | {"x": call["x"].clone(), "precision": "bfloat16"})
    assert result.dtype == dtype
    assert_update(result, call | {"autocast": torch.bfloat16})


@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16])
def test_autocast_on_16_bit_inputs_and_not_on_fp64(device, autocast):
    for setting, residual in itertools.product(["bf16", "fp16", "mixed"], (False, True)):
        check(random_call(device, setting, autocast=autocast, residual=residual))
    call = random_call(device, "fp64")
    assert_update(run(call | {"autocast": autocast}), call)


@pytest.mark.parametrize("setting", [*ARITHMETICS, "fp64", "autocast-bf16"])
def test_each_parameter_has_its_own_dtype(device, setting):
    call = random_call(device, setting)
    dtypes = [torch.float32, torch.bfloat16, torch.float64, torch.float16]
    for turn in range(len(dtypes)):
        cast = {name: call[name].to(dtypes[(turn + i) % 4]) for i, name in enumerate(PARAMETERS)}
        check(call | cast, f"turn {turn}")


@pytest.mark.parametrize("setting", SETTINGS)
def test_inplace(device, setting):
    """The result keeps the dtype of x."""
    for direction, gate, residual in zip(DIRECTIONS, GATES, (True, False), strict=True):
        options = {"direction": direction, "gate": gate, "residual": residual}
        check(random_call(device, setting, inplace=True, **options))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("setting", "c"), [("bf16", 64), ("tf32", 64), ("ieee", 16), ("fp64", 8)])
def test_inplace_over_several_blocks(device, setting, c, direction):
    n = 277 if device == "cuda" else 37  # only the kernels work by blocks
    check(random_call(device, setting, n, c, direction=direction, residual=True, inplace=True))


def test_inplace_tells_autograd_that_x_changed(device):
    call = random_call(device, inplace=True)
    loss = (call["x"] * torch.ones((), device=device, requires_grad=True)).sum()
    run(call)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inplace_with_a_mask_that_lies_in_x(device):
    call = random_call(device, n=150 if device == "cuda" else 21)
    call["mask"] = call["x"][..., 0]
    before = call | {"x": call["x"].clone(), "mask": call["mask"].clone()}
    assert_update(run(call | {"inplace": True}), before)
