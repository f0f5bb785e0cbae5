"""From CUDA tensors to a launch. A call like an earlier one skips checks and selection."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from cudakern import native
from cudakern.selection import devices, settings
from cudakern.selection.query import Query
from cudakern.selection.selector import prepared_calls, select

if TYPE_CHECKING:
    from cudakern.ops.operator import Operator

ALIGNMENT = 16  # bytes; no kernel asks for more


allows_tf32: Callable[[], bool] = torch._C._get_cublas_allow_tf32
if hasattr(torch._C, "_get_fp32_precision_getter"):  # the older switch raises once this one is set

    def allows_tf32() -> bool:
        return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


class View(NamedTuple):
    """A tensor as the core sees it. Unlike a torch view, it costs nothing to transpose."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int = ALIGNMENT

    @classmethod
    def of(cls, tensor: Tensor) -> View:
        address = tensor.data_ptr() | ALIGNMENT  # its lowest set bit is the alignment
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), address & -address)

    @classmethod
    def fresh(cls, shape: tuple[int, ...], dtype: torch.dtype) -> View:
        """What `torch.empty` would give."""
        strides = [1] * len(shape)
        for dim in reversed(range(1, len(shape))):
            strides[dim - 1] = strides[dim] * max(shape[dim], 1)
        return cls(dtype, shape, tuple(strides))

    def for_core(self, written: bool = False) -> native.core.Tensor:
        dtype = str(self.dtype).removeprefix("torch.")
        return native.core.Tensor(dtype, self.shape, self.strides, self.alignment, written)


class Prepared(NamedTuple):
    output: View
    device: torch.device
    ordinal: int
    plan: native.core.Plan | None
    """None if the output is empty."""
    workspace_bytes: int = 0
    roomy_size: int = 0
    """The elements to allocate for the output, if the plan needs more than it holds."""
    final: bool = False
    """Whether a later call like this one may use it too."""


def query_for(
    operator: Operator, arguments: Sequence[Any], device: devices.Device, out: Tensor | None = None
) -> Query:
    """The selector's question for a call. The tensors need not be on `device`."""
    shape, dtype = operator.output(*arguments)
    native.require(operator.family.op, device.name, device.capability)
    result = View.fresh(shape, dtype) if out is None else View.of(out)
    views = [View.of(each) if isinstance(each, Tensor) else each for each in arguments]
    return Query(operator.family, operator.problem(result, *views), device)


def launch(operator: Operator, arguments: Sequence[Any], out: Tensor | None = None) -> Tensor:
    """Run an op on its tensors' current stream. This is most of a call's host time."""
    return enqueue(*prepare(operator, arguments, out), out)


def prepare(
    operator: Operator, arguments: Sequence[Any], out: Tensor | None = None
) -> tuple[Prepared, list[int]]:
    """The call's plan, and its tensors' addresses."""
    active = settings.current()
    signature = [operator, active, torch._C._get_deterministic_algorithms(), operator.switches()]
    addresses = [0] * operator.address_count
    for index, each in enumerate(arguments if out is None else (*arguments, out)):
        if each is not None and isinstance(each, Tensor):
            # Options follow the input tensors, so only `out` can come after those.
            addresses[index if index < operator.tensor_count else -1] = address = each.data_ptr()
            where = each.get_device()
            signature += each.shape, each.stride(), each.dtype, where, address % ALIGNMENT
        else:
            signature.append(each)

    key = tuple(signature)
    prepared = prepared_calls.get(key) or _select(operator, arguments, out, addresses, active, key)
    return prepared, addresses


def enqueue(prepared: Prepared, addresses: list[int], out: Tensor | None = None) -> Tensor:
    (dtype, shape, strides, _), device, ordinal, plan, workspace_bytes, roomy_size, _ = prepared
    if out is None:
        if roomy_size:
            out = torch.empty_strided((roomy_size,), (1,), dtype=dtype, device=device)
            out.resize_(shape)
        else:
            out = torch.empty_strided(shape, strides, dtype=dtype, device=device)  # beats empty
        addresses[-1] = out.data_ptr()
    if plan is None:
        return out
    stream = torch._C._cuda_getCurrentRawStream(ordinal)
    if workspace_bytes:
        # PyTorch's allocator gives it to no other stream while these launches are pending.
        workspace = torch.empty_strided((workspace_bytes,), (1,), dtype=torch.uint8, device=device)
        plan.run(addresses, workspace.data_ptr(), stream)
    else:
        plan.run(addresses, 0, stream)
    return out


def _select(
    operator: Operator,
    arguments: Sequence[Any],
    out: Tensor | None,
    addresses: list[int],
    active: settings.Settings,
    key: object,
) -> Prepared:
    output = View.fresh(*operator.output(*arguments))
    device = arguments[0].device
    if 0 in output.shape:
        return Prepared(output, device, device.index, None)
    query = query_for(operator, arguments, devices.present(device.index), out)
    for tensor, address in zip(arguments[: operator.tensor_count], addresses, strict=False):
        if tensor is not None and tensor.numel() and not address:
            raise ValueError(f"{operator.name}: an input's memory has been freed")
    _, _, plan, final, _ = select(query, active, addresses)
    size = -(-plan.output_bytes // output.dtype.itemsize)
    roomy_size = size if size > math.prod(output.shape) else 0
    prepared = Prepared(output, device, device.index, plan, plan.workspace_bytes, roomy_size, final)
    if final:
        prepared_calls.put(key, prepared)
    return prepared
