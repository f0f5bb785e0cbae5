"""The trunk's outputs and one denoiser call, computed in each way that the accuracy rule needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cudakern.bench.case import Samples
from cudakern.bench.prediction.program import Features, Program

CHECKED_LENGTH = 200


class InFloat64(TorchFunctionMode):
    """Runs fp32 code in float64. The models cast to fp32, so `double()` would not do."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        keywords = {name: _widened(each) for name, each in (kwargs or {}).items()}
        func = Tensor.double if func is Tensor.float else func
        found = func(*map(_widened, args), **keywords)
        return _widened(found) if isinstance(found, Tensor) else found


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype is torch.float32:
        return value.double()
    return torch.float64 if value is torch.float32 else value


def outputs(
    program: Program, features: Features, ours: nn.Module, own: nn.Module, samples: int
) -> dict[str, Samples]:
    """s and z after one pass, and the first call of the denoiser. They are left on the CPU.

    Each denoiser gets the arguments that the model's own code made. The peer's is the same code.
    With seed 0 Protenix draws no dropout, whose mask on a GPU would depend on the dtype.
    """
    calls: list[Samples] = []

    def call_the_others(denoiser: nn.Module, args: Any, kwargs: Any, result: Tensor) -> None:
        if not calls:
            found = ours.get_submodule(program.denoiser)(*args, **kwargs)
            with InFloat64():
                exact = denoiser.forward(*args, **kwargs)
            calls.append(Samples(found.cpu(), result.cpu(), exact.cpu()))

    def trunk(model: nn.Module, kernels: bool) -> list[Tensor]:
        s, z, _ = program.predict(model, features, kernels, passes=1, steps=2, samples=samples)
        return [s.cpu(), z.cpu()]

    denoiser = own.get_submodule(program.denoiser)
    with denoiser.register_forward_hook(call_the_others, with_kwargs=True):
        pytorchs = trunk(own, False)
    with InFloat64():
        exact = trunk(own, False)
    ways = [trunk(ours, True), pytorchs, exact]
    ways += [trunk(own, True)] if features["ref_pos"].is_cuda else []
    s, z = (Samples(*each) for each in zip(*ways, strict=True))
    return {"z": z, "s": s, "denoiser": calls[0]}
