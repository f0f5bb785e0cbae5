"""What the sanitizers' programs do differently under initcheck.

That tool does not follow TMA. It checks none of its loads, and takes what it stored for undefined.
So no plain load may read a result that TMA stored.
"""

import contextlib
import os

import cudakern as ck
from tests.oracle import WGMMA

IS_ON = os.environ.get("SANITIZER_TOOL") == "initcheck"


def plainly_stored_products():
    """For the matrix products that an op hands on. A split one ends in the reduction's stores."""
    if not (IS_ON and WGMMA):
        return contextlib.nullcontext()
    return ck.force(f"{WGMMA[0].name} split=2", "matmul_tile")
