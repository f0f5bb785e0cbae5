"""TriMul's four stages on random rectangles, beside their formulas under PyTorch's autograd."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from cudakern.dispatch.operator import OPERATORS
from cudakern.ops.trimul.call import PARAMETER_NAMES, Call
from tests.fixtures.calls import tensors_of
from tests.fixtures.guards import guarded_copy
from tests.fixtures.rounding import straight_through_tf32, with_gradient_in_tf32
from tests.trimul.backward_oracle import assert_each_accurate, float_mask, upstream_for
from tests.trimul.oracle import PARAMETERS, describe, random_call

STAGES = ("project", "emit", "emit_grad", "project_grad")

# What each takes between the weights and its flags, and the parameters in its sums.
_INPUTS = {
    "project": (),
    "emit": ("t",),
    "emit_grad": ("grad", "t"),
    "project_grad": ("grad_z", "grad_a", "grad_b", "grad"),
}
_SUMMED = {"emit_grad": PARAMETERS[6:], "project_grad": PARAMETERS[:6]}
_RESULTS = {
    "project": ("a", "b"),
    "emit": ("y",),
    "emit_grad": ("dz", "dt", "sums"),
    "project_grad": ("dx", "dmask", "sums"),
}
_PLANES = ("a", "b", "dt")
_PLANE_STEP = 16


class Stage(NamedTuple):
    name: str
    call: dict
    """As in `trimul_oracle`, with the stage's own inputs too."""
    trains: bool = True
    wants_mask: bool = True

    @classmethod
    def random(cls, name, device, setting, shape, c, h, trains=True, wants_mask=True, **keywords):
        """`shape` is (B, R, N)."""
        call = random_call(device, setting, 1, c, h, **keywords)
        call["x"] = guarded_copy(torch.randn(*shape, c, dtype=call["x"].dtype, device=device))
        call["mask"] = keywords.get("mask", float_mask(call))
        for each in _INPUTS[name]:
            if each in ("grad", "grad_z"):
                call[each] = upstream_for(call if each == "grad" else {"x": call["x"]})
            else:
                pixels = torch.randn(*shape, h, dtype=_planes_dtype(call), device=device)
                call[each] = guarded_copy(_planes(pixels))
        return cls(name, call, trains, wants_mask)

    def to(self, device):
        moved = {name: each.to(device) for name, each in tensors_of(self.call).items()}
        return self._replace(call=self.call | moved)

    @property
    def operator(self):
        name = self.name.replace("emit", "emit_dropout") if self._dropout_masks else self.name
        return OPERATORS[f"trimul_{name}"]

    @property
    def _dropout_masks(self):
        mask = self.call.get("dropout_mask")
        return [mask] if mask is not None and self.name.startswith("emit") else []

    @property
    def arguments(self):
        """The registered op's."""
        call = self.call
        weights = [call.get(name) for name in PARAMETER_NAMES]
        precision = call.get("precision")
        if "autocast" in call:
            precision = str(call["autocast"]).removeprefix("torch.")
        options = call.get("eps", 1e-5), precision, call.get("gate", "output")
        whole = Call(
            call["x"],
            call["mask"],
            *weights,
            "outgoing",
            *options,
            bool(call.get("residual")),
            False,
        )
        flags = {"emit_grad": [self.trains], "project_grad": [self.trains, self.wants_mask]}
        inputs = [call[name] for name in _INPUTS[self.name]]
        inputs += self._dropout_masks
        if self.name == "project_grad" and not whole.residual:
            inputs[-1] = None
        return (*whole.tensors, *inputs, *flags.get(self.name, ()), *whole.options)

    def run(self):
        """Our results by name, with the sums taken apart."""
        results = self.operator.call(*self.arguments)
        results = results if isinstance(results, tuple) else (results,)
        named = zip(_RESULTS[self.name], results, strict=True)
        found = {name: each for name, each in named if each is not None}
        if "sums" in found:
            shapes = {name: self.call[name].shape for name in _SUMMED[self.name]}
            pieces = found.pop("sums").split([math.prod(each) for each in shapes.values()])
            found |= {n: each.view(shapes[n]) for n, each in zip(shapes, pieces, strict=True)}
        return found

    def expected(self):
        """PyTorch's results and the exact ones, with planes in the shape of x."""
        wide = {name: each.double() for name, each in tensors_of(self.call).items()}
        exact = self._replace(call=self.call | wide)._formula(torch.float64)
        pytorchs = self._formula(_operand_dtype(self.call))
        for name in pytorchs.keys() & _PLANES:
            pytorchs[name] = pytorchs[name].to(_planes_dtype(self.call))
        return pytorchs, exact

    def assert_right(self, found, expected=None, note=""):
        note = f"{self.name} {note} {describe(self.call)}"
        found, (_, rows, columns, _) = dict(found), self.call["x"].shape
        for name in found.keys() & _PLANES:
            planes = found[name]
            found[name] = _pixels(planes, rows, columns)
            assert planes.shape == _planes(found[name]).shape, f"{name} {note}"
            is_padded = not planes[:, :, rows:].any() and not planes[..., columns:].any()
            assert is_padded, f"the padding of {name} is not zero: {note}"
        assert_each_accurate(found, *(expected or self.expected()), note)

    def _formula(self, dtype):
        call, wide = self.call, torch.promote_types(dtype, torch.float32)
        _, rows, columns, _ = call["x"].shape
        given = tensors_of(call)
        for name in given.keys() & {"t", "grad_a", "grad_b"}:
            given[name] = _pixels(given[name], rows, columns)
        p = {name: each.detach().requires_grad_() for name, each in given.items()}

        def norm(v, layer):
            affine = (p[f"{layer}_{kind}"].to(wide) for kind in ("weight", "bias"))
            return F.layer_norm(v.to(wide), v.shape[-1:], *affine, call.get("eps", 1e-5)).to(dtype)

        def project(v, layer):
            weight, bias = p[f"{layer}_weight"].to(dtype), p[f"{layer}_bias"].to(dtype)
            if call.get("precision") != "tf32" or dtype != torch.float32:
                return F.linear(v, weight, bias)
            return with_gradient_in_tf32(F.linear(*map(straight_through_tf32, (v, weight)))) + bias

        z = norm(p["x"], "norm_in")
        if self.name.startswith("project"):
            both = project(z, "g_in").sigmoid() * project(z, "p_in")
            both = both * p["mask"][..., None].to(dtype) if "mask" in p else both
            results = dict(zip("ab", both.chunk(2, -1), strict=True))
            upstream, leaves = ("grad_a", "grad_b", "grad_z"), {"dx": p["x"]}
            leaves |= {"dmask": p["mask"]} if self.wants_mask else {}
        else:
            n, gate = norm(p["t"], "norm_out"), project(z, "g_out").sigmoid()
            is_hidden = call.get("gate") == "hidden"
            y = project(gate * n, "p_out") if is_hidden else gate * project(n, "p_out")
            y = y * given["dropout_mask"] if "dropout_mask" in call else y
            results = {"y": p["x"] + y if call.get("residual") else y}
            upstream, leaves = ("grad",), {"dz": z, "dt": p["t"]}
        if self.name not in _SUMMED:
            return {name: each.detach() for name, each in results.items()}

        leaves |= {name: p[name] for name in _SUMMED[self.name] if self.trains}
        outputs = [*results.values(), z][: len(upstream)]
        grads = torch.autograd.grad(outputs, [*leaves.values()], [given[n] for n in upstream])
        found = dict(zip(leaves, grads, strict=True))
        if "dz" in found:
            found["dz"] = found["dz"].to(p["x"].dtype)
        elif call.get("residual"):
            found["dx"] = (found["dx"] + given["grad"]).to(p["x"].dtype)
        return {n: each if n in ("dx", "dz", "dt") else each.to(wide) for n, each in found.items()}


def _operand_dtype(call):
    is_narrowed = call.get("precision") == "bfloat16"
    return call.get("autocast") or (torch.bfloat16 if is_narrowed else call["x"].dtype)


def _planes_dtype(call):
    dtype = _operand_dtype(call)
    return torch.float32 if dtype == torch.float16 else dtype


def _planes(pixels):
    _, rows, columns, _ = pixels.shape
    padding = 0, -columns % _PLANE_STEP, 0, -rows % _PLANE_STEP
    return F.pad(pixels.movedim(-1, 1), padding).contiguous()


def _pixels(planes, rows, columns):
    return planes[:, :, :rows, :columns].movedim(1, -1)
