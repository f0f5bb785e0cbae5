"""Boltz-2's MSA module after `accelerate`, against the same with cuEquivariance."""

import copy
from functools import partial

import torch
from torch import Tensor, nn

from cudakern.acceleration.convert import accelerate
from cudakern.bench import packages, speed, timing
from cudakern.bench.case import Case, Inputs, Samples
from cudakern.bench.prediction import boltz
from cudakern.bench.prediction.check import CHECKED_LENGTH, InFloat64
from cudakern.bench.prediction.program import Features
from cudakern.bench.words import Words

GRAMMAR = "msa-module:N[,mSEQUENCES][,bBLOCKS]"


def case(text: str) -> Case:
    words = Words(text, GRAMMAR)
    (n,), (sequences,) = words.sizes("length", {1}), words.option("msa depth", [1024])
    (depth,) = words.option("blocks", [0])
    words.finish()

    def make_inputs(device: str) -> Inputs:
        with torch.device(device):
            peer = boltz.build_msa_module(depth or None)
        return *_arguments(n, sequences, device), accelerate(copy.deepcopy(peer)), peer

    def ours(z: Tensor, s: Tensor, features: Features, module: nn.Module, _: nn.Module) -> Tensor:
        return _call(module, True, z, s, features)

    def peer(z: Tensor, s: Tensor, features: Features, _: nn.Module, module: nn.Module) -> Tensor:
        return _call(module, z.is_cuda, z, s, features)

    def sample(z: Tensor, _: Tensor, __: Features, *modules: nn.Module) -> Samples:
        arguments = _arguments(min(n, CHECKED_LENGTH), sequences, z.device.type)
        own = partial(_call, modules[1], False, *arguments)
        with InFloat64():
            exact = own()
        inputs: Inputs = *arguments, *modules
        return Samples(ours(*inputs), own(), exact, peer(*inputs))

    return Case(
        words.label,
        ours,
        peer,
        make_inputs,
        stages=(),
        has_floor=False,
        packages=("boltz", *packages.CUEQUIVARIANCE),
        sample=sample,
        measure=_wall_row,
        is_one_call=False,
    )


def _arguments(n: int, sequences: int, device: str) -> tuple[Tensor, Tensor, Features]:
    z = torch.randn(1, n, n, boltz.WIDTHS["token_z"], device=device)
    s = torch.randn(1, n, boltz.WIDTHS["token_s"], device=device)
    return z, s, boltz.features(n, sequences, device)


def _call(module: nn.Module, kernels: bool, z: Tensor, s: Tensor, features: Features) -> Tensor:
    with boltz.PROGRAM.global_state(z.device.type):
        found: Tensor = module(z, s, features, use_kernels=kernels)
    return found


def _wall_row(case: Case) -> speed.Row:
    inputs = case.make_inputs("cuda")
    times = timing.loop_times([case.ours, case.peer, case.peer], inputs, min_calls=1)
    return speed.timed_row(case, inputs, times)
