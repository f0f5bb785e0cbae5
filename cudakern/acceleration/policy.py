"""Where our ops beat PyTorch's, host time included. docs/accelerate.md gives the rules in words.

The rules read only a call's layouts and a few global settings, so they are cheap, and a
checkpoint's second pass gets the answers of its first.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_autocast_enabled, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from cudakern import compat, native
from cudakern.compat import ORDINARY_TYPES, TRACER_TYPES
from cudakern.dispatch import autocast
from cudakern.dispatch.checkpoint import as_in_first_pass

NARROW = autocast.NARROW
_TYPES = *ORDINARY_TYPES, *TRACER_TYPES
_HOPPER = 90


class Least(NamedTuple):
    """The least work at which our op pays, by how much host time the call takes."""

    direct: float
    """An eager call with no gradient and no cast, which takes less than PyTorch's."""
    cast: float
    """One under autocast or a default device."""
    recorded: float
    """One with a gradient."""
    compiled: float


DIRECT, CAST, RECORDED, COMPILED = range(4)

# In multiply-adds.
PRODUCT = Least(0, 5e10, 1.5e11, math.inf)
ADDED_PRODUCT = Least(0, 2e10, 1.5e11, math.inf)  # Inductor folds the add into the next norm
ACTIVATED_PRODUCT = Least(0, 2e9, 1.5e11, 3e10)
FP32_PRODUCT = Least(8e8, 1e9, 2e9, 1e9)
CONVOLUTION = Least(0, 2e10, 1e11, math.inf)
_UNEVEN_ROWS, _UNEVEN_WORK = (100, 2000), 5e9  # few waves of tiles, which cuBLAS balances better
# In elements of the input.
DEPTHWISE = Least(0, 2e6, 1.6e7, math.inf)
POOL = Least(2e6, 2e6, 1.6e7, 8e6)
BLOCK = 1e6
ATTENTION_LAYER = 1.6e7  # its steps gain only an add
_TF32_CHANNELS = 4  # with fewer, cuDNN does not round to TF32, and so is more accurate


class Call(NamedTuple):
    dtype: torch.dtype
    """In which it computes."""
    route: int
    """An index into a `Least`."""
    has_all_variants: bool
    is_recorded: bool
    """Whether autograd records it."""


def call_of(op: str, x: Any, *parameters: Any) -> Call | None:
    """None if the call is PyTorch's whatever its size. `op` names the family that it would take."""
    if type(x) not in _TYPES or x.is_nested or x.layout != torch.strided:
        return None
    has_all_variants = builds(op, x.get_device())
    watcher = _watcher()
    if has_all_variants is None or watcher == "other":
        return None
    dtype = x.dtype
    is_recorded, is_mixed = x.requires_grad, False
    for each in parameters:
        if each is not None:
            if type(each) not in _TYPES or each.layout != torch.strided:
                return None
            is_recorded = is_recorded or each.requires_grad
            if each.dtype != dtype:
                if each.dtype != torch.float32 and each.dtype not in NARROW:
                    return None
                is_mixed = True
    if dtype != torch.float32 and dtype not in NARROW:
        return None
    if parameters and torch.is_autocast_enabled(backend := "cuda" if x.is_cuda else "cpu"):
        cast = torch.get_autocast_dtype(backend)
        dtype, is_mixed = cast, is_mixed or cast != dtype
    elif is_mixed:
        return None
    is_recorded = is_recorded and torch.is_grad_enabled()
    route = RECORDED if is_recorded else CAST if is_mixed or watcher else DIRECT
    return Call(dtype, COMPILED if is_compiling() else route, has_all_variants, is_recorded)


def traced_call(op: str, result: Tensor) -> Call | None:
    """The same for a call in a graph, from its result."""
    has_all_variants = builds(op, result.get_device())
    if has_all_variants is None or result.dtype not in (torch.float32, *NARROW):
        return None
    return Call(result.dtype, COMPILED, has_all_variants, result.requires_grad)


def is_slight(x: Tensor, weight: Tensor, least: Least) -> bool:
    """Most of `product_pays`'s refusals, in a fraction of its host time or of Dynamo's guards."""
    if is_dynamo_compiling():
        is_wide = weight.dtype is torch.float32 and not is_autocast_enabled()
        limit = (FP32_PRODUCT if is_wide else least).compiled
        return limit == math.inf or x.is_nested or not reaches(x.numel() * weight.shape[0], limit)
    is_narrow = weight.dtype is not torch.float32
    if is_narrow and not (is_grad_enabled() and weight.requires_grad):
        return is_idle(x)
    work = x.numel() * weight.shape[0]
    if work < FP32_PRODUCT.direct or x.is_nested:  # no mode has a lower limit
        return True
    is_recorded = is_grad_enabled() and weight.requires_grad
    if is_narrow or is_autocast_enabled():
        return work < (least.recorded if is_recorded else least.cast)
    return is_recorded and work < FP32_PRODUCT.recorded


def is_slight_convolution(x: Tensor, weight: Tensor, groups: int) -> bool:
    """The same for `convolution_pays`, with nothing to fuse."""
    if is_dynamo_compiling() or x.dim() != weight.dim():
        return True
    if is_grad_enabled() and weight.requires_grad:
        if groups > 1 and weight.shape[1] == 1:
            return x.numel() < DEPTHWISE.recorded
        return _work(x, weight) < CONVOLUTION.recorded
    return is_idle(x)


def is_small(x: Tensor, least: float) -> bool:
    return x.numel() < least


def is_idle(x: Tensor) -> bool:
    """Whether no layer takes our op on this device."""
    ordinal = x.get_device()
    return builds("matmul", ordinal) is None and builds("conv", ordinal) is None


def block_pays(x: Any, least: float) -> bool:
    """Whether to run a block's steps in Python, which takes longer than its own code."""
    return is_compiling() or (type(x) in _TYPES and reaches(x.numel(), least))


def product_pays(call: Call, x: Tensor, weight: Tensor, least: Least = PRODUCT) -> bool:
    """For `x @ weight.T`, whose epilogue `least` stands for."""
    if weight.dim() != 2:
        return False
    columns, depth = weight.shape
    work = x.numel() * columns
    if call.dtype == torch.float32:
        is_large = reaches(work, FP32_PRODUCT[call.route])
        if not (is_large and _allows_tf32(compat.allows_tf32, False)):
            return is_large
    if least is not ACTIVATED_PRODUCT and call.route != COMPILED:
        fewest, most = _UNEVEN_ROWS
        is_uneven = work >= _UNEVEN_WORK and fewest * depth <= x.numel() <= most * depth
        if is_uneven or not call.has_all_variants:
            return False
    return reaches(work, least[call.route])


def convolution_pays(
    call: Call,
    x: Tensor,
    weight: Tensor,
    groups: int,
    has_epilogue: bool = False,
    has_training_norm: bool = False,
) -> bool:
    """If it is recorded, any epilogue but a norm in training is a second op, and saves no pass."""
    shape = weight.shape
    is_depthwise = groups > 1 and shape[1] == 1
    is_exact = call.dtype == torch.float32 and not _allows_tf32(compat.allows_tf32_conv, True)
    if x.dim() != len(shape) or not reaches(x.numel(), 1) or (is_exact and not is_depthwise):
        return False
    if has_training_norm or (has_epilogue and not call.is_recorded):
        return True
    if is_depthwise:
        return reaches(x.numel(), DEPTHWISE[call.route])
    if not call.has_all_variants or (call.dtype == torch.float32 and shape[1] < _TF32_CHANNELS):
        return False
    is_dense_and_suited = groups == 1 and (x.stride(1) == 1 or (len(shape) == 3 and shape[2] > 1))
    # Grouped and channels-first layers gain as a kind only in 2-D and 16 bits.
    is_suited = is_dense_and_suited or (len(shape) == 4 and call.dtype in NARROW)
    return is_suited and reaches(_work(x, weight), CONVOLUTION[call.route])


def _work(x: Tensor, weight: Tensor) -> int:
    """A convolution's multiply-adds, if it is transposed or has a stride of 1."""
    return x.numel() // (x.shape[1] or 1) * weight.numel()


def reaches(work: Any, least: float) -> bool:
    """A dynamic size reaches any finite limit."""
    if type(work) is int and not is_compiling():
        return bool(work >= least)
    return least < math.inf and not compat.holds_at_every_size(work < int(least))


def shortfall(op: str, ordinal: int) -> str | None:
    """Why this family has nothing faster than PyTorch on this device, where -1 is not a GPU."""
    if ordinal < 0 or not torch.cuda.is_available():
        return "the model is not on a GPU"
    major, minor = torch.cuda.get_device_capability(ordinal)
    if (capability := 10 * major + minor) != _HOPPER:
        return "this GPU has only portable variants, with no measured gain over PyTorch"
    try:
        native.require(op, torch.cuda.get_device_name(ordinal), capability)
        native.require_driver()
    except RuntimeError as error:
        return str(error)
    return native.shortfall(capability) or None


_builds: dict[tuple[str, int], bool | None] = {}


@compat.constant_in_graphs
def builds(op: str, ordinal: int) -> bool | None:
    """None if there is a `shortfall`; otherwise whether the build has more than the starter set."""
    if (op, ordinal) not in _builds:
        _builds[op, ordinal] = None if shortfall(op, ordinal) else not native.build().starter
    return _builds[op, ordinal]


@compat.constant_in_graphs
def _allows_tf32(read: Any, usual: bool) -> bool:
    return as_in_first_pass(read, bool(read()), usual)


def _watcher() -> str | None:
    """A function mode may replace `F.linear`. Transforms and TorchScript are best left it too."""
    if is_compiling():
        return "other" if _has_traced_watcher() else None
    return as_in_first_pass(_watcher, compat.function_watcher(), None)


@compat.constant_in_graphs
def _has_traced_watcher() -> bool:
    return compat.function_watcher() == "other"
