"""Draws the fuzz cases of `trimul`."""

import torch

from tests.fixtures import calls
from tests.fuzz import random_rounding, values
from tests.fuzz.draw import Trial
from tests.trimul import oracle
from tests.trimul import values as trained
from tests.trimul.backward_oracle import NO_BIASES, float_mask, upstream_for

_SETTINGS = [*calls.SETTINGS, "bf16", "bf16", "bf16", "fp16", "tf32", "tf32"]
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
_AFTER_THE_GATES = ("p_in_bias", "norm_out_weight", "norm_out_bias", "p_out_weight", "p_out_bias")


def trimul(draw):
    c, h = draw.choice(_WIDTHS) if draw.chance(0.5) else draw.sizes(800, 300, work=1 << 30)
    c, h = max(c, 2), max(h, 2)
    batch = tuple(draw.size(3) for _ in range(draw.choice([0, 1, 1, 1, 2])))
    pixels = (1 << (22 if draw.device == "cuda" else 14)) // max(c, h)
    n = draw.size(int((pixels / max(torch.Size(batch).numel(), 1)) ** 0.5) + 1)
    options = {"direction": draw.choice(oracle.DIRECTIONS), "residual": draw.chance(0.3)}
    options |= {"gate": "hidden" if draw.chance(0.25) else "output"}
    # A norm of two channels is a step, whose slope is 1 / sqrt(eps) where they happen to be equal.
    # At the usual eps a few such pixels make all of the error, PyTorch's too. So they do at
    # any eps if the values are large.
    is_step = min(c, h) == 2
    options |= {"eps": 0.01} if is_step else {}
    call = oracle.random_call(draw.device, draw.choice(_SETTINGS), n, c, h, batch, **options)
    is_float = draw.chance(0.4)
    mask = float_mask(call) if is_float else call["mask"].to(draw.choice([torch.bool, torch.long]))
    shape = draw.broadcasting_to(mask.shape) if mask.numel() else mask.shape
    call["mask"] = mask.flatten()[: torch.Size(shape).numel()].view(shape)
    if not is_step:
        values.choose_kind(draw, *["cancelling", "closed"] * 3, "shared mean")
    structured = _structured(draw, call) if call["x"].numel() else call
    # A structure needs the tensors that it has changed, with all of their values.
    changed = [name for name, each in call.items() if structured[name] is not each]
    optional = [name for name in oracle.PARAMETERS if "bias" in name or "norm" in name]
    share = draw.choice([0, 0.3])
    absent = [name for name in [*optional, "mask"] if name not in changed and draw.chance(share)]
    call = {name: x for name, x in structured.items() if x is not None and name not in absent}

    in_place = draw.chance(0.1)
    tensors = {
        name: draw.laid_out(each, expands=not changed and not (in_place and name == "x"))
        for name, each in calls.tensors_of(call).items()
    }
    options = {name: each for name, each in call.items() if name not in tensors}
    options |= {"inplace": True} if in_place else {}
    floats = [name for name, each in tensors.items() if each.is_floating_point()]
    wanted = () if in_place else draw.some(floats)
    upstream = draw.laid_out(upstream_for(options | tensors))
    if not changed or (draw.kind == "padding" and draw.chance(0.5)):
        main = {name: tensors[name] for name in ("x", "p_in_weight")}
        others = {name: tensors.get(name) for name in _AFTER_THE_GATES}
        values.structure(draw, main | ({"upstream": upstream} if wanted else {}), others)
    before = options | tensors | {"x": tensors["x"].clone()}

    def check(result, gradients):
        assert result.dtype == (before["x"] if in_place else upstream).dtype
        assert all(each.dtype == tensors[name].dtype for name, each in gradients.items())
        found = {"the result": result} | gradients
        random_rounding.assert_near(found, before, upstream, draw, oracle.exact, _formula)

    def run(**tensors):
        return oracle.run(options | tensors)

    def formula(**tensors):
        return oracle.exact(options | tensors)

    written = ["x"] * in_place
    return Trial(options, run, tensors, check, upstream, wanted, written, formula=formula)


def _formula(call, steps):
    """Each stage normalises x for itself, and rounds its share of x's gradient."""
    p, narrow = steps.cast(call), steps.narrow

    def norm(rows, layer):
        return steps.norm(
            rows, p.get(f"{layer}_weight"), p.get(f"{layer}_bias"), p.get("eps", 1e-5)
        )

    def project(rows, layer):
        return steps.multiply(rows, p[f"{layer}_weight"], p.get(f"{layer}_bias"))

    z = norm(p["x"], "norm_in")
    both = narrow(steps.activate("sigmoid", project(z, "g_in")) * project(z, "p_in"))
    if "mask" in p:
        both = narrow(both * narrow(p["mask"].expand(both.shape[:-1]))[..., None])
    t = norm(steps.rounded(torch.einsum(oracle.equation(call), *both.chunk(2, -1))), "norm_out")
    gate = steps.activate("sigmoid", project(norm(p["x"], "norm_in"), "g_out"))
    if call.get("gate") == "hidden":
        y = project(narrow(gate * t), "p_out")
    else:
        y = narrow(gate * project(t, "p_out"))
    return p["x"] + y if call.get("residual") else y


def _structured(draw, call):
    """The kinds that follow from the layer's own structure.

    None makes the gates' arguments large. Such gates are steps, which rounding flips at random.
    """
    x, ratio = call["x"], draw.choice([10, 30, 100])
    if draw.kind == "cancelling":
        layer = draw.choice(["norm_in", "norm_in", "norm_out"])
        draw.notes.append(f"{layer} by {ratio}")
        if layer == "norm_out":
            call = trained.with_offset_contraction(call, ratio)
        elif draw.chance(0.3):
            draw.notes.append("one massive channel")
            x[..., draw.randrange(x.shape[-1])] += 10 * ratio
        else:
            call = calls.with_offset_channels(call, ratio)
        return trained.with_cancelling_bias(call, layer, ratio)
    if draw.kind == "shared mean":
        draw.notes.append(f"by {ratio}")
        return trained.with_offset_contraction(call, ratio, is_shared=True)
    if draw.kind == "closed":
        layer = draw.choice(["g_in", "g_in", "g_out"])
        call = call | (trained.NO_LAST_BIASES if draw.chance(0.6) else {})
        if draw.chance(0.3):
            n, is_row = x.shape[-2], draw.chance(0.5)
            draw.notes.append(f"{layer} in {'rows' if is_row else 'columns'}")
            shifts = values.closing(draw, (n, 1) if is_row else (n,), x.device)
            return trained.with_closed_pixels(call, layer, shifts.min(), shifts < 0)
        is_compensated = draw.chance(0.5)
        draw.notes.append(layer + ", compensated" * is_compensated)
        shifts = values.closing(draw, call[f"{layer}_bias"].shape, x.device)
        return trained.with_closed_gates(call, layer, shifts, is_compensated)
    if draw.kind == "padding":
        residues = draw.randint(1, 1 + x.shape[-2] // 4)
        draw.notes.append(f"{residues} residues")
        return calls.with_padding(call, residues)
    if draw.kind == "tiny" and draw.chance(0.6):
        factor = draw.choice([1e-4, 1e-6, 1e-9, 1e-15] if x.dtype != torch.float16 else [1e-4])
        draw.notes.append(f"x times {factor:g}, with no biases")
        return call | NO_BIASES | {"x": x * factor}
    return call
