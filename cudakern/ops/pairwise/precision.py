"""The dtypes in which a call computes and gives its result, and the spellings of `precision`.

A registered op's `precision` is None, "ieee" or "tf32"; or "bfloat16" or "float16" for the update's
dtype, whatever that of its input.
"""

import enum
from typing import Any

import torch

from cudakern.compat import allows_tf32

NARROW = {"bfloat16": torch.bfloat16, "float16": torch.float16}
NAMES = {dtype: name for name, dtype in NARROW.items()}

_SPELLINGS = {
    "none": None,
    "default": None,
    "ieee": "ieee",
    "tf32x3": "ieee",
    "tf32": "tf32",
    "bfloat16": "bfloat16",
    "bf16": "bfloat16",
}
_NUMBERED = ("none", "default", "tf32", "tf32x3", "ieee", "mxfp8", "bfloat16")
"""cuEquivariance's enum, from -1 up. Its callers may pass a member's value too."""


def precision_named(op: str, precision: object) -> str | None:
    """One of None, "ieee", "tf32" and "bfloat16"."""
    if precision is None:
        return None
    if isinstance(precision, enum.Enum):
        name = precision.name.lower()
    elif isinstance(precision, str):
        name = precision.lower()
    elif type(precision) is int:
        name = _NUMBERED[precision + 1] if -1 <= precision < len(_NUMBERED) - 1 else ""
    else:
        raise TypeError(f"{op}: precision is {precision!r}; it must be a string or None")
    if name not in _SPELLINGS:
        refusal = "MXFP8 is not supported, and " if name == "mxfp8" else ""
        raise ValueError(
            f"{op}: precision is {precision!r}; {refusal}it must be None, "
            '"ieee", "tf32x3", "tf32" or "bfloat16"'
        )
    return _SPELLINGS[name]


def precision_for(op: str, precision: object, x: object) -> str | None:
    """The registered op's argument, from a caller's. It is None where it does not apply to `x`."""
    if (name := precision_named(op, precision)) is None:
        return None
    dtypes = (torch.float32, torch.float16) if name == "bfloat16" else (torch.float32,)
    return name if getattr(x, "dtype", None) in dtypes else None


def uses_tf32(precision: str | None, dtype: torch.dtype) -> bool:
    return (allows_tf32() if precision is None else precision == "tf32") and dtype == torch.float32


def update_dtype(args: Any) -> torch.dtype:
    """For the record of an op's arguments, whose first is its input."""
    return NARROW.get(args.precision or "") or args[0].dtype


def result_dtype(args: Any) -> Any:
    """The same for an op that takes `residual` and `frugal`."""
    if args.frugal:
        return args.x.dtype
    dtype = update_dtype(args)
    return torch.promote_types(args.x.dtype, dtype) if args.residual else dtype


def native_options(args: Any) -> dict[str, float]:
    """As in csrc/pairwise/reader.hpp."""
    dtype = update_dtype(args)
    return {
        "eps": args.eps,
        "bf16": dtype == torch.bfloat16,
        "f16": dtype == torch.float16,
        "tf32": uses_tf32(args.precision, dtype),
    }
