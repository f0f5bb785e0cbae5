"""The suites that `bench` and `tune` take by name."""

import fnmatch
from collections.abc import Sequence

from cudakern.bench import host, parsing, programs, survey
from cudakern.bench.case import Case
from cudakern.bench.cnn import suites as cnn
from cudakern.bench.conv import suites as conv
from cudakern.bench.gemm import suites as gemm
from cudakern.bench.jit import suites as runtime
from cudakern.bench.pairwise import suites as pairwise
from cudakern.bench.pointwise import suites as pointwise
from cudakern.bench.prediction import suites as prediction
from cudakern.bench.suite import Suite
from cudakern.bench.trimul import suites as trimul

SUITES = {
    **gemm.SUITES,
    **trimul.SUITES,
    **pairwise.SUITES,
    **prediction.SUITES,
    **conv.SUITES,
    **cnn.SUITES,
    **pointwise.SUITES,
    **runtime.SUITES,
    **host.SUITES,
    **programs.SUITES,
    **survey.SUITES,
}
DEMO = {"matmul": gemm.DEMO, "trimul": trimul.DEMO, **pairwise.DEMO, **conv.DEMO}
DEMO_ON_CPU = [*gemm.DEMO_ON_CPU, *trimul.DEMO_ON_CPU, *pairwise.DEMO_ON_CPU, *conv.DEMO_ON_CPU]


def suite_for(words: Sequence[str]) -> Suite:
    """One suite by name, or the cases of several suites and shapes, for device time."""
    if len(words) == 1 and words[0] in SUITES:
        return SUITES[words[0]]
    cases: list[Case] = []
    for word in words:
        if (word[:1].isalpha() or "*" in word) and not parsing.parser_of(word):
            cases += [case for suite in suites_named([word]).values() for case in suite.cases]
        else:
            cases += parsing.parse(word)
    return Suite(f"{' '.join(words)}, device time", cases)


def suites_named(patterns: Sequence[str]) -> dict[str, Suite]:
    """The suites with these names, in which * stands for any text."""
    suites: dict[str, Suite] = {}
    for pattern in patterns:
        if not (names := fnmatch.filter(SUITES, pattern)):
            raise ValueError(f"no suite is named {pattern!r}; there are {', '.join(SUITES)}")
        suites |= {name: SUITES[name] for name in names}
    return suites
