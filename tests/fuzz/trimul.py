"""Cases of `trimul`.

A worst-case bound through two norms would allow nearly anything, and the accuracy rule is noise on
few outputs. So the formula is run in float64 with a random error in every step, of the size of the
call's rounding. How far that moves a tensor is the measure of our error in it.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests import trimul_oracle as oracle
from tests.fuzz.draw import Trial
from tests.trimul_grad_oracle import float_mask, upstream_for

_SETTINGS = [*oracle.SETTINGS, "bf16", "bf16", "bf16", "fp16"]
_WIDTHS = [
    (32, 32),
    (64, 64),
    (128, 128),
    (128, 128),
    (256, 256),
    (64, 128),
    (256, 128),
    (384, 128),
]
_SHAKES = 3
_ALLOWANCE = 3
"""Times the largest of the shaken errors."""


def trimul(draw):
    c, h = draw.choice(_WIDTHS) if draw.chance(0.5) else draw.sizes(800, 300, work=1 << 30)
    c, h = max(c, 2), max(h, 2)
    batch = tuple(draw.size(3) for _ in range(draw.choice([0, 1, 1, 1, 2])))
    pixels = (1 << (22 if draw.device == "cuda" else 14)) // max(c, h)
    n = draw.size(int((pixels / max(torch.Size(batch).numel(), 1)) ** 0.5) + 1)
    options = {"direction": draw.choice(oracle.DIRECTIONS), "residual": draw.chance(0.3)}
    options |= {"gate": "hidden" if draw.chance(0.25) else "output"}
    # A norm of two channels is a step, whose slope is 1 / sqrt(eps) where they happen to be equal.
    # At the usual eps a few such pixels make all of the error, PyTorch's too.
    options |= {"eps": 0.01} if min(c, h) == 2 else {}
    call = oracle.random_call(draw.device, draw.choice(_SETTINGS), n, c, h, batch, **options)
    is_float = draw.chance(0.4)
    mask = float_mask(call) if is_float else call["mask"].to(draw.choice([torch.bool, torch.long]))
    shape = draw.broadcasting_to(mask.shape) if mask.numel() else mask.shape
    call["mask"] = mask.flatten()[: torch.Size(shape).numel()].view(shape)
    optional = [name for name in oracle.PARAMETERS if "bias" in name or "norm" in name]
    share = draw.choice([0, 0.3])
    for name in [*optional, "mask"]:
        if draw.chance(share):
            del call[name]

    in_place = draw.chance(0.1)
    tensors = {
        name: draw.laid_out(each, expands=not (in_place and name == "x"))
        for name, each in oracle.tensors_of(call).items()
    }
    options = {name: each for name, each in call.items() if name not in tensors}
    options |= {"inplace": True} if in_place else {}
    before = options | tensors | {"x": tensors["x"].clone()}
    floats = [name for name, each in tensors.items() if each.is_floating_point()]
    wanted, upstream = () if in_place else draw.some(floats), draw.laid_out(upstream_for(before))

    def check(result, gradients):
        assert result.dtype == (before["x"] if in_place else upstream).dtype
        assert all(each.dtype == tensors[name].dtype for name, each in gradients.items())
        _assert_near({"the result": result} | gradients, before, upstream)

    def run(**tensors):
        return oracle.run(options | tensors)

    return Trial(options, run, tensors, check, upstream, wanted, ["x"] * in_place)


class _Shaken(TorchDispatchMode):
    def __init__(self, unit):
        super().__init__()
        self._unit = unit

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_new = not (function.is_view or function._schema.is_mutable)
        if is_new and isinstance(result, torch.Tensor) and result.is_floating_point():
            return result * torch.empty_like(result).uniform_(1 - self._unit, 1 + self._unit)
        return result


def _unit(call):
    """fp32's sums lose more than one rounding, and "ieee" holds an operand in 22 bits."""
    dtype, precision = call.get("autocast") or call["x"].dtype, call.get("precision")
    dtype = {"tf32": torch.float16, "bfloat16": torch.bfloat16}.get(precision, dtype)
    return torch.finfo(dtype).eps * (0.5 if dtype.itemsize == 2 else 4)


def _summing_error(call):
    """Relative, of a sum over all pixels that is rounded after each."""
    x = call["x"]
    accumulator = torch.promote_types(x.dtype, torch.float32)
    return torch.finfo(accumulator).eps / 2 * x.shape[:-1].numel() ** 0.5


@torch.enable_grad()
def _formula(call, names, upstream):
    # The product by 1 stands for the rounding of an input, or of a weight with its norm's.
    wide = {name: each.detach().double() * 1 for name, each in oracle.tensors_of(call).items()}
    leaves = [wide[name].requires_grad_() for name in names]
    result = oracle.exact(call | wide)
    gradients = torch.autograd.grad(result, leaves, upstream.double()) if names else ()
    return [result.detach(), *gradients]


def _assert_near(found, call, upstream):
    names = list(found)[1:]
    exact = _formula(call, names, upstream)
    with _Shaken(_unit(call)):
        shaken = [_formula(call, names, upstream) for _ in range(_SHAKES)]
    faults = []
    for (name, ours), truth, *others in zip(found.items(), exact, *shaken, strict=True):
        assert ours.shape == truth.shape, f"{name} has shape {ours.shape}, not {truth.shape}"
        if not truth.numel():
            continue
        limits = torch.finfo(ours.dtype)
        overflows = ours.isinf() & (ours.sign() * truth > 0.9 * limits.max)
        errors = torch.stack([truth.where(overflows, ours), *others]) - truth
        steps = limits.eps + (name in oracle.PARAMETERS) * _summing_error(call)
        rounding = steps * (truth.abs() + limits.tiny)
        rows = torch.cat([errors, rounding[None]]).reshape(2 + _SHAKES, -1).abs()
        figures = torch.stack([rows.norm(dim=1), rows.amax(1)]).tolist()
        # Among few values, all the shakes may come out small by chance.
        allowance = _ALLOWANCE * (1 + 8 / truth.numel())
        for norm, (error, *moved, last) in zip(("L2", "largest"), figures, strict=True):
            if not error <= allowance * max(moved) + last:
                faults.append(
                    f"{name}: {norm} error {error:.3g}, where shakes give {max(moved):.3g}"
                )
    assert not faults, "; ".join(faults)
