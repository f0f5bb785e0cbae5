import os

import pytest


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Makes `nvidia-smi` list these compute capabilities."""

    def install(listed):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '%s\\n' {listed}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    return install
