import pytest

import cudakern as ck
from cudakern.bench.pairwise.blocks import portable_variants


@pytest.fixture(
    params=["cpu", *(pytest.param(each, marks=pytest.mark.gpu) for each in ("chosen", "portable"))]
)
def target(request, poisoned, untuned):
    """A device. On a GPU the test runs twice, once as on a card other than Hopper."""
    if request.param == "portable":
        with ck.force(*portable_variants()):
            yield "cuda"
    else:
        yield "cpu" if request.param == "cpu" else "cuda"
