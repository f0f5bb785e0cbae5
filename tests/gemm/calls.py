"""A class for each form of matrix product: its random inputs, call and expected result."""

import contextlib
from dataclasses import dataclass, fields
from functools import partial

import torch

import cudakern as ck
from cudakern.bench.cublas import tf32
from cudakern.ops.gemm.gated_linear import gated_pair
from tests.fixtures.activations import ACTIVATIONS
from tests.fixtures.guards import assert_guards_intact, guarded
from tests.fixtures.rounding import Bounded, product
from tests.gemm.oracle import Expected, joined


@dataclass(frozen=True, repr=False)
class Call:
    """Each has `inputs(device)`, `bind(*inputs)` for `explain`, and `expected(*inputs)`."""

    size: tuple[int, int, int]
    """M, N, K."""
    layout: str = "nt"
    """Of A [M, K] and B [K, N]; a "t" is the transpose of a row-major matrix."""
    dtype: torch.dtype = torch.bfloat16
    aligned: bool = True
    """Else pointers are one element off, and pitches are odd where the rows are."""
    tf32: bool = False
    weights: tuple[int, ...] = ()
    """The inputs that are passed in float32, under autocast."""

    def __repr__(self):
        changed = [each.name for each in fields(self) if getattr(self, each.name) != each.default]
        words = (f"{name}={getattr(self, name)!r}" for name in changed)
        return f"{type(self).__name__}({', '.join(words)})"

    def run(self, *inputs):
        """The results, by name."""
        return {"the result": self.bind(*inputs)()}

    def autocast(self, device):
        return torch.autocast(device, self.dtype) if self.weights else contextlib.nullcontext()

    def passed(self, inputs):
        """The inputs, with weights in float32 that round to them, at the same strides amid NaN."""
        inputs = list(inputs)
        for index, x in enumerate(inputs):
            if index in self.weights and x is not None:
                memory = x.new_full((x.untyped_storage().nbytes() // 2,), torch.nan).float()
                wide = memory.as_strided(x.shape, x.stride(), x.storage_offset())
                inputs[index] = wide.uniform_(1 - 2**-13, 1 + 2**-13).mul_(x)
        return inputs

    def faults(self, choices, device, place=None):
        """A line for each choice that is wrong. A result with the bits of a right one is right.

        Inputs are made and results checked on `device`. `place` moves an input to where it runs.
        """
        inputs, right = self.inputs(device), None
        with tf32(False):
            expected = self.expected(*inputs)
        inputs = [x if x is None or not place else place(x) for x in self.passed(inputs)]
        for choice in choices:
            try:
                with tf32(self.tf32), self.autocast(inputs[0].device.type), ck.force(choice):
                    results = {name: x.detach().to(device) for name, x in self.run(*inputs).items()}
                if right and all(torch.equal(results[name], right[name]) for name in expected):
                    continue
                found = {name: each.fault(results[name]) for name, each in expected.items()}
            except (AssertionError, ValueError) as error:  # broken padding, or a refusal
                yield f"{choice}: {self}: {error}"
            except RuntimeError as error:  # a CUDA error makes all later calls fail
                raise RuntimeError(f"{choice}: {self}: {error}") from error
            else:
                yield from (f"{choice}: {self}: {name} {x}" for name, x in found.items() if x)
                right = right if any(found.values()) else results

    def _tensor(self, device, *shape, letter="n", dtype=None, aligned=None):
        if letter == "t":
            turned = (*shape[:-2], shape[-1], shape[-2])
            return self._tensor(device, *turned, dtype=dtype, aligned=aligned).mT
        step = 16 if (self.aligned if aligned is None else aligned) else 1
        return guarded(
            *shape, dtype=dtype or self.dtype, device=device, offset=step, pitch_step=step
        )

    def _weight(self, device, rows, letter=None, aligned=None):
        """[rows, K], at a scale that takes the sums past every activation's corners."""
        k, letter = self.size[2], letter or self.layout[1]
        return self._tensor(device, k, rows, letter=letter, aligned=aligned).mul_(3 * k**-0.5).T

    def _vector(self, device, size, dtype=None):
        return self._tensor(device, size, dtype=dtype, aligned=False)


@dataclass(frozen=True, repr=False)
class Plain(Call):
    batch: tuple[int, ...] = ()
    b_batch: tuple[int, ...] | None = None
    """If it is not A's."""
    wide: bool = False
    """Whether 16-bit inputs give fp32."""
    out: str | None = "n"
    """The layout of `out=`, which lies amid NaN."""

    @property
    def out_dtype(self):
        if self.dtype == torch.int8:
            return torch.int32
        return torch.float32 if self.wide and self.dtype.itemsize == 2 else self.dtype

    def inputs(self, device):
        (m, n, k), b_batch = self.size, self.batch if self.b_batch is None else self.b_batch
        a = self._tensor(device, *self.batch, m, k, letter=self.layout[0])
        return a, self._tensor(device, *b_batch, k, n, letter=self.layout[1])

    def bind(self, a, b):
        (m, n, _), dtype = self.size, self.out_dtype
        out = self.out and self._tensor(a.device, *self.batch, m, n, letter=self.out, dtype=dtype)
        if out is not None:
            out.fill_(torch.nan if dtype.is_floating_point else 1 << 30)
        return partial(
            ck.matmul,
            a,
            b,
            out_dtype=None if dtype in (self.dtype, torch.int32) else dtype,
            out=out,
        )

    def run(self, a, b):
        results = super().run(a, b)
        if self.out:
            assert_guards_intact(results["the result"])
        return results

    def expected(self, a, b):
        if self.dtype == torch.int8:
            exact = a.double() @ b.double()
            return {"the result": Expected(Bounded.exactly(exact, torch.float64), torch.int32)}
        sums = Expected.of_product(a, b, self.tf32)
        sums = sums if self.out_dtype == self.dtype else Expected(sums.bounded, self.out_dtype)
        return {"the result": sums.rounded()}


@dataclass(frozen=True, repr=False)
class _Layer(Call):
    batch: tuple[int, ...] = ()
    bias: bool = True
    activation: str | None = None
    kept: bool = False
    """Whether x needs a gradient, so that the kernel keeps the values before the activation."""
    nan_row: bool = False

    def run(self, x, *others):
        if not self.kept:
            return super().run(x, *others)
        saved = []

        def note(tensor):
            saved.append(tensor.detach())  # the graph holds this list, which must not hold it
            return saved[-1]

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            result = self.bind(x.detach().requires_grad_(), *others)()
        known = {each.data_ptr() for each in (x, *others, result) if each is not None}
        kept = [each for each in saved if each.data_ptr() not in known]
        assert len(kept) == 1, f"autograd saved {len(kept)} new tensors"
        return {"the result": result, "kept": kept[0]}

    def _x(self, device):
        m, _, k = self.size
        x = self._tensor(device, *self.batch, m, k, letter=self.layout[0])
        if self.nan_row:
            x[..., m // 2, k // 2] = torch.nan
        return x

    def _sums(self, x, weight, bias):
        return Expected.of_product(x, weight.T, self.tf32).plus(bias).rounded()

    def _activated(self, inner):
        return inner.activated(ACTIVATIONS[self.activation]).rounded() if self.activation else inner

    def _gated(self, gate, up):
        result = {"the result": self._activated(gate).times(up).rounded()}
        return result | ({"kept": joined(torch.stack, [gate, up])} if self.kept else {})


@dataclass(frozen=True, repr=False)
class Linear(_Layer):
    residual: str | None = None
    """"aligned", "unaligned", "transposed", or one "row" or "column" for all."""

    def inputs(self, device):
        (m, n, _), kind = self.size, self.residual
        shape = {"row": (1, n), "column": (m, 1)}.get(kind, (*self.batch, m, n))
        letter = "t" if kind == "transposed" else "n"
        residual = kind and self._tensor(device, *shape, letter=letter, aligned=kind != "unaligned")
        bias = self._vector(device, n) if self.bias else None
        return self._x(device), self._weight(device, n), bias, residual

    def bind(self, x, weight, bias, residual):
        residual = residual if residual is None else residual.expand(*self.batch, *self.size[:2])
        return partial(ck.linear, x, weight, bias, activation=self.activation, residual=residual)

    def expected(self, x, weight, bias, residual):
        inner = self._sums(x, weight, bias)
        inner = inner if residual is None else inner.plus(residual).rounded()
        return {"the result": self._activated(inner)} | ({"kept": inner} if self.kept else {})


@dataclass(frozen=True, repr=False)
class Gated(_Layer):
    """N counts the result's columns."""

    activation: str | None = "silu"

    def inputs(self, device):
        rows = 2 * self.size[1]
        bias = self._vector(device, rows) if self.bias else None
        return self._x(device), self._weight(device, rows), bias

    def bind(self, *inputs):
        return partial(ck.gated_linear, *inputs, activation=self.activation)

    def expected(self, x, weight, bias):
        biases = (None, None) if bias is None else bias.chunk(2)
        return self._gated(*map(partial(self._sums, x), weight.chunk(2), biases))


@dataclass(frozen=True, repr=False)
class Pair(_Layer):
    activation: str | None = "silu"
    unbiased: str | None = None
    """"gate" or "up", if that one alone has no bias."""
    up: str | None = None
    """How the second weight differs from the first: "transposed" or "unaligned"."""

    def inputs(self, device):
        n, other = self.size[1], {"n": "t", "t": "n"}[self.layout[1]]
        differences = {"transposed": {"letter": other}, "unaligned": {"aligned": False}}
        weights = self._weight(device, n), self._weight(device, n, **differences.get(self.up, {}))
        has_bias = (self.bias and name != self.unbiased for name in ("gate", "up"))
        return (
            self._x(device),
            *weights,
            *(self._vector(device, n) if x else None for x in has_bias),
        )

    def bind(self, *inputs):
        return partial(gated_pair, *inputs, activation=self.activation)

    def expected(self, x, gate, up, gate_bias, up_bias):
        return self._gated(self._sums(x, gate, gate_bias), self._sums(x, up, up_bias))


@dataclass(frozen=True, repr=False)
class Scaled(Call):
    b_dtype: torch.dtype | None = None
    """If it is not A's."""
    scales: str = "mn"
    """The dimensions along which they vary."""
    bias: torch.dtype | None = None
    out_dtype: torch.dtype = torch.bfloat16
    fast: bool = False
    unit: float = 0
    """What the sums may lose beyond fp32's rounding."""

    def inputs(self, device):
        m, n, k = self.size
        a = self._tensor(device, m, k, letter=self.layout[0])
        b = self._tensor(device, k, n, letter=self.layout[1], dtype=self.b_dtype)
        unit = k**-0.25 / (74 if self.dtype == torch.int8 else 1)  # so that results are near 1
        scales = (
            self._vector(device, size if name in self.scales else 1, torch.float32)
            for name, size in (("m", m), ("n", n))
        )
        bias = self.bias and self._vector(device, n, self.bias)
        return a, b, *(each.abs_().add_(0.25).mul_(unit) for each in scales), bias

    def bind(self, *inputs):
        return partial(ck.scaled_mm, *inputs, out_dtype=self.out_dtype, fast_accumulation=self.fast)

    def expected(self, a, b, scale_a, scale_b, bias):
        exactly = partial(Bounded.exactly, dtype=torch.float32)
        terms = 8 if self.dtype == torch.int8 else self.size[2]
        sums = product(torch.matmul, exactly(a), exactly(b), terms, self.unit)
        sums = sums * exactly(scale_a[:, None]) * exactly(scale_b)
        sums = sums if bias is None else sums + exactly(bias)
        return {"the result": Expected(sums, self.out_dtype).rounded()}


@dataclass(frozen=True, repr=False)
class Grouped(Call):
    """The forward pass and both gradients. Rows past the last end hold NaN."""

    offsets: tuple[int, ...] = ()
    nan_row: int | None = None

    @property
    def ends(self):
        ends = [0]
        for offset in self.offsets:
            ends.append(min(max(offset, ends[-1]), self.size[0]))
        return ends

    def inputs(self, device):
        t, n, k = self.size
        a, grad = (self._tensor(device, t, size, letter=self.layout[0]) for size in (k, n))
        for each in (a, grad):
            each[self.ends[-1] :] = torch.nan
            if self.nan_row is not None:
                each[self.nan_row] = torch.nan
        b = self._tensor(device, len(self.offsets), k, n, letter=self.layout[1])
        return a, b, torch.tensor(self.offsets, dtype=torch.int32, device=device), grad

    def bind(self, a, b, offsets, _):
        return partial(ck.grouped_mm, a, b, offsets)

    def run(self, a, b, offsets, grad):
        leaves = a.detach().requires_grad_(), b.detach().requires_grad_()
        result = self.bind(*leaves, offsets, grad)()
        # On autograd's own threads, a forced variant that refuses would be passed over.
        with torch.autograd.set_multithreading_enabled(False):
            of_a, of_b = torch.autograd.grad(result, leaves, grad)
        return {"the result": result, "a's gradient": of_a, "b's gradient": of_b}

    def expected(self, a, b, _, grad):
        groups = [slice(*each) for each in zip(self.ends, self.ends[1:], strict=False)]

        def by_rows(left, right):
            parts = [Expected.of_product(left[rows], right[g]) for g, rows in enumerate(groups)]
            zeros = Expected.of_product(left[self.ends[-1] :, :0], right[0, :0])
            return joined(torch.cat, [*parts, zeros]).rounded()

        of_b = joined(torch.stack, [Expected.of_product(a[rows].T, grad[rows]) for rows in groups])
        return {
            "the result": by_rows(a, b),
            "a's gradient": by_rows(grad, b.mT),
            "b's gradient": of_b.rounded(),
        }
