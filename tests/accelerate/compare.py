"""Runs a model before and after `accelerate`, and holds the two to the same results."""

import contextlib
import copy
from collections import Counter
from unittest import mock

import torch
from torch.testing import assert_close

import cudakern as ck
from cudakern.acceleration import plans
from cudakern.acceleration.blocks import experts, run

# Models compute their softmaxes and norms in fp32, and so does a GPU its hardswish's sixth.
TOLERANCES = {"rtol": 1e-4, "atol": 1e-5}


def randomised(model):
    """Fresh models zero their last norms, which would hide a fault in all that comes before."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        is_statistic = "running_" in name
        if not (tensor.is_floating_point() and (is_statistic or tensor.requires_grad)):
            continue
        if tensor.dim() > 1 and name.endswith(("weight", "proj")):
            fan_in = tensor.shape[-1] if name.endswith("proj") else tensor[0].numel()
            tensor.data.normal_(std=fan_in**-0.5)
        elif name.endswith(("running_var", "weight")):
            tensor.data.uniform_(0.5, 1.5)
        else:
            tensor.data.normal_(std=0.3)
    return model


def before_and_after(model, device="cpu", dtype=torch.float64):
    model = randomised(model).to(device, dtype)
    return model, ck.accelerate(copy.deepcopy(model))


def images(device, *shape):
    return torch.randn(shape or (2, 4, 5, 6), device=device, dtype=torch.float64)


def results(model, x, call=None):
    """The output, each gradient and each buffer, by name."""
    torch.manual_seed(1)
    model.zero_grad()
    x = x.detach().requires_grad_(x.is_floating_point())
    y = (model if call is None else call)(x.clone())
    assert y.any() and y.isfinite().all()
    y.backward(torch.linspace(-1, 2, y.numel(), device=y.device).sin().view(y.shape).to(y.dtype))
    gradients = {name: each.grad for name, each in model.named_parameters()}
    buffers = {name: each.clone() for name, each in model.named_buffers()}
    return {"y": y.detach(), "x": x.grad, **gradients, **buffers}


def assert_alike(found, expected):
    """Each tensor to a share of its own size, and the output in the same layout."""
    assert found.keys() == expected.keys()
    largest = max(x.abs().max() for x in expected.values() if x is not None and x.numel())
    for name, x in expected.items():
        scale = 0 if x is None or not x.numel() else float(x.abs().max())
        limit = 1e-4 * scale + 1e-8 * float(largest)
        assert_close(found[name], x, rtol=0, atol=limit, msg=lambda text: f"{name}: {text}")  # noqa: B023
    assert steps_of(found["y"]) == steps_of(expected["y"])


def steps_of(tensor):
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def assert_same(before, after, x, *others):
    """In a training step and in inference. Gives what was fused in each."""
    expected = results(before, x, lambda x: before(x, *others))
    with fusions() as recorded:
        assert_alike(results(after, x, lambda x: after(x, *others)), expected)

    def infer(model):
        torch.manual_seed(1)
        with torch.no_grad():
            return {"y": model(x.clone(), *others)} | dict(model.named_buffers())

    with fusions() as inferred:
        assert_alike(infer(after), infer(before))
    for _ in range(3):  # the second records a plan, and the third runs that
        assert_alike(infer(after), infer(before))
        assert_alike(*(results(m, x, lambda x, m=m: m(x, *others)) for m in (after, before)))
    return recorded, inferred


def _convolution(x, weight, bias, geometry, transposed, norm, residual, activation, layout):
    return "conv", norm and "norm", residual is not None and "add", activation


def _linear(*_, activation=None, residual=None):
    return "linear", residual is not None and "add", activation


_DESCRIPTIONS = {
    (run, "convolve"): _convolution,
    (run, "linear"): _linear,
    (run, "gated_pair"): lambda *_, activation: ("pair", activation),
    (run, "gated_linear"): lambda *_, activation: ("halves", activation),
    (experts, "grouped_mm"): lambda *_: ("grouped",),
}


@contextlib.contextmanager
def fusions():
    """Counts the fused calls that known blocks make without plans, as in "conv norm add relu"."""
    seen = Counter()

    def counting(function, describe):
        def counted(*args, **kwargs):
            if (words := " ".join(filter(None, describe(*args, **kwargs)))) != "conv":
                seen[words] += 1
            return function(*args, **kwargs)

        return counted

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(plans, "planned", lambda *_: NotImplemented))
        for (module, name), describe in _DESCRIPTIONS.items():
            counted = counting(getattr(module, name), describe)
            stack.enter_context(mock.patch.object(module, name, counted))
        yield seen
