"""An MSA, a pair tensor and a result that each overflow 32-bit offsets."""

import pytest
import torch

from tests.fixtures.calls import assert_accurate
from tests.msa.oracle import AVERAGING, OPS, eager, exact, random_call, run

pytestmark = [pytest.mark.gpu, pytest.mark.large, pytest.mark.usefixtures("untuned")]

DEPTH, N = 5100, 6700


@pytest.mark.parametrize("op", OPS)
def test_more_than_two_billion_elements(op):
    """Against a call on sampled residues, which are the only keys that the averaging keeps."""
    small = random_call(op, "cuda", batch=())
    residues = torch.linspace(0, N - 1, 40, device="cuda").long()
    pairs = residues[:, None], residues
    x = small["x"].new_empty(DEPTH, N, 64).normal_()
    if op == AVERAGING:
        z, mask = x.new_empty(N, N, 48).normal_(), small["mask"].new_zeros(N, N)
        mask[pairs] = True
        found = run(small | {"x": x, "z": z, "mask": mask})[:, residues]
        sampled = small | {"x": x[:, residues], "z": z[pairs], "mask": None}
    else:
        mask = torch.rand(DEPTH, N, device="cuda") < 0.8
        found = run(small | {"x": x, "mask": mask})[pairs]
        sampled = small | {"x": x[:, residues], "mask": mask[:, residues]}
    assert_accurate(found, eager(sampled), exact(sampled), op)
