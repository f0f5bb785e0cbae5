"""Cases of the small ops, and of `pointwise`."""

from functools import partial

import torch
import torch.nn.functional as F

import cudakern as ck
from tests.fuzz.draw import FLOATS, Trial
from tests.pointwise_oracle import assert_rounded, horner, mixed

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def add(draw):
    shape, dtypes = _shape(draw), [*FLOATS, *_INTEGERS, torch.bool]
    first = draw.choice(dtypes)
    a = draw.tensor(draw.broadcasting_to(shape), first)
    b = draw.tensor(draw.broadcasting_to(shape), first if draw.chance(0.6) else draw.choice(dtypes))
    number = draw.choice([3, -0.75, True]) if draw.chance(0.15) else None
    tensors = {"a": a, "b": b} if number is None else {"a": a}
    on_cpu = a.cpu().clone(), b.cpu() if number is None else number
    dtype = torch.result_type(*on_cpu)
    alpha = draw.choice([1, 1, 2] + [-0.3] * dtype.is_floating_point) if dtype != torch.bool else 1
    expected = torch.add(*on_cpu, alpha=alpha)
    written = draw.choice([[], [], ["out"], ["a"]])
    if written == ["out"]:
        tensors["out"] = draw.tensor(expected.shape, dtype, expands=False)
    elif (a.shape, a.dtype) != (expected.shape, dtype) or 0 in a.stride():
        written = []

    def call(a, b=number, out=None):
        return ck.add(a, b, alpha=alpha, out=a if written == ["a"] else out)

    def check(result, _):
        assert result.dtype == dtype
        if not dtype.is_floating_point:
            assert torch.equal(result.cpu(), expected)
            return
        x, y = (each.to(dtype).double() if torch.is_tensor(each) else each for each in on_cpu)
        assert_rounded(result, x + alpha * y, abs(x) + abs(alpha * y))

    return Trial((number, alpha), call, tensors, check, written=written)


def arange(draw):
    dtype = draw.choice([*FLOATS, torch.int16, torch.int32, torch.int64])
    steps = [1, 1, 2, -1, -3] + [0.1, -0.37] * dtype.is_floating_point
    start, step = draw.choice([0, 0, 5, -1000]), draw.choice(steps)
    bounds = start, start + step * draw.size(10_000), step
    exact = torch.arange(*bounds, dtype=torch.float64)
    tensors = {"out": draw.tensor(exact.shape, dtype, expands=False)} if draw.chance(0.5) else {}

    def check(result, _):
        assert result.dtype == dtype
        if draw.device == "cpu" or not dtype.is_floating_point:
            # The CPU's 16-bit values are PyTorch's, whose rounding depends on the layout.
            slack = torch.finfo(dtype).eps if dtype.is_floating_point else 0
            assert ((result.cpu() - exact).abs() <= 2 * slack * (exact.abs() + 128)).all()
        else:
            assert_rounded(result, exact, exact.abs() + abs(start))

    call = partial(ck.arange, *bounds, dtype=dtype, device=draw.device)
    return Trial((bounds, dtype), call, tensors, check, written=list(tensors))


def polynomial_activation(draw):
    x = draw.tensor(_shape(draw), draw.choice(FLOATS))
    terms = [draw.uniform(-1, 1) for _ in range(draw.randint(1, 5))]
    slopes = [each * (len(terms) - 1 - index) for index, each in enumerate(terms[:-1])]
    upstream, steps = draw.tensor(x.shape, x.dtype), 2 * len(terms) + 2

    def check(result, gradients):
        wide, grad = x.cpu().double(), upstream.cpu().double()
        assert_rounded(result, horner(wide, terms), horner(wide.abs(), map(abs, terms)), steps)
        for found in gradients.values():
            magnitude = grad.abs() * horner(wide.abs(), map(abs, slopes))
            assert_rounded(found, grad * horner(wide, slopes), magnitude, steps)

    call = partial(ck.polynomial_activation, coefficients=terms)
    return Trial(terms, call, {"x": x}, check, upstream, draw.some("x"))


def mixup(draw):
    batch, classes = draw.size(40, least=1), draw.size(1000, least=1)
    shape = (batch, *draw.sizes(*[80] * draw.randint(0, 3), work=1 << 13))
    x, smoothing = draw.tensor(shape, draw.choice([*FLOATS, torch.uint8])), draw.choice([0, 0.1])
    index_dtype = draw.choice([torch.int64, torch.int32])
    partners = torch.randint(-batch, batch, (batch,), dtype=index_dtype, device=draw.device)
    labels = torch.randint(classes, (batch,), device=draw.device)
    if draw.chance(0.3):
        labels = torch.rand(batch, classes, device=draw.device).to(draw.choice(FLOATS))
    tensors = {"x": x, "labels": draw.laid_out(labels), "permutation": draw.laid_out(partners)}
    number = draw.random()
    if draw.chance(0.5):
        tensors["lam"] = draw.laid_out(torch.rand(draw.choice([1, batch]), device=draw.device))
    upstream = draw.tensor(shape, x.dtype if x.is_floating_point() else torch.float32)

    def check(result, gradients):
        on_cpu = {name: each.cpu() for name, each in tensors.items()}
        mix = partial(mixed, lam=on_cpu.get("lam", number), permutation=on_cpu["permutation"])
        leaf, rows = on_cpu["x"].double().clone().requires_grad_(), on_cpu["labels"]
        rows = (rows if rows.is_floating_point() else F.one_hot(rows, classes)).double()
        with torch.enable_grad():
            exact = mix(leaf)
        assert_rounded(result[0], exact.detach(), 256 if x.dtype == torch.uint8 else 6)
        assert_rounded(result[1], mix(rows * (1 - smoothing) + smoothing / classes), 1)
        for found in gradients.values():
            (expected,) = torch.autograd.grad(exact, leaf, upstream.cpu().double())
            assert_rounded(found, expected, 6 * batch)

    def call(x, labels, permutation, lam=number):
        return ck.mixup(x, labels, lam, permutation, num_classes=classes, label_smoothing=smoothing)

    wanted = draw.some("x") if x.is_floating_point() else ()
    return Trial((classes, smoothing), call, tensors, check, upstream, wanted)


def pointwise(draw):
    shape, dtype = _shape(draw), draw.choice(FLOATS)
    tensors = {name: draw.tensor(draw.broadcasting_to(shape), dtype) for name in "abc"}

    def check(result, _):
        a, b, c = (each.cpu().double() for each in tensors.values())
        assert result.dtype == dtype
        assert_rounded(result, a * b + c.sin(), (a * b).abs() + 1)

    return Trial((), ck.pointwise("a * b + sin(c)", *tensors), tensors, check)


def _shape(draw):
    dims = draw.choice([0, 1, 1, 2, 2, 3, 4, 4, 6])
    return tuple(draw.sizes(*[20_000 if dims == 1 else 300] * dims, work=1 << 17))
