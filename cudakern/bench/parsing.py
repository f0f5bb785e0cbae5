"""Finds the parser of a case's text by its prefix."""

from collections.abc import Callable

from cudakern.bench.case import Case
from cudakern.bench.cnn import cases as cnn
from cudakern.bench.conv import batch_norm, max_pool
from cudakern.bench.conv import cases as conv
from cudakern.bench.conv import shape as conv_shape
from cudakern.bench.gemm import dense, grouped, llama, quantize, scaled
from cudakern.bench.pairwise import blocks, own_block
from cudakern.bench.pairwise import cases as pairwise
from cudakern.bench.pairwise import msa as msa_ops
from cudakern.bench.pointwise import cases as pointwise
from cudakern.bench.prediction import cases as prediction
from cudakern.bench.prediction import longest, msa
from cudakern.bench.suite import texts
from cudakern.bench.trimul import cases as trimul
from cudakern.bench.trimul import shape as trimul_shape

PARSERS: dict[str, Callable[[str], Case | list[Case]]] = {
    dense.GRAMMAR: dense.case,
    scaled.GRAMMAR: scaled.case,
    grouped.GRAMMAR: grouped.case,
    quantize.GRAMMAR: quantize.case,
    quantize.LAYER_GRAMMAR: quantize.layer_case,
    llama.GRAMMAR: llama.case,
    trimul_shape.GRAMMAR: trimul.case,
    **pairwise.PARSERS,
    **msa_ops.PARSERS,
    blocks.GRAMMAR: blocks.case,
    own_block.GRAMMAR: own_block.case,
    prediction.GRAMMAR: prediction.case,
    longest.GRAMMAR: longest.case,
    msa.GRAMMAR: msa.case,
    conv_shape.GRAMMAR: conv.case,
    batch_norm.GRAMMAR: batch_norm.case,
    max_pool.GRAMMAR: max_pool.case,
    cnn.GRAMMAR: cnn.cases,
    **pointwise.PARSERS,
}
"""By their grammars. Each starts with its prefix, such as "conv:", but a dense product has none."""


def parser_of(text: str) -> Callable[[str], Case | list[Case]] | None:
    """The parser for the text's prefix, if it has a known one."""
    prefix = text.lower()[: text.find(":") + 1]
    return next((PARSERS[each] for each in PARSERS if prefix and each.startswith(prefix)), None)


def parse(text: str) -> list[Case]:
    found = (parser_of(text) or dense.case)(text)
    return found if isinstance(found, list) else [found]


def cases(shapes: str, suffixes: str = "", prefix: str = "") -> list[Case]:
    """The cases of each shape with each suffix."""
    return [case for text in texts(prefix, shapes, suffixes) for case in parse(text)]
