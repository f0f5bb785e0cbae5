import dataclasses

import pytest

import cudakern as ck
from cudakern.bench.accuracy import check_case
from cudakern.bench.suites import SUITES, suite_for

TEXTS = [
    "arange:5000,fp32",
    "add:70x96,fp32,row,+bf16",
    "add:70x96,uint8,offset",
    "add:9x8x7x6,nhwc,channel",
    "polynomial:70x96",
    "polynomial:70x96,backward",
    "mixup:9x3x17x16,uint8",
    "mixup:9x3x17x16,fp16,nhwc,backward",
]


@pytest.mark.parametrize("text", TEXTS)
def test_a_case_is_accurate_and_explained(device, text):
    (case,) = suite_for([text]).cases
    inputs = case.make_inputs(device)
    assert check_case(case, inputs)["accurate"]
    assert case.ask(ck.explain, inputs).chosen.startswith("pointwise_")


def test_the_bytes_are_one_read_and_one_write():
    cases = suite_for(["add:10x20,fp32,row,+bf16", "mixup:10x20,uint8"]).cases
    assert [case.moved_bytes for case in cases] == [800 + 40 + 800, 200 + 800 + 10 * 1000 * 4]
    assert min(case.moved_bytes for case in SUITES["small-ops"].cases) >= 10**8


@pytest.mark.gpu
def test_a_row_has_the_share_of_a_copy():
    small = dataclasses.replace(SUITES["small-ops"], cases=suite_for(["add:2048x4096"]).cases)
    summary = small.summarise([small.row(case) for case in small.cases])
    assert summary["lowest_share_of_copy"] > 0
