"""Workarounds for the false reports of compute-sanitizer's initcheck tool.

It does not follow TMA: it checks none of its loads, and takes what it stored for undefined. So no
plain load may read a result that TMA stored. And it reports a load whose value is then dropped.
"""

import contextlib
import os
import re

import cudakern as ck
from tests.fixtures.variants import WGMMA

IS_ON = os.environ.get("SANITIZER_TOOL") == "initcheck"


# By program, the kernels that load padding along with their data. The variants' tests fill the
# workspace with NaN, and so show that none of it reaches a result.
_CONV_READERS = {
    "conv::<unnamed>::from_rows_kernel": "the channels that round a pixel up to 16 bytes",
    "conv::<unnamed>::(repairing_)?sum_kernel": "the columns that round a row of sums up to 4",
}
_PADDING_READERS = {
    "launch_conv": _CONV_READERS,
    "launch_conv_repairs": _CONV_READERS,
    "launch_trimul": {
        "matmul::simt_kernel": "the rows after the last plane, which make the padding of t",
        "trimul_mma_sm80_.*trimul::OutputStage": "the pairs that round a plane of t up to 64",
    },
}


def findings(program, printed):
    """The padding that was loaded, and the other reports: kernels, or the tool's own failures."""
    padding = set()
    others = set(
        re.findall(r"^=+ (Internal Sanitizer Error|Program hit \w+)", printed, re.MULTILINE)
    )
    for kernel in set(re.findall(r"^=+ +at (.+)$", printed, re.MULTILINE)):
        known = _PADDING_READERS.get(program, {}).items()
        reasons = {reason for pattern, reason in known if re.search(pattern, kernel)}
        padding |= reasons
        others |= set() if reasons else {kernel}
    return padding, others


def plainly_stored_products():
    """For the matrix products that an op hands on. A split one ends in the reduction's stores."""
    if not (IS_ON and WGMMA):
        return contextlib.nullcontext()
    return ck.force(f"{WGMMA[0].name} split=2", "matmul_tile")
