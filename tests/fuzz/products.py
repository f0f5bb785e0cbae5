"""Cases of the matrix products and the quantiser."""

import itertools
from functools import partial

import torch

import cudakern as ck
from cudakern.bench.cublas import tf32
from tests.conv_oracle import ACTIVATIONS, TF32_UNIT, mask_corners, through_activation
from tests.fuzz.draw import FLOATS, Trial
from tests.gpu.matmul_subjects import FP8, HOPPERS_FP8_UNIT
from tests.rounding import Bounded, assert_within, product
from tests.row_oracle import LARGEST, assert_quantized

_WORK = 1 << 32


def matmul(draw):
    dtype, allows_tf32 = draw.choice([*FLOATS, torch.int8, torch.int8]), draw.chance(0.5)
    batch, (m, n, k) = _sizes(draw)
    a_shape = (k,) if draw.chance(0.05) else (*draw.broadcasting_to(batch), m, k)
    b_shape = (k,) if draw.chance(0.05) else (*draw.broadcasting_to(batch), k, n)
    a, b = _matrix(draw, a_shape, dtype), _matrix(draw, b_shape, dtype, _near_one(k))
    is_wide = dtype.itemsize == 2 and draw.chance(0.2)
    out_dtype = torch.float32 if is_wide else torch.int32 if dtype == torch.int8 else dtype
    sums = _Sums(dtype, allows_tf32)
    exact = sums.of(a, b)
    tensors, wanted = {"a": a, "b": b}, []
    if draw.chance(0.25):
        tensors["out"] = _matrix(draw, exact.value.shape, out_dtype, expands=False)
    elif dtype != torch.int8:
        wanted = draw.some("ab")
    upstream = _matrix(draw, exact.value.shape, out_dtype)

    def check(result, gradients):
        if dtype == torch.int8:
            assert result.dtype == out_dtype and torch.equal(result.double(), exact.value)
            return
        assert_within(result, exact, out_dtype, "the result")
        left, right = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
        shape = (*torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], -1)
        grad = sums.exactly(upstream.reshape(*shape[:-1], right.shape[-1]))
        grad = grad.rounded(dtype) if is_wide else grad
        for name, found in gradients.items():
            each = sums.of(grad, right.mT) if name == "a" else sums.of(grad.mT, left).mT
            each = each.rounded(dtype).summed_to((left if name == "a" else right).shape)
            assert_within(found, each.reshaped(tensors[name].shape), dtype, f"{name}'s gradient")

    call = partial(ck.matmul, out_dtype=torch.float32 if is_wide else None)
    written = ["out"] * ("out" in tensors)
    return Trial((out_dtype, sums), call, tensors, check, upstream, wanted, written, sums.switches)


def linear(draw, is_gated=False):
    dtype, activation = draw.choice(FLOATS), draw.choice([None, *ACTIVATIONS])
    sums, (batch, (m, n, k)) = _Sums(dtype, draw.chance(0.5)), _sizes(draw)
    rows, columns = () if draw.chance(0.05) else (*batch, m), n * (1 + is_gated)
    x, weight = _matrix(draw, (*rows, k), dtype), _matrix(draw, (columns, k), dtype, _near_one(k))
    terms = {"bias": draw.tensor((columns,), dtype)} if draw.chance(0.6) else {}
    if not is_gated and draw.chance(0.4):
        terms["residual"] = _matrix(draw, draw.broadcasting_to((*rows, n)), dtype)
    tensors = {"x": x, "weight": weight} | terms

    inner = sums.of(x, weight.T).rounded(dtype)  # it may round wherever PyTorch does
    for term in terms.values():
        inner = (inner + sums.exactly(term)).rounded(dtype)
    gate, up = (inner[..., :n], inner[..., n:]) if is_gated else (inner, None)
    activated = gate.activated(ACTIVATIONS[activation]).rounded(dtype) if activation else gate
    upstream = mask_corners(draw.values((*rows, n), dtype), gate, activation)
    upstream = draw.laid_out(upstream, expands=not activation)

    def check(result, gradients):
        assert_within(result, activated * up if is_gated else activated, dtype, "the result")
        if not gradients:
            return
        grad = sums.exactly(upstream)
        of_gate = (grad * up).rounded(dtype) if is_gated else grad
        of_inner = through_activation(of_gate, gate, activation).rounded(dtype)
        if is_gated:
            of_inner = Bounded.joined([of_inner, (grad * activated).rounded(dtype)], -1)
        count = torch.Size(rows).numel()
        for name, found in gradients.items():
            if name == "x":
                each = sums.of(of_inner, weight)
            elif name == "weight":
                each = sums.of(of_inner.reshaped((count, columns)).mT, x.reshape(count, k))
            else:
                each = of_inner.summed_to(terms[name].shape)
            assert_within(found, each, dtype, f"{name}'s gradient")

    call = partial(ck.gated_linear if is_gated else ck.linear, activation=activation)
    wanted = draw.some(tensors)
    return Trial((activation, sums), call, tensors, check, upstream, wanted, (), sums.switches)


def gated_linear(draw):
    return linear(draw, is_gated=True)


def scaled_mm(draw):
    m, n, k = draw.sizes(4096, 4096, 8192, work=_WORK)
    is_fp8, out_dtype = draw.chance(0.65), draw.choice(FLOATS[:-1])
    a = _matrix(draw, (m, k), draw.choice(FP8) if is_fp8 else torch.int8)
    b = _matrix(draw, (n, k), draw.choice(FP8) if is_fp8 else torch.int8).T
    std = _near_one(k) ** 0.5 / (1 if is_fp8 else 74)
    scale_a = draw.tensor(draw.choice([(), (1,), (m,), (m, 1), (m, 1)]), torch.float32, std)
    scale_b = draw.tensor(draw.choice([(), (1,), (n,), (1, n), (1, n)]), torch.float32, std)
    tensors = {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b}
    if draw.chance(0.5):
        tensors["bias"] = draw.tensor((n,), draw.choice(FLOATS[:-1]))
    upstream, is_fast = _matrix(draw, (m, n), out_dtype), draw.chance(0.4)

    def check(result, gradients):
        exactly = partial(Bounded.exactly, dtype=torch.float32)
        # Fast sums lose that unit again for every 128 of K.
        unit = HOPPERS_FP8_UNIT * (1 + is_fast * k // 128) if is_fp8 else 0
        sums = product(torch.matmul, exactly(a), exactly(b), k if is_fp8 else 8, unit)
        by_row, by_column = exactly(scale_a.reshape(-1, 1)), exactly(scale_b.reshape(1, -1))
        exact = sums * by_row * by_column
        exact = exact + exactly(tensors["bias"]) if "bias" in tensors else exact
        assert_within(result, exact, out_dtype, "the result")
        for name, found in gradients.items():
            grad, tensor = exactly(upstream), tensors[name]
            if name == "scale_a":
                each = (grad * sums * by_column).summed_to(by_row.value.shape)
            elif name == "scale_b":
                each = (grad * sums * by_row).summed_to(by_column.value.shape)
            else:
                each = grad.summed_to((n,))
            assert_within(found, each.reshaped(tensor.shape), tensor.dtype, f"{name}'s gradient")

    call = partial(ck.scaled_mm, out_dtype=out_dtype, fast_accumulation=is_fast)
    wanted = draw.some(list(tensors)[2:]) if draw.chance(0.3) else ()
    return Trial(call.keywords, call, tensors, check, upstream, wanted)


def grouped_mm(draw):
    dtype, count = draw.choice(FLOATS), draw.choice([1, 2, 3, 8, draw.randint(1, 70)])
    t, n, k = draw.sizes(8192, 1024, 1024, work=_WORK // count)
    offsets = [draw.randint(0, t) if draw.chance(0.8) else t for _ in range(count)]
    offsets = sorted(offsets) if draw.chance(0.85) else [draw.randint(-t, 2 * t) for _ in offsets]
    ends = list(itertools.accumulate((min(each, t) for each in offsets), max, initial=0))
    groups, sums = [slice(*each) for each in itertools.pairwise(ends)], _Sums(dtype, False)
    a, b = _matrix(draw, (t, k), dtype), _matrix(draw, (count, k, n), dtype, _near_one(k))
    offsets = torch.tensor(offsets, dtype=torch.int32, device=draw.device)
    upstream = _matrix(draw, (t, n), dtype)

    def by_rows(left, right):
        parts = [sums.of(left[rows], each) for rows, each in zip(groups, right, strict=True)]
        return Bounded.joined([*parts, sums.of(left[ends[-1] :, :0], right[0, :0])], 0)

    def check(result, gradients):
        assert_within(result, by_rows(a, b), dtype, "the result")
        if "a" in gradients:
            assert_within(gradients["a"], by_rows(upstream, b.mT), dtype, "a's gradient")
        if "b" in gradients:
            parts = [sums.of(a[rows].T, upstream[rows])[None] for rows in groups]
            assert_within(gradients["b"], Bounded.joined(parts, 0), dtype, "b's gradient")

    tensors = {"a": a, "b": b, "offsets": draw.laid_out(offsets, expands=False)}
    return Trial(ends, ck.grouped_mm, tensors, check, upstream, draw.some("ab"))


def quantize_rows(draw):
    shape = (*draw.choice([(), (), (3,)]), *draw.sizes(600, 80_000, work=1 << 19))
    x, dtype = draw.tensor(shape, draw.choice(FLOATS[:-1])), draw.choice(list(LARGEST))
    call = partial(ck.quantize_rows, dtype=dtype)
    return Trial(dtype, call, {"x": x}, lambda found, _: assert_quantized(found, x, dtype))


class _Sums:
    """Products at a dtype and a setting of the TF32 switch."""

    def __init__(self, dtype, allows_tf32):
        self.exactly = partial(Bounded.exactly, dtype=dtype)
        self.switches = partial(tf32, allows_tf32)
        self._unit = TF32_UNIT if allows_tf32 and dtype == torch.float32 else 0

    def __repr__(self):
        return "TF32" if self._unit else "no TF32"

    def of(self, a, b):
        a = a if isinstance(a, Bounded) else self.exactly(a)
        # Three TF32 products leave out that of the two small halves, which is worth a few terms.
        return product(torch.matmul, a, self.exactly(b), a.value.shape[-1] + 8, self._unit)


def _sizes(draw):
    """The batch, and M, N and K."""
    batch = tuple(draw.size(5) for _ in range(draw.choice([0, 0, 0, 0, 1, 1, 2, 3])))
    work = _WORK // max(torch.Size(batch).numel(), 1) ** 2
    return batch, draw.sizes(*([512, 512, 2048] if batch else [4096, 4096, 8192]), work=work)


def _near_one(k):
    """The deviation of weights whose sums reach the corners of every activation."""
    return 2 * max(k, 1) ** -0.5


def _matrix(draw, shape, dtype, std=1.0, expands=True):
    order = list(reversed(range(len(shape))))
    if draw.chance(0.3):
        order[:2] = order[1::-1]
    return draw.tensor(shape, dtype, std, order=order, expands=expands)
