"""Checks of the options, the mask and the parameters."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cudakern.dispatch import checks
from cudakern.ops.pairwise.precision import NARROW
from cudakern.ops.pointwise.scalars import INTEGERS

MASK_DTYPES = (*checks.FLOATS, torch.bool, *INTEGERS)

Shapes = dict[str, tuple[int, ...]]


def choice(op: str, name: str, value: object, *accepted: str) -> None:
    if value not in accepted:
        *others, last = (f'"{each}"' for each in accepted)
        raise ValueError(f"{op}: {name} is {value!r}; it must be {', '.join(others)} or {last}")


def epsilon(op: str, name: str, value: Any) -> None:
    if not isinstance(value, (float, int)) or isinstance(value, bool):
        raise TypeError(f"{op}: {name} is {value!r}; it must be a float")
    if not 0 <= value < math.inf:
        raise ValueError(f"{op}: {name} is {value!r}; it must be finite, and 0 or more")


def options(op: str, eps: Any, **flags: object) -> None:
    epsilon(op, "eps", eps)
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{op}: {name} is {flag!r}; it must be True or False")


def precision(op: str, name: str | None) -> None:
    if name not in (None, "ieee", "tf32", *NARROW):
        raise ValueError(
            f"{op}: precision is {name!r}; the registered op takes None, "
            '"ieee", "tf32", "bfloat16" or "float16"'
        )


def tensors(op: str, args: Any, count: int, required: tuple[str, ...] = ()) -> None:
    """The types and devices of the first `count` arguments. Only the `required` must be given."""
    names = type(args)._fields  # Dynamo 2.7 reads them only from the class, and fails on a zip
    for index in range(count):
        name, tensor = names[index], args[index]
        if tensor is not None or index == 0 or name in required:
            checks.typed_tensor(op, name, tensor, MASK_DTYPES if name == "mask" else checks.FLOATS)
            checks.same_device(op, name, tensor, names[0], args[0])


def input_shape(op: str, name: str, x: Tensor, form: str, is_fit: bool) -> None:
    if not is_fit or x.shape[-1] == 0:
        raise ValueError(
            f"{op}: {name} has shape {tuple(x.shape)}; it must be {form}, with C from 1 up"
        )


def rows_of(op: str, args: Any, name: str, rows: str, columns: int) -> int:
    """The height of the weight that sets the size called `rows`."""
    shape: tuple[int, ...] = tuple(getattr(args, name).shape)
    if len(shape) != 2 or shape[0] == 0 or shape[1] != columns:
        raise ValueError(
            f"{op}: {name} has shape {shape}; it must be [{rows}, {columns}], with {rows} from 1 up"
        )
    return shape[0]


def parameter_shapes(op: str, args: Any, shapes: Mapping[str, tuple[int, ...]], why: str) -> None:
    for name, shape in shapes.items():
        if (tensor := getattr(args, name)) is not None and tuple(tensor.shape) != shape:
            raise ValueError(
                f"{op}: {name} has shape {tuple(tensor.shape)}; with {why} it must be {shape}"
            )


def with_biases(**weights: tuple[int, ...]) -> Shapes:
    """The shapes of each layer's weight and bias, by their names."""
    return {
        f"{layer}_{kind}": shape
        for layer, weight in weights.items()
        for kind, shape in (("weight", weight), ("bias", weight[:1]))
    }
