"""Estimates how far rounding may take a folding model's op from its formula, by simulating it.

A worst-case bound through two norms would allow nearly anything, and the accuracy rule is noise on
few outputs. So the formula is run in float64 several times, rounded wherever PyTorch or a kernel
may round, forward and backward. Each step rounds to a grid with a random scale, so that each run
has other errors, yet equal values have equal ones, which do not average out.
"""

import statistics
from functools import partial
from typing import NamedTuple

import torch

from tests.fixtures.activations import ACTIVATIONS
from tests.fixtures.calls import arithmetic_of, input_name, tensors_of

_RUNS = 48
_ALLOWANCE = 3
"""Times the largest of the simulated errors."""


def assert_near(found, call, upstream, draw, exact_formula, formula):
    """`found` has the result, and then gradients by name. `formula` takes a call and `Steps`.

    Each error, as L2 norm and at its largest, is held to the largest among the runs. That only
    grows, so the runs can stop as soon as it is enough.
    """
    names = list(found)[1:]
    exact = dict(zip(found, _evaluate(exact_formula, call, names, upstream), strict=True))
    for name, each in found.items():
        assert each.shape == exact[name].shape, f"{name} has shape {each.shape}"
    if not all(each.numel() for each in tensors_of(call).values()):
        assert not any(each.any() for each in found.values()), "a sum of nothing is not zero"
        return

    # An overflow is as far from the truth as the largest number is.
    limits = {name: _largest(call, each.dtype) for name, each in found.items()}
    ours = [
        each.double().nan_to_num(torch.nan, limits[name], -limits[name]) - exact[name]
        for name, each in found.items()
    ]
    errors, sizes = _norms(ours), _norms(exact.values())
    last = _norms(_last_rounding(call, name, found[name].dtype, exact[name]) for name in found)
    labels = [(name, norm) for name in found for norm in ("L2", "largest")]
    unexplained = {i: [] for i in range(len(labels))}

    for turn in range(_RUNS):
        steps = Steps(call, draw, underflows=turn % 2 == 1)
        simulated = _evaluate(partial(formula, steps=steps), call, names, upstream)
        moved = _norms(a - b for a, b in zip(simulated, exact.values(), strict=True))
        # Parts of a tensor that comes near the end of its type's range may overflow.
        peaks = zip(found, sizes[1::2], moved[1::2], strict=True)
        in_range = [name for name, peak, move in peaks if not peak + move > limits[name] / 8]
        unexplained = {
            i: [*earlier, moved[i]]
            for i, earlier in unexplained.items()
            if labels[i][0] in in_range and not errors[i] <= _ALLOWANCE * moved[i] + last[i]
        }
        if not unexplained:
            return

    faults = {}
    for i, moves in unexplained.items():
        # Where a few ill-conditioned pixels make the error, the runs differ, and bound it less.
        alike = moves[::2]
        tail = max(alike) / middle if (middle := statistics.median(alike)) else 1
        bound, (name, norm) = _ALLOWANCE * max(moves) * tail + last[i], labels[i]
        if not errors[i] <= bound and name not in faults:
            distances = ours[i // 2].abs().nan_to_num(torch.inf)
            place = (distances == distances.max()).nonzero()[0].tolist()
            faults[name] = (
                f"{name}: {norm} error {errors[i]:.3g} of {sizes[i]:.3g}, "
                f"{errors[i] / bound:.3g} times the bound, most at {place}"
            )
    assert not faults, "; ".join(faults.values())


class _Format(NamedTuple):
    digits: int
    tiny: float
    """Below this the grid gets no finer."""

    def round(self, values, phase):
        octaves = values.abs().clamp_min_(self.tiny).log2_().sub_(phase).floor_()
        steps = octaves.add_(phase + 1 - self.digits).exp2_()
        return (values / steps).round_().mul_(steps)


# Subnormals may be flushed, except fp16's. fp32's sums lose more than one rounding, and "ieee"
# holds an operand in 22 bits.
_BF16, _TF32, _FP32 = (_Format(digits, 2.0 ** (digits - 126)) for digits in (8, 11, 19))
_FP16, _FP64 = _Format(11, 2.0**-14), _Format(49, 2.0**-900)


class _Rounding(torch.autograd.Function):
    """Of a value, and of its gradient."""

    @staticmethod
    def forward(ctx, values, form, grad_form, draw):
        ctx.form, ctx.phase = grad_form, draw.random()
        return form.round(values, draw.random()) if form else values.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.form.round(grad, ctx.phase), None, None, None


class _Norm(torch.autograd.Function):
    """Normalised rows times the gain, in fp32. The backward pass has them as operands are."""

    @staticmethod
    def forward(ctx, rows, gain, eps, wide, narrow):
        centred = wide(rows) - wide(rows.mean(-1, keepdim=True))
        inverse = wide((centred.square().mean(-1, keepdim=True) + eps).rsqrt())
        normal = centred * inverse
        ctx.kept = normal, inverse, gain, wide, narrow
        return wide(normal * gain)

    @staticmethod
    def backward(ctx, grad):
        normal, inverse, gain, wide, narrow = ctx.kept
        normal, gained = narrow(normal), narrow(grad * gain)
        level, tilt = (wide(each.mean(-1, keepdim=True)) for each in (gained, gained * normal))
        of_rows = (gained - level - normal * tilt) * inverse
        return of_rows, (grad * normal).sum_to_size(gain.shape), None, None, None


class Steps:
    """Those of a formula. They round to the operands' format by `narrow`.

    Sums and biases are `rounded` as operands are, except that TF32's stay in fp32. Not every run
    underflows, since that also removes errors which a wider range would keep.
    """

    def __init__(self, call, draw, underflows):
        arithmetic = arithmetic_of(call)
        narrow = {torch.bfloat16: _BF16, torch.float16: _FP16, torch.float32: _FP32}
        narrow = _TF32 if call.get("precision") == "tf32" else narrow.get(arithmetic, _FP64)
        wide = _FP64 if arithmetic == torch.float64 else _FP32
        forms = narrow, wide, wide if narrow is _TF32 else narrow
        narrow, wide, stored = forms if underflows else (x._replace(tiny=_FP64.tiny) for x in forms)

        def rounding(form, grad_form):
            return lambda values: _Rounding.apply(values, form, grad_form, draw)

        self.narrow, self._wide = rounding(narrow, narrow), rounding(wide, wide)
        self.rounded, self._narrow_gradient = rounding(stored, narrow), rounding(None, narrow)
        # Outside autocast, PyTorch would first have to give every tensor one dtype.
        tensors = {} if call.get("autocast") else tensors_of(call)
        self._cast = [name for name, each in tensors.items() if each.dtype != arithmetic]

    def cast(self, call):
        return call | {name: self.narrow(call[name]) for name in self._cast if name != "kv_lengths"}

    def norm(self, rows, gain, bias, eps):
        gain = rows.new_ones(rows.shape[-1]) if gain is None else gain
        gained = _Norm.apply(self._narrow_gradient(rows), gain, eps, self._wide, self.narrow)
        return self.narrow(gained if bias is None else gained + bias)

    def multiply(self, a, b, bias=None):
        """`a @ b.mT + bias`."""
        sums = self.narrow(a) @ self.narrow(b).mT
        return self.rounded(sums if bias is None else sums + self.rounded(bias))

    def activate(self, name, values):
        """A sigmoid's slope comes from its rounded value."""
        if name != "sigmoid":
            return self.narrow(ACTIVATIONS[name](values))
        gate = self.narrow(values.detach().sigmoid())
        return self.narrow(gate + (values - values.detach()) * (gate * (1 - gate)))

    def softmax(self, logits):
        """So does this one's, in fp32."""
        weights, change = self._wide(logits.detach().softmax(-1)), logits - logits.detach()
        return weights + weights * (change - (weights * change).sum(-1, keepdim=True))


def _largest(call, dtype):
    return min(torch.finfo(each).max for each in (dtype, arithmetic_of(call)))


def _last_rounding(call, name, dtype, exact):
    """A parameter's gradient is a sum over all pixels, whose roundings may all go one way."""
    x, limits = call[input_name(call)], torch.finfo(dtype)
    sums = torch.finfo(torch.promote_types(x.dtype, torch.float32))
    steps = limits.eps + name.endswith(("weight", "bias")) * sums.eps * x.shape[:-1].numel() / 4
    return steps * (exact.abs() + limits.tiny) + sums.tiny


def _norms(tensors):
    """Each one's L2 norm and largest magnitude, after one wait for the GPU."""
    return torch.stack([x for each in tensors for x in (each.norm(), each.abs().max())]).tolist()


@torch.enable_grad()
def _evaluate(formula, call, names, upstream):
    wide = {name: each.detach().double() for name, each in tensors_of(call).items()}
    leaves = [wide[name].requires_grad_() for name in names]
    result = formula(call | wide)
    gradients = torch.autograd.grad(result, leaves, upstream.double()) if names else ()
    return [result.detach(), *gradients]
