"""A folding model's block after `accelerate`, against the same model with cuEquivariance.

ESMFold2 has no use for cuEquivariance, so its peer is `accelerate(only="trimul")`.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cudakern.acceleration.convert import accelerate
from cudakern.bench import cublas, memory, packages, precisions, speed, timing
from cudakern.bench.accuracy import check_case
from cudakern.bench.case import Case, Inputs, Samples
from cudakern.bench.pairwise.models import MODELS, Model, randomised
from cudakern.bench.words import Words
from cudakern.selection.registry import variants
from cudakern.selection.settings import force

GRAMMAR = f"pairformer:{'|'.join(MODELS)},N[,portable][,train]"

_BLOCKS = 2
"""The second gets the first's result, as in a whole stack. Times are for one."""
_CHECKED_LENGTH = 200
_FAMILIES: tuple[str, ...] = ("attention", "projection", "transition", "trimul", "matmul")
_FAMILIES += ("attention_grad", "pairwise_grad", "trimul_grad")


def portable_variants() -> list[str]:
    """The names of all that a block may run on a card other than Hopper."""
    return [x.name for x in variants() if x.op in _FAMILIES and x.architecture == "portable"]


def case(text: str) -> Case:
    words = Words(text, GRAMMAR)
    if (name := words.word()) not in MODELS:
        raise words.error(f"{name!r} is no model")
    model, (n,), is_portable = MODELS[name], words.sizes("length", {1}), words.flag("portable")
    trains = words.flag("train")
    words.finish()
    setting = (trains and model.training_setting) or model.setting
    dtype, has_library = precisions.SETTINGS[setting][0], name != "esmfold2"
    call, stacks = partial(_step, model) if trains else model.call, partial(_stacks, name, trains)

    def ours(z: Tensor, *rest: Tensor) -> Any:
        return call(stacks(z.device.type)[0], z.is_cuda, z, *rest)

    def peer(z: Tensor, *rest: Tensor) -> Any:
        return call(stacks(z.device.type)[1], z.is_cuda, z, *rest)

    def sample(z: Tensor, *_: Tensor) -> Samples:
        """At a small N, against the model in exact fp32, since its code cannot run in float64."""
        device, own = z.device.type, stacks(z.device.type)[2]
        inputs = model.make_inputs(min(n, _CHECKED_LENGTH), dtype, device)

        def result(function: Any, inputs: Inputs = inputs) -> Tensor:
            torch.manual_seed(0)  # for dropout
            with mock.patch.object(F, "dropout", partial(_dropout_in_fp32, F.dropout)):
                found = function(*(each.clone() for each in inputs))
            return torch.cat([each.flatten() for each in found])

        with precisions.global_state("fp32", device):
            wide = partial(call, copy.deepcopy(own).float(), False)
            exact = result(wide, [each.float() for each in inputs]).double()
        pytorchs = result(partial(call, own, False))
        return Samples(result(ours), pytorchs, exact, result(peer))

    @contextlib.contextmanager
    def global_state(device: str) -> Iterator[None]:
        with (
            precisions.global_state(setting, device),
            cublas.tf32(model.package == "protenix" or setting == "tf32"),
            force(*portable_variants()) if is_portable else contextlib.nullcontext(),
        ):
            yield

    return Case(
        words.label,
        ours,
        peer,
        partial(model.make_inputs, n, dtype),
        stages=(),
        has_floor=False,
        global_state=global_state,
        packages=(model.package, *packages.CUEQUIVARIANCE * has_library),
        sample=sample,
        measure=_wall_row,
        is_one_call=False,
    )


def _dropout_in_fp32(dropout: Any, x: Tensor, *args: Any, **keywords: Any) -> Tensor:
    """On a GPU, the elements that one seed drops depend on their dtype."""
    found: Tensor = dropout(x.float(), *args, **keywords)
    return found.to(x.dtype)


@torch.enable_grad()
def _step(model: Model, stack: nn.Module, kernels: bool, *inputs: Tensor) -> Any:
    """The gradients of z, s and the parameters. As in a program, autocast ends before them."""
    tracks = [each.detach().requires_grad_() for each in inputs[:2]]
    results = model.call(stack, kernels, *tracks, *inputs[2:])
    with torch.autocast(inputs[0].device.type, enabled=False):
        # Boltz's checkpoints are reentrant, which rules out autograd.grad.
        torch.autograd.backward(results, [each.detach() for each in results])
    leaves = [*tracks, *_parameters_of(stack)]
    grads = [torch.zeros_like(each) if each.grad is None else each.grad for each in leaves]
    for each in leaves:
        each.grad = None
    return grads


@functools.lru_cache(maxsize=4)
def _parameters_of(stack: nn.Module) -> list[nn.Parameter]:
    """An optimiser lists them once, too."""
    return [*stack.parameters()]


def memory_row(case: Case) -> speed.Row:
    """The peaks are in sizes of z."""
    inputs = case.make_inputs("cuda")
    ours, peers = (memory.peak(_as_one_pass(each), inputs) for each in (case.ours, case.peer))
    row = {"case": case.label, "memory": ours, "peer_memory": peers, "share_of_peer": ours / peers}
    return row | {"mib": ours * inputs[0].nbytes / 2**20} | check_case(case, inputs)


def _wall_row(case: Case) -> speed.Row:
    inputs, contenders = case.make_inputs("cuda"), (case.ours, case.peer, case.peer)
    times = timing.loop_times([*map(_as_one_pass, contenders)], inputs, min_calls=1)
    return speed.timed_row(case, inputs, [each / _BLOCKS for each in times])


def _as_one_pass(contender: timing.Contender) -> timing.Contender:
    """Autocast must cast the weights each time, as it does for each block of a whole stack."""

    def run(*inputs: Tensor) -> object:
        torch.clear_autocast_cache()
        return contender(*inputs)

    return run


@functools.cache
def _stacks(name: str, trains: bool, device: str) -> tuple[nn.Module, nn.Module, nn.Module]:
    """Ours, the peer, and the model as it comes."""
    own = randomised(MODELS[name].build(_BLOCKS).to(device)).train(trains)
    peer = accelerate(copy.deepcopy(own), only="trimul") if name == "esmfold2" else own
    return accelerate(copy.deepcopy(own)), peer, own
