"""The suites that `bench` and `tune` take by name."""

import fnmatch
from collections.abc import Sequence

from cudakern.bench import host, programs, survey
from cudakern.bench.case import Case
from cudakern.bench.cnn import cases as cnn_cases
from cudakern.bench.cnn import suites as cnn
from cudakern.bench.conv import batch_norm, max_pool
from cudakern.bench.conv import cases as conv_cases
from cudakern.bench.conv import shape as conv_shape
from cudakern.bench.conv import suites as conv
from cudakern.bench.gemm import dense, grouped, llama, quantize, scaled
from cudakern.bench.gemm import suites as gemm
from cudakern.bench.jit import suites as runtime
from cudakern.bench.pointwise import cases as pointwise_cases
from cudakern.bench.pointwise import suites as pointwise
from cudakern.bench.suite import Suite
from cudakern.bench.trimul import cases as trimul_cases
from cudakern.bench.trimul import shape as trimul_shape
from cudakern.bench.trimul import suites as trimul

SUITES = {
    **gemm.SUITES,
    **trimul.SUITES,
    **conv.SUITES,
    **cnn.SUITES,
    **pointwise.SUITES,
    **runtime.SUITES,
    **host.SUITES,
    **programs.SUITES,
    **survey.SUITES,
}
GRAMMARS = (
    dense.GRAMMAR,
    scaled.GRAMMAR,
    grouped.GRAMMAR,
    *quantize.GRAMMARS,
    llama.GRAMMAR,
    trimul_shape.GRAMMAR,
    conv_shape.GRAMMAR,
    batch_norm.GRAMMAR,
    max_pool.GRAMMAR,
    cnn_cases.GRAMMAR,
    *pointwise_cases.GRAMMARS.values(),
)
_PARSERS = {
    **gemm.PARSERS,
    **pointwise_cases.PARSERS,
    trimul_shape.PREFIX: trimul_cases.case,
    conv_shape.PREFIX: conv_cases.case,
    batch_norm.PREFIX: batch_norm.case,
    max_pool.PREFIX: max_pool.case,
}

DEMO = {"matmul": gemm.DEMO, "trimul": trimul.DEMO, **conv.DEMO}
DEMO_ON_CPU = [*gemm.DEMO_ON_CPU, *trimul.DEMO_ON_CPU, *conv.DEMO_ON_CPU]


def suite_for(words: Sequence[str]) -> Suite:
    """One suite by name, or the cases of several suites and shapes, for device time."""
    if len(words) == 1 and words[0] in SUITES:
        return SUITES[words[0]]
    cases: list[Case] = []
    for word in words:
        prefix = word.lower()[: word.find(":") + 1]
        if prefix in _PARSERS:
            cases.append(_PARSERS[prefix](word))
        elif prefix == cnn_cases.PREFIX:
            cases += cnn_cases.cases(word)
        elif word[:1].isalpha() or "*" in word:
            cases += [case for suite in suites_named([word]).values() for case in suite.cases]
        else:
            cases.append(dense.case(word))
    return Suite(f"{' '.join(words)}, device time", cases)


def suites_named(patterns: Sequence[str]) -> dict[str, Suite]:
    """The suites with these names, in which * stands for any text."""
    suites: dict[str, Suite] = {}
    for pattern in patterns:
        if not (names := fnmatch.filter(SUITES, pattern)):
            raise ValueError(f"no suite is named {pattern!r}; there are {', '.join(SUITES)}")
        suites |= {name: SUITES[name] for name in names}
    return suites
