"""Stops a build that this machine's driver could not run. cudakern/native.py asks again later."""

import ctypes
import os
from collections.abc import Mapping

from builder import BuildError
from builder.request import Request, gpus_found


def check_driver(nvcc: str, request: Request, environment: Mapping[str, str] = os.environ) -> None:
    """`nvcc` is the toolkit's version. Without a driver, the build is for another machine."""
    driver = _driver_version()
    if driver is None or environment.get("CUDA_VISIBLE_DEVICES") == "":
        return
    major, minor = map(int, nvcc.split(".")[:2])
    problem = "This machine's driver supports CUDA {}.{}".format(*driver)
    elsewhere = "To build for another machine, set CUDA_VISIBLE_DEVICES to nothing."
    if driver[0] < major:
        older = f", or set CUDA_HOME to a CUDA {driver[0]} toolkit" if driver[0] >= 12 else ""
        raise BuildError(
            f"{problem}, and cannot run what CUDA {major}.{minor} builds. "
            f"Update the driver{older}. {elsewhere}"
        )
    if driver >= (major, minor):
        return
    for gpu in gpus_found():
        older_targets = [each for each in request.architectures if each.capability <= gpu]
        has_code = any(each.capability // 10 == gpu // 10 for each in older_targets)
        if not has_code and any(each.ptx for each in older_targets):
            raise BuildError(
                f"{problem}, and cannot compile CUDA {major}.{minor}'s PTX for its GPU. "
                f"Add {gpu / 10} to CUDAKERN_ARCHS, or update the driver. {elsewhere}"
            )


def _driver_version() -> tuple[int, int] | None:
    number = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except (OSError, AttributeError):
        return None
    return divmod(number.value // 10, 100) if number.value else None
