"""Records a block of ops so that each run of ours is one autograd node, with a plan for each pass.

The node gives every result of its ops, and so the values between them stay differentiable. That
makes second derivatives right, with nothing computed twice.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudakern import compat, native
from cudakern.dispatch import autograd, replay
from cudakern.dispatch.operator import OPERATORS

_MOST_LINKS = 8  # a node's gradients all arrive together, and DDP can start on them only then


class _Link(NamedTuple):
    """One op of a chain. Its tensors are given by their slots in the block, and None by 0."""

    application: autograd.Application
    inputs: list[int]
    options: tuple[Any, ...]
    results: list[int]
    differentiable: list[int]
    """Those of its results that require a gradient."""
    saved: list[int]


class _Chain:
    def __init__(self, links: Sequence[_Link]) -> None:
        self._links, self._forwards, self._backwards = links, replay.Replay(), replay.Replay()
        self.results = [slot for each in links for slot in each.results if slot]
        read = dict.fromkeys(slot for each in links for slot in each.inputs if slot)
        self.inputs = [slot for slot in read if slot not in self.results]
        self._differentiable = [slot for each in links for slot in each.differentiable]
        self._saved = [*dict.fromkeys(slot for each in links for slot in each.saved if slot)]
        self.is_differentiable = [slot in self._differentiable for slot in self.results]
        self.is_constant = [not each for each in self.is_differentiable]
        self.saved = [(self.inputs + self.results).index(slot) for slot in self._saved]

    def forward(self, tensors: Sequence[Tensor]) -> replay.Results:
        return self._forwards(None, [*tensors], self._forward)

    def backward(self, wanted: tuple[bool, ...], tensors: list[Any]) -> replay.Results:
        return self._backwards(wanted, tensors, self.gradients)

    def _forward(self, _: None, tensors: list[Any]) -> replay.Results:
        values = dict(zip(self.inputs, tensors, strict=True))
        for link in self._links:
            found = link.application.operator.call(*map(values.get, link.inputs), *link.options)
            pairs = zip(link.results, _as_tuple(found), strict=True)
            values |= {slot: each for slot, each in pairs if slot}
        return tuple(values[slot] for slot in self.results)

    def gradients(self, wanted: tuple[bool, ...], tensors: list[Any]) -> replay.Results:
        """As `Application.gradients`."""
        count = len(self._differentiable)
        grads = dict(zip(self._differentiable, tensors[:count], strict=True))
        saved = dict(zip(self._saved, tensors[count:], strict=True))
        tensors.clear()
        needed = set(itertools.compress(self.inputs, wanted))
        for link in self._links:
            needed.update(() if needed.isdisjoint(link.inputs) else link.differentiable)
        for application, inputs, options, _, differentiable, own in reversed(self._links):
            given = [grads.pop(slot) for slot in differentiable]
            if needed.isdisjoint(inputs) or all(each is None for each in given):
                continue
            flags = *(slot in needed for slot in inputs), *[False] * (len(options) + 1)
            found = application.gradients(flags, [*given, *map(saved.get, own)])
            for slot, grad in itertools.compress(zip(inputs, found, strict=False), flags):
                if grad is not None:
                    grads[slot] = grad if grads.get(slot) is None else grads[slot] + grad
        return *map(grads.get, self.inputs), None


class _Function(compat.SingleLevelFunction):
    """Takes a chain's inputs and then the chain."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> replay.Results:
        tensors, chain = inputs[:-1], inputs[-1]
        results: replay.Results = chain.forward(tensors)
        ctx.chain, ctx.materialize_grads = chain, False
        ctx.non_differentiable = tuple(itertools.compress(results, chain.is_constant))
        ctx.to_save = tuple(map((tensors + results).__getitem__, chain.saved))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> replay.Results:
        chain = ctx.chain
        tensors = [*itertools.compress(grads, chain.is_differentiable), *ctx.saved_tensors]
        return autograd.run_backward(ctx, tensors, chain.backward, chain.gradients, True)


_apply = autograd.function_named("cudakern::block", _Function)


class BlockRecorder(replay.Recorder):
    """With gradients off, its plan makes the launches. With them on, autograd sees each step."""

    follows_autograd = True

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] = {}
    ) -> Any:
        if getattr(func, "namespace", None) != "cudakern":
            return super().__torch_function__(func, types, args, kwargs)
        operator = OPERATORS[func.overloadpacket.__name__]
        cast = operator.autocast(args)
        for given, copy in zip(args, cast, strict=True):
            if copy is not given:
                self.note_invocation(Tensor.to, (given, copy.dtype), {}, copy)
        if not torch.is_grad_enabled():
            return super().__torch_function__(func, types, cast)

        found, tensors = operator.call(*cast), cast[: operator.tensor_count]
        if not self.require(self.knows(tensors)):
            return found
        outputs, inputs = _as_tuple(found), [*map(self.slot_of, tensors)]
        results, application = [*map(self.add, outputs)], autograd.Application(operator, None)
        needed = [getattr(each, "requires_grad", False) for each in (*cast, None)]
        slots = [*inputs, *[0] * (len(cast) - len(inputs)), *results[1:], 0]
        saved = [slots[index] for index in application.choose_saved(needed, cast, outputs[1:])]
        differentiable = [self.slot_of(x) for x in outputs if x is not None and x.requires_grad]
        options = cast[len(inputs) :]
        link = _Link(application, inputs, options, results, differentiable, saved * any(needed))
        self.steps.append(replay.Step(link, {*inputs}, {*results}, False))
        return found

    def native_steps(self) -> Iterator[replay.Step]:
        """A step of PyTorch's that shares no memory with the chain so far goes before it."""
        links: list[_Link] = []
        for step in self.steps:
            touched = self.bases_of(slot for each in links for slot in each.inputs + each.results)
            is_link = isinstance(step.work, _Link)
            if len(links) == _MOST_LINKS or not (
                is_link or touched.isdisjoint(self.bases_of(step.reads))
            ):
                yield _step_of(links)
                links = []
            if is_link:
                links.append(step.work)
            else:
                yield step
        if links:
            yield _step_of(links)


def _step_of(links: Sequence[_Link]) -> replay.Step:
    chain = _Chain(links)
    arguments, places = (*[None] * len(chain.inputs), chain), [*enumerate(chain.inputs)]
    work = native.core.Invocation(_apply, arguments, {}, places, [], chain.results)
    return replay.Step(work, {*chain.inputs}, {*chain.results}, False)


def _as_tuple(found: Any) -> replay.Results:
    return found if isinstance(found, tuple) else (found,)
