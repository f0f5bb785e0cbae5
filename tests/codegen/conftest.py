import shutil

import pytest

from tests.fixtures.processes import ROOT


@pytest.fixture
def root(tmp_path):
    for folder in ("templates", "generated"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    return tmp_path
