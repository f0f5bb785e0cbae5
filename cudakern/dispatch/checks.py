"""Checks that ops share. Each error names the argument, what it was and what is accepted."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cudakern import compat
from cudakern.dispatch import autocast
from cudakern.dispatch.layout import Result

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def dtype_option(op: str, name: str, dtype: object, dtypes: Collection[torch.dtype]) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in dtypes:
        accepted = ", ".join(map(str, dtypes))
        raise TypeError(f"{op}: {name} is {dtype!r}; it must be one of {accepted}")


def alike_tensors(op: str, dtypes: Collection[torch.dtype], **tensors: Any) -> None:
    """All are dense tensors with one of `dtypes`, and have the first one's dtype and device."""
    _alike(op, dtypes, tensors, False)


def operands(op: str, dtypes: Collection[torch.dtype], **tensors: Any) -> None:
    """The same, but beside a 16-bit first tensor the others may be float32 weights."""
    _alike(op, dtypes, tensors, True)


def _alike(
    op: str, dtypes: Collection[torch.dtype], tensors: dict[str, Any], may_mix: bool
) -> None:
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        _dense_tensor(op, name, tensor)
        same_device(op, name, tensor, first_name, first)
        typed_tensor(op, name, tensor, dtypes)
        is_weight = may_mix and tensor.dtype == torch.float32 and first.dtype in autocast.NARROW
        if tensor.dtype != first.dtype and not is_weight:
            raise TypeError(
                f"{op}: {name} has dtype {tensor.dtype} and {first_name} has {first.dtype}; "
                "they must have one dtype"
            )


def typed_tensor(op: str, name: str, tensor: Any, dtypes: Collection[torch.dtype]) -> None:
    _dense_tensor(op, name, tensor)
    if tensor.dtype not in dtypes:
        accepted = ", ".join(str(dtype) for dtype in dtypes)
        raise TypeError(f"{op}: {name} has dtype {tensor.dtype}; it must be one of {accepted}")


def same_device(op: str, name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    if tensor.device != first.device:
        raise ValueError(
            f"{op}: {name} is on {tensor.device} and {first_name} on {first.device}; "
            "they must be on one device"
        )


def tensor_like(
    op: str, name: str, tensor: Tensor, like: Result, first_name: str, first: Tensor
) -> None:
    typed_tensor(op, name, tensor, (like.dtype,))
    same_device(op, name, tensor, first_name, first)
    if tuple(tensor.shape) != like.shape:
        raise ValueError(f"{op}: {name} has shape {tuple(tensor.shape)}; it must be {like.shape}")


def out_tensor(op: str, out: Tensor, result: Result, device: torch.device) -> None:
    shape, dtype, *_ = result
    _dense_tensor(op, "out", out)
    if out.dtype != dtype:
        raise TypeError(f"{op}: out has dtype {out.dtype}; it must have the result's, {dtype}")
    if out.device != device:
        raise ValueError(f"{op}: out is on {out.device}; it must be with the inputs, on {device}")
    if tuple(out.shape) != shape and out.numel():
        raise ValueError(
            f"{op}: out has shape {tuple(out.shape)}; it must have shape {shape}, or be empty"
        )
    writable(op, "out", out)


def broadcasts(op: str, name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(own != size and own != 1 for own, size in pairs):
        raise ValueError(
            f"{op}: {name} has shape {tuple(tensor.shape)}; it must broadcast to {tuple(shape)}"
        )


def integers(op: str, name: str, value: Any, dims: int) -> tuple[Any, ...]:
    """One integer for each of `dims` dimensions, from one or that many."""
    if type(value) is int:
        return (value,) * dims
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) in (1, dims):
        for each in values:
            if type(each) is not int:
                break
        else:
            return values * (dims // len(values))
        if all(hasattr(each, "__index__") and type(each) is not bool for each in values):
            exact = [each if isinstance(each, torch.SymInt) else int(each) for each in values]
            return tuple(exact) * (dims // len(values))
        raise TypeError(f"{op}: {name} is {value!r}; it must be an integer, or {dims} of them")
    raise ValueError(f"{op}: {name} is {value!r}; it must be an integer, or {dims} of them")


def at_least(op: str, name: str, values: Sequence[int], least: int) -> None:
    if any(not least <= each < 2**31 for each in values):
        shown = values[0] if len(values) == 1 else tuple(values)
        raise ValueError(f"{op}: {name} is {shown}; it must be at least {least}, and under 2^31")


def writable(op: str, name: str, tensor: Tensor) -> None:
    if tensor.numel() and _may_overlap_itself(tensor):
        raise ValueError(
            f"{op}: {name} has strides {tensor.stride()} at shape {tuple(tensor.shape)}, so its "
            "elements may share memory; pass a contiguous tensor, or a slice or transpose of one"
        )


def not_differentiated(op: str, option: str, tensors: Sequence[Tensor]) -> None:
    wants_grad = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    may_be_dual = compat.in_forward_mode()
    if wants_grad or (
        may_be_dual and any(forward_ad.unpack_dual(each).tangent is not None for each in tensors)
    ):
        raise ValueError(f"{op}: {option} has no gradient; leave it out, or call under no_grad()")


def is_dtensor(value: object) -> bool:
    """By name, since `torch.distributed.tensor` is slow to import, and some builds lack it."""
    return type(value).__name__ == "DTensor"


def one_item(batch: Tensor) -> Tensor:
    """A stand-in for a batch item, to check its shape. The batch may be empty."""
    return batch.new_empty(()).expand(batch.shape[1:])


def is_writable_apart(out: Tensor, arguments: Sequence[object]) -> bool:
    """Whether a kernel may write `out` itself: PyTorch allows it, and its span holds no input."""
    if out.is_inference() and not torch.is_inference_mode_enabled():
        return False
    start, stop = span(out)
    spans = [span(each) for each in arguments if isinstance(each, Tensor)]
    return all(stop <= first or last <= start for first, last in spans)


def _dense_tensor(op: str, name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: {name} is a {type(tensor).__name__}; it must be a torch.Tensor")
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"{op}: {name} is a {kind} tensor; it must be dense (torch.strided)")


def span(tensor: Tensor) -> tuple[int, int]:
    """The addresses of its first byte, and of the one after its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + size


def _may_overlap_itself(tensor: Tensor) -> bool:
    """Each mode must step over all that the modes with smaller strides reach."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    modes = [(step, size) for step, size in pairs if size > 1]
    for index, (step, _) in enumerate(modes):
        inner = [(s, n) for other, (s, n) in enumerate(modes) if other != index and s <= step]
        if step <= sum([s * (n - 1) for s, n in inner]):
            return True
    return False
