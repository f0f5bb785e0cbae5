"""Running error analysis: exact values, with how far rounding may take a kernel from them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Bounded:
    value: Tensor
    error: Tensor
    eps: float
    """Of the arithmetic. Tensor cores truncate, so an addition may lose all of it."""

    @classmethod
    def exactly(cls, tensor, dtype):
        """An input to a kernel for `dtype`."""
        value = tensor.detach().double()
        eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        return cls(value, torch.zeros_like(value), eps)

    @classmethod
    def joined(cls, parts, dim):
        values, errors = zip(*((each.value, each.error) for each in parts), strict=True)
        return cls(torch.cat(values, dim), torch.cat(errors, dim), parts[0].eps)

    def __getitem__(self, index):
        return Bounded(self.value[index], self.error[index], self.eps)

    def reshaped(self, shape):
        return Bounded(self.value.reshape(shape), self.error.reshape(shape), self.eps)

    @property
    def mT(self):
        return Bounded(self.value.mT, self.error.mT, self.eps)

    @property
    def largest(self):
        return self.value.abs() + self.error

    def widened(self, error):
        return replace(self, error=self.error + error)

    def rounded(self, dtype):
        limits = torch.finfo(dtype)
        return self.widened(limits.eps / 2 * (self.largest + limits.tiny))

    def scaled(self, factor):
        error = abs(factor) * (self.error + 2 * self.eps * self.largest)
        return Bounded(self.value * factor, error, self.eps)

    # Each step is allowed a few roundings, so that a kernel may arrange a formula as it likes.
    def __add__(self, other):
        error = self.error + other.error + 2 * self.eps * (self.largest + other.largest)
        return Bounded(self.value + other.value, error, self.eps)

    def __sub__(self, other):
        return self + replace(other, value=-other.value)

    def __mul__(self, other):
        error = self.error * other.largest + self.value.abs() * other.error
        error = error + 2 * self.eps * self.largest * other.largest
        return Bounded(self.value * other.value, error, self.eps)

    def rsqrt(self, offset):
        """`1 / sqrt(self + offset)`, for a value that cannot be negative."""
        value = (self.value + offset).rsqrt()
        most = ((self.value - self.error).clamp_min(0) + offset).rsqrt()
        return Bounded(value, most * (1 + 4 * self.eps) - value, self.eps)

    def activated(self, function):
        """No activation is steeper than 1.5. In fp32, a kernel may approximate its formula."""
        formula = 8 * self.eps * (1 + self.largest) + 2e-5 * (self.eps > 1e-10)
        return Bounded(function(self.value), 1.5 * self.error + formula, self.eps)

    def sum(self, dims):
        count = self.value.numel() // max(self.value.sum(dims).numel(), 1)
        error = self.error + count * self.eps * self.largest
        return Bounded(self.value.sum(dims, True), error.sum(dims, True), self.eps)

    def summed_to(self, shape):
        """The gradient of a tensor of this shape, which was broadcast."""
        extra = self.value.dim() - len(shape)
        dims = [*range(extra), *(extra + dim for dim, size in enumerate(shape) if size == 1)]
        return (self.sum(dims) if dims else self).reshaped(shape)


def assert_within(found, bounded, dtype, what):
    """`found` has this dtype, and is one rounding from within the bound."""
    exact, error = bounded.value, bounded.rounded(dtype).error
    assert found.dtype == dtype, f"{what} is {found.dtype}, not {dtype}"
    assert_near(found, exact, error, what)


def assert_near(found, exact, error, what):
    assert found.shape == exact.shape, f"{what} has shape {found.shape}, not {exact.shape}"
    wrong = ~((found.double() - exact).abs() <= error)
    if wrong.any():
        first, last = (tuple(wrong.nonzero()[end].tolist()) for end in (0, -1))
        raise AssertionError(
            f"{what}: {wrong.sum()} of {wrong.numel()} wrong ({found.isnan().sum()} NaN), from "
            f"{first} to {last}. The first is {found[first].item():.6g}; "
            f"it must be {exact[first].item():.6g} within {error[first].item():.3g}"
        )


def product(multiply, a, b, terms, unit=0.0):
    """A bilinear function that adds up to `terms` products, of operands good to `unit`.

    `b` is exact.
    """
    share = (terms + 1) * a.eps + unit * (2 + unit)
    error = multiply(a.error + share * a.largest, b.value.abs())
    return Bounded(multiply(a.value, b.value), error, a.eps)
