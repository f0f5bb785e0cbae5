"""The trimul_grad variants as tests' subjects, and the proof that a forced one ran."""

import contextlib
from typing import NamedTuple
from unittest import mock

import pytest

import cudakern as ck
from cudakern.ops import launch
from cudakern.ops.trimul import composed
from cudakern.selection import selector
from cudakern.selection.registry import Variant
from tests.oracle import runs_here
from tests.trimul_stage_oracle import STAGES

VARIANTS = ck.variants("trimul_grad")
SERVED = ("bf16", "autocast-bf16", "mixed")


class Subject(NamedTuple):
    variant: Variant | None
    """None for the CPU's composed stages, on which a test proves itself without a GPU."""

    @property
    def device(self):
        return "cuda" if self.variant else "cpu"

    @property
    def widths(self):
        """Pairs of C and H."""
        w = self.variant.tile[1] if self.variant else 48
        return {"full": (w, w), "wide": (w - 8, w // 2 + 5), "tall": (w // 2 + 8, w - 3)}

    @contextlib.contextmanager
    def forced(self, gate="output", arguments=""):
        """Fails unless the variant ran each gradient stage that is its own.

        A stage that no variant takes is composed, and on autograd's thread a forced variant that
        refuses gives way to another. Neither raises an error.
        """
        if self.variant is None:
            yield
            return
        if not runs_here(self.variant):
            pytest.skip("needs a Hopper GPU")
        with watched() as (chosen, were_composed), ck.force(f"{self.variant.name} {arguments}"):
            yield
        assert were_composed <= ({"emit_grad"} if gate == "hidden" else set())
        ours = {each for each in chosen if each[0].startswith("trimul_grad")}
        assert ours == {(self.variant.name, "forced")}


@contextlib.contextmanager
def watched():
    """On any thread: each (variant, source) that is launched, and each stage that is composed."""
    chosen, were_composed = set(), set()

    def select(*arguments):
        selection = selector.select(*arguments)
        chosen.add((selection.choice.variant, selection.source))
        return selection

    def noting(name, function):
        def noted(*arguments):
            were_composed.add(name)
            return function(*arguments)

        return noted

    selector.forget()  # a call like an earlier one skips selection
    stages = {name: noting(name, getattr(composed, name)) for name in STAGES}
    with mock.patch.object(launch, "select", select), mock.patch.multiple(composed, **stages):
        yield chosen, were_composed


def subjects(variants):
    on_gpu = [pytest.param(Subject(v), id=v.name, marks=pytest.mark.gpu) for v in variants]
    return pytest.mark.parametrize("subject", [pytest.param(Subject(None), id="cpu"), *on_gpu])


every_subject = subjects(VARIANTS)
