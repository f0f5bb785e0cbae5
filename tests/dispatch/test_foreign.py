"""NumPy's, JAX's and CuPy's arrays through the ops. tests/gpu has their streams."""

import numpy as np
import pytest
import torch

import cudakern as ck
from cudakern.dispatch import dlpack, foreign, launch
from tests.fixtures.libraries import LIBRARIES, Bare, address, library_named, to_torch


@pytest.fixture(params=LIBRARIES)
def library(request):
    return library_named(request.param)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float16)


def trimul_weights():
    shapes = {"p_in": (128, 64), "g_in": (128, 64), "p_out": (64, 64), "g_out": (64, 64)}
    return {f"{name}_weight": normal(*shape) / 8 for name, shape in shapes.items()}


CALLS = {
    "matmul": (ck.matmul, {"a": normal(2, 33, 40), "b": normal(40, 24)}),
    "dot": (ck.matmul, {"a": normal(40), "b": normal(40)}),
    "empty": (ck.matmul, {"a": normal(0, 8), "b": normal(8, 4)}),
    "conv2d": (
        ck.conv2d,
        {"x": normal(2, 8, 9, 7), "weight": normal(16, 8, 3, 3), "bias": normal(16), "padding": 1}
        | {"activation": "relu", "residual": normal(2, 16, 9, 7)},
    ),
    "unbatched": (ck.conv2d, {"x": normal(8, 9, 7), "weight": normal(16, 8, 3, 3), "stride": 2}),
    "one pixel": (ck.conv2d, {"x": normal(2, 8, 1, 1), "weight": normal(16, 8, 1, 1)}),
    # At this size the kernels use a little more memory than the result holds.
    "trimul": (
        ck.trimul,
        {"x": normal(1, 63, 63, 64), "mask": normal(1, 63, 63) > -1, **trimul_weights()},
    ),
    "triangle_attention": (
        ck.triangle_attention,
        dict.fromkeys("qkv", normal(1, 3, 2, 9, 16))
        | {"bias": normal(1, 1, 2, 9, 9), "kv_lengths": np.array([5], np.int32)},
    ),
    "triangle_self_attention": (
        ck.triangle_self_attention,
        {"x": normal(9, 9, 64), "mask": normal(9, 9) > -1, "bias_weight": normal(4, 64) / 8}
        | {f"{name}_weight": normal(64, 64) / 8 for name in ("q", "k", "v", "gate", "out")},
    ),
    "transition": (
        ck.transition,
        {"x": normal(9, 64), "up_weight": normal(96, 64) / 8, "down_weight": normal(64, 96) / 8},
    ),
    "pair_bias": (ck.pair_bias, {"z": normal(5, 9, 64), "weight": normal(4, 64)}),
    "outer_product_mean": (
        ck.outer_product_mean,
        {"m": normal(5, 9, 64), "out_weight": normal(8, 16) / 4}
        | {f"{name}_weight": normal(4, 64) / 8 for name in "ab"},
    ),
    "pair_weighted_averaging": (
        ck.pair_weighted_averaging,
        {"m": normal(5, 9, 64), "z": normal(9, 9, 64)}
        | {f"{name}_weight": normal(64, 64) / 8 for name in ("bias", "value", "gate", "out")},
    ),
    "conv1d": (ck.conv1d, {"x": normal(2, 8, 9), "weight": normal(4, 8, 3), "padding": "same"}),
    "conv3d": (ck.conv3d, {"x": normal(1, 2, 3, 4, 5), "weight": normal(4, 2, 1, 3, 3)}),
    "transposed": (ck.conv_transpose2d, {"x": normal(1, 8, 3, 4), "weight": normal(8, 4, 2, 2)}),
    "max_pool2d": (ck.max_pool2d, {"x": normal(8, 9, 7), "kernel_size": 2}),
    "linear": (ck.linear, {"x": normal(5, 40), "weight": normal(24, 40), "activation": "gelu"}),
    "gated_linear": (ck.gated_linear, {"x": normal(5, 40), "weight": normal(24, 40)}),
    "grouped_mm": (
        ck.grouped_mm,
        {"a": normal(9, 16), "b": normal(2, 16, 8), "offsets": np.array([4, 9], np.int32)},
    ),
    "scaled_mm": (
        ck.scaled_mm,
        {"a": (normal(5, 32) * 9).astype(np.int8), "b": (normal(32, 16) * 9).astype(np.int8)}
        | {"scale_a": np.ones(5, np.float32), "scale_b": np.ones(1, np.float32)}
        | {"out_dtype": torch.float32},
    ),
}


def converted(arguments, convert):
    return {k: convert(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}


@pytest.mark.parametrize("name", CALLS)
def test_an_op_gives_the_callers_kind_of_array(name, library):
    function, arguments = CALLS[name]
    arrays = converted(arguments, library.put)
    with ck.tuning("off"):
        found = function(**arrays)
        expected = function(**converted(arguments, lambda x: torch.tensor(x).to(library.device)))
    assert type(found) is type(next(iter(arrays.values())))
    assert expected.any() or name == "empty"
    torch.testing.assert_close(to_torch(found), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["matmul", "conv2d", "trimul", "triangle_self_attention"])
def test_nothing_is_copied(name, library, monkeypatch):
    """The op reads the caller's memory, and the array that it gives is the memory that it wrote."""
    function, arguments = CALLS[name]
    arrays, seen, borrow = converted(arguments, library.put), [], dlpack.borrow
    allocate = foreign._Memory._empty_strided

    def noted(tensor):
        seen.append(tensor.data_ptr())
        return tensor

    if library.device == "cpu":
        monkeypatch.setattr(dlpack, "borrow", lambda *a, **k: noted(borrow(*a, **k)))
        monkeypatch.setattr(foreign._Memory, "_empty_strided", lambda *a: noted(allocate(*a)))
    with launch.noting(lambda _, addresses, __: seen.extend(addresses)):  # what the kernels get
        found = function(**arrays)
    given = [each for each in arrays.values() if foreign.is_array(each)]
    assert {address(each) for each in (*given, found)} == set(seen) - {0}


def test_views_are_read_as_they_lie(library):
    a, b = normal(40, 70), normal(40, 25)
    found = ck.matmul(library.put(a).T[1::2], library.put(b)[:, 1:])
    expected = torch.tensor(a.T[1::2].astype(np.float32) @ b[:, 1:].astype(np.float32))
    torch.testing.assert_close(to_torch(found).cpu().float(), expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("name", [LIBRARIES[0], LIBRARIES[2]])
def test_reversed_views_are_read(name):
    put, a, b = library_named(name).put, normal(9, 16), normal(16, 24)
    found = ck.matmul(put(a)[::-2], put(b)[::-1, ::-1])
    expected = ck.matmul(put(a[::-2].copy()), put(b[::-1, ::-1].copy()))
    torch.testing.assert_close(to_torch(found), to_torch(expected))


def test_linear_takes_a_vector_of_weights(library):
    x, weight = normal(5, 24), normal(24)
    found = ck.linear(library.put(x), library.put(weight))
    assert type(found) is type(library.put(x))
    expected = torch.tensor(x.astype(np.float32) @ weight.astype(np.float32))
    torch.testing.assert_close(to_torch(found).cpu().float(), expected, rtol=2e-3, atol=2e-3)


def test_numpys_read_only_arrays_are_read_and_its_results_can_be_written():
    a, row = normal(8, 8), normal(8)
    found = ck.matmul(a, np.broadcast_to(row, (8, 8)))
    assert np.array_equal(found, ck.matmul(a, np.tile(row, (8, 1)))) and found.flags.writeable


@pytest.mark.parametrize("spelling", [np.float32, np.dtype("float32"), torch.float32])
def test_out_dtype_may_be_the_librarys(spelling, library):
    a = library.put(normal(8, 8))
    assert ck.matmul(a, a, out_dtype=spelling).dtype == np.float32
    with pytest.raises(TypeError, match="out_dtype is <class 'float'>"):
        ck.matmul(a, a, out_dtype=float)


def test_weights_may_be_torchs_and_nothing_is_cast_or_recorded(library):
    x, layer = normal(5, 8).astype(np.float32), torch.nn.Linear(8, 4, device=library.device)
    with torch.autocast(library.device, torch.bfloat16):
        found = ck.linear(library.put(x), layer.weight, layer.bias, activation="relu")
    torch.testing.assert_close(to_torch(found), layer(torch.tensor(x).to(library.device)).relu())


def test_out_and_inplace_write_the_callers_array_if_it_may_change(library):
    a, out = library.put(normal(8, 8)), library.put(np.zeros((8, 8), np.float16))
    x, weights = library.put(normal(9, 9, 64)), converted(trimul_weights(), library.put)
    if library.name.startswith("jax"):
        with pytest.raises(ValueError, match=r"out is a read-only \w+; it must be writable"):
            ck.matmul(a, a, out=out)
        with pytest.raises(ValueError, match="x is a read-only"):
            ck.trimul(x, **weights, inplace=True)
        return
    assert ck.matmul(a, a, out=out) is out
    torch.testing.assert_close(to_torch(out), to_torch(ck.matmul(a, a)))
    expected = ck.trimul(x, **weights)
    assert ck.trimul(x, **weights, inplace=True) is x
    torch.testing.assert_close(to_torch(x), to_torch(expected), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("name", [LIBRARIES[1], LIBRARIES[-1]])
def test_jax_has_bfloat16(name):
    a = library_named(name).put(normal(16, 16)).astype("bfloat16")
    found = ck.matmul(a, a)
    assert found.dtype == a.dtype
    torch.testing.assert_close(to_torch(found), to_torch(a) @ to_torch(a))


def test_a_producer_with_no_library_gets_a_tensor(device):
    a = torch.randn(8, 8, device=device)
    torch.testing.assert_close(ck.matmul(Bare(a), Bare(a)), a @ a)


def test_a_traced_array_is_refused():
    jax, a = pytest.importorskip("jax"), library_named("jax-cpu").put(normal(8, 8))
    with pytest.raises(TypeError, match=r"a is a \w+Tracer, which is on no device"):
        jax.jit(ck.matmul)(a, a)


def test_bad_arrays_are_refused():
    a = normal(8, 8)
    with pytest.raises(ValueError, match=r"out has strides \[-8, 1\]; to be written, none may"):
        ck.matmul(a, a, out=a.copy()[::-1])
    with pytest.raises(ValueError, match="a's columns must be as many as b's rows"):
        ck.matmul(a, a[:7])
    with pytest.raises(TypeError, match="b is a list"):
        ck.matmul(a, [[1.0]])
    with pytest.raises(TypeError, match="b is a ndarray"):
        ck.matmul(torch.tensor(a), a)
    with pytest.raises(ValueError, match="out is a read-only ndarray"):
        ck.matmul(a, a, out=np.broadcast_to(a, a.shape))
    elsewhere = Bare(torch.ones(8, 8))
    elsewhere.__dlpack_device__ = lambda: (8, 0)
    with pytest.raises(ValueError, match="a is on DLPack's device type 8"):
        ck.matmul(elsewhere, a)
