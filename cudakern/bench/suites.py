"""The suites that `bench` and `tune` take by name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cudakern.bench import gemm, selection, speed
from cudakern.bench.case import Case
from cudakern.bench.speed import Row


@dataclass(frozen=True)
class Suite:
    about: str
    cases: Sequence[Case]
    measure: Callable[[Case], Row] = speed.device_row
    summarise: Callable[[Sequence[Row]], Row] = speed.summary
    plotted: str = "ratio"
    """The column that `--plot` draws."""


SUITES = {
    "gemm": Suite("linear against cuBLAS, device time", gemm.FORWARD),
    "gemm-backward": Suite("the same shapes in the backward pass's layouts", gemm.BACKWARD),
    "gemm-models": Suite("Llama 3 8B's and BERT-base's layers", gemm.MODELS),
    "gemm-unseen": Suite("shapes that no shipped table holds", gemm.UNSEEN),
    "host": Suite("small calls in an eager loop, so host time", gemm.SMALL, speed.loop_row),
    "selection": Suite(
        "the selector against the best variant, on the unseen shapes",
        gemm.UNSEEN,
        selection.selection_row,
        selection.summary,
        plotted="auto_over_best",
    ),
}


DEMO = gemm.DEMO
DEMO_ON_CPU = gemm.DEMO_ON_CPU


def suite_for(words: Sequence[str]) -> Suite:
    """One suite by name, or the cases of several suites and shapes, for device time."""
    if len(words) == 1 and words[0] in SUITES:
        return SUITES[words[0]]
    cases: list[Case] = []
    for word in words:
        if word in SUITES:
            cases += SUITES[word].cases
        elif word[:1].isalpha():
            raise ValueError(f"no suite is named {word!r}; there are {', '.join(SUITES)}")
        else:
            cases.append(gemm.case(word))
    return Suite(f"{' '.join(words)}, device time", cases)
