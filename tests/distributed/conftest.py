import pytest

from tests.distributed.ranks import Ranks


@pytest.fixture(scope="session")
def groups():
    started = {}
    yield started
    for each in started.values():
        each.stop()


@pytest.fixture
def mesh(request, groups, tmp_path_factory):
    """See `meshes` and `on_each_rank`."""
    return groups.setdefault(request.param, Ranks(*request.param, tmp_path_factory))
