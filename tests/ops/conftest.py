import pytest

import cudakern as ck


@pytest.fixture
def untuned():
    """For a test of many shapes, which has no time for a race at each."""
    with ck.tuning("off"):
        yield
