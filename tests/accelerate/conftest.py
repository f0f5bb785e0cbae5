import math

import pytest
import torch

import cudakern as ck
from cudakern.acceleration import policy


@pytest.fixture
def everywhere(monkeypatch):
    """Our ops pay at any size and on any device, and in float64, where a difference is a fault."""
    monkeypatch.setattr(policy, "builds", lambda *_: True)
    monkeypatch.setattr(policy, "reaches", lambda _, least: least < math.inf)
    monkeypatch.setattr(policy, "NARROW", (*policy.NARROW, torch.float64))
    torch.compiler.reset()
    with ck.tuning("off"):
        yield
