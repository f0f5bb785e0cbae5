"""Reads the nodes of Dynamo's graph: their values, their arguments, and what they may write."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from cudakern.compat import TRACER_TYPES

CONVOLUTIONS = torch.conv1d, torch.conv2d, torch.conv3d
ADDS = operator.add, torch.add, "add"
ADDS_IN_PLACE = operator.iadd, "add_"
PRODUCTS = operator.mul, torch.mul, "mul"

_ACTIVATIONS = {
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, "relu", "relu_"), "relu"),
    **dict.fromkeys((F.sigmoid, torch.sigmoid, "sigmoid", "sigmoid_"), "sigmoid"),
    F.relu6: "relu6",
    F.hardswish: "hardswish",
    F.silu: "silu",
}
_READERS = {*CONVOLUTIONS, *ADDS, *PRODUCTS, torch.conv_transpose2d, F.linear, F.avg_pool2d}
_READERS |= {F.max_pool2d, F.pad, operator.getitem, getattr, "size", "chunk", "contiguous"}
_NORM = "input running_mean running_var weight bias training momentum eps"
_SIZES = int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size


def value(node: Any) -> Any:
    """The fake tensor, or other value, that Dynamo found for a node."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_dense(node: Any) -> bool:
    found = value(node)
    return type(found) in TRACER_TYPES and found.layout == torch.strided and not found.is_nested


def arguments(node: Node, names: str, *defaults: Any) -> dict[str, Any]:
    """By name. `defaults` are those of the last names."""
    listed = names.split()
    found = dict(zip(listed[::-1], defaults[::-1], strict=False))
    return found | dict(zip(listed, node.args, strict=False)) | dict(node.kwargs)


def norm_arguments(node: Node) -> dict[str, Any]:
    return arguments(node, _NORM, None, None, False, 0.1, 1e-5)


def activation_of(node: Node) -> str | None:
    if node.target is F.gelu:
        return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu"
    if node.target is F.hardtanh:
        given = arguments(node, "input min_val max_val", -1, 1)
        return "relu6" if (given["min_val"], given["max_val"]) == (0, 6) else None
    return None if "out" in node.kwargs else _ACTIVATIONS.get(node.target)


def is_idle_dropout(node: Node) -> bool:
    if node.target not in (F.dropout, F.dropout2d):
        return False
    given = arguments(node, "input p training", 0.5, True)
    return given["training"] is False or given["p"] == 0


def may_move(moved: Iterable[Node], start: Node, stop: Node) -> bool:
    """Whether these calls can move from `start` to `stop` without changing any result."""
    moved = list(moved)
    read = _storages(x for each in moved for x in each.all_input_nodes if x not in moved)
    written = _storages(x for each in moved for x in _statistics(each))
    node = start.next
    while node is not stop:
        if node not in moved and node.op not in ("placeholder", "get_attr"):
            changed = _written(node)
            if changed is None or changed & read or _storages(node.all_input_nodes) & written:
                return False
        node = node.next
    return True


def _written(node: Node) -> set[object] | None:
    """None for a node that may change anything, as one that switches autocast or a stream does."""
    if node.target is F.batch_norm or "statistics" in node.meta:
        return _storages(_statistics(node))
    if isinstance(value(node), _SIZES) or (node.target in _READERS and "out" not in node.kwargs):
        return set()
    is_subgraph = any(each.op == "get_attr" for each in node.all_input_nodes)
    return _storages(node.all_input_nodes) if is_dense(node) and not is_subgraph else None


def _statistics(node: Node) -> list[Any]:
    """The running statistics that it updates."""
    if node.target is not F.batch_norm:
        return list(node.meta.get("statistics", ()))
    given = norm_arguments(node)
    return [given["running_mean"], given["running_var"]] if given["training"] else []


def _storages(nodes: Iterable[Any]) -> set[object]:
    values = [value(each) for each in nodes]
    tensors = [x for each in values for x in (each if isinstance(each, (list, tuple)) else [each])]
    return {
        x.untyped_storage() for x in tensors if isinstance(x, Tensor) and x.layout == torch.strided
    }
