"""A build stops at once if this machine's driver could not run it."""

import pytest

from builder import BuildError
from builder.driver import check_driver
from builder.request import read_request


@pytest.fixture
def check(gpus, driver_for):
    def run(driver, nvcc, architectures, **environment):
        gpus("9.0")
        driver_for(driver)
        check_driver(nvcc, read_request({}, {"CUDAKERN_ARCHS": architectures}), environment)

    return run


@pytest.mark.parametrize(
    ("driver", "nvcc", "architectures", "message"),
    [
        ((12, 4), "13.0.88", "9.0", r"CUDA 12\.4, .* 13\.0 .* CUDA_HOME to a CUDA 12 toolkit"),
        ((11, 8), "12.9.86", "9.0", r"CUDA 11\.8, .* Update the driver\. "),
        ((12, 4), "12.9.86", "8.6+PTX", r"12\.9's PTX .* Add 9\.0 to CUDAKERN_ARCHS"),
    ],
)
def test_a_driver_that_is_too_old(check, driver, nvcc, architectures, message):
    with pytest.raises(BuildError, match=message):
        check(driver, nvcc, architectures)
    check(driver, nvcc, architectures, CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize(
    ("driver", "nvcc", "architectures"),
    [
        (None, "13.0.88", "9.0"),
        ((13, 0), "12.9.86", "8.6+PTX"),
        ((13, 0), "13.0.88", "8.6+PTX"),
        ((12, 4), "12.9.86", "8.6+PTX 9.0"),
        ((12, 4), "12.9.86", "10.0+PTX"),
    ],
)
def test_a_driver_that_will_do(check, driver, nvcc, architectures):
    check(driver, nvcc, architectures)
