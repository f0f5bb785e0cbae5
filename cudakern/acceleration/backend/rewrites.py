"""Replaces chains and gated units by our ops, where `policy` says that this pays."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from cudakern.acceleration import policy
from cudakern.acceleration.backend import nodes
from cudakern.acceleration.backend.chains import Chain
from cudakern.acceleration.backend.nodes import value
from cudakern.dispatch.layout import suggests_channels_last
from cudakern.ops.conv.functions import convolve, transposed_geometry
from cudakern.ops.conv.geometry import Geometry
from cudakern.ops.gemm.gated_linear import gated_linear, gated_pair
from cudakern.ops.gemm.linear import linear
from cudakern.ops.norm.batch_norm import Norm
from cudakern.ops.pool.max_pool import max_pool2d


def rewrite(module: GraphModule) -> None:
    passes: list[tuple[Sequence[Any], Callable[[Node], None]]] = [
        ((*nodes.CONVOLUTIONS, torch.conv_transpose2d), _convolution),
        ((F.max_pool2d,), _pool),
        (nodes.PRODUCTS, _gate),
        ((F.linear,), _linear),
    ]
    for targets, replace in passes:
        for node in [each for each in module.graph.nodes if each.target in targets]:
            if node.users:  # or it is unused, or has been replaced
                replace(node)
    _drop_round_trips(module)
    module.recompile()


def _call(op: str, result: Node, *inputs: Any) -> policy.Call | None:
    if not all(each is None or nodes.is_dense(each) for each in (result, *inputs)):
        return None
    return policy.traced_call(op, value(result))


def _replace(
    old: Sequence[Node], function: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Node:
    """`old` is in the graph's order, and only the last has other users."""
    graph, last = old[-1].graph, old[-1]
    with graph.inserting_before(last):
        new = graph.call_function(function, args, kwargs)
    new.meta = last.meta | {"statistics": ()}
    last.replace_all_uses_with(new)
    for each in old[::-1]:
        graph.erase_node(each)
    return new


def _convolution(head: Node) -> None:
    if transposed := head.target is torch.conv_transpose2d:
        names = "input weight bias stride padding output_padding groups dilation"
        given = nodes.arguments(head, names, None, 1, 0, 0, 1, 1)
    else:
        given = nodes.arguments(
            head, "input weight bias stride padding dilation groups", None, 1, 0, 1, 1
        )
    tensors = [given.pop(name) for name in ("input", "weight", "bias")]
    call = _call("conv", head, *tensors)
    if call is None or not set(head.all_input_nodes) <= set(tensors):  # its geometry is symbolic
        return
    chain, (x, weight, _) = Chain(head, takes_norm=True), map(value, tensors)
    norm = chain.norm and [chain.norm[name] for name in Norm._fields]
    has_epilogue = bool(norm or chain.residual or chain.activation)
    is_training = bool(chain.norm and chain.norm["training"])
    call = call._replace(is_recorded=value(chain.tail).requires_grad)
    if not policy.convolution_pays(call, x, weight, given["groups"], has_epilogue, is_training):
        return
    if transposed:
        geometry = transposed_geometry(2, **given)
    else:
        geometry = Geometry.of("conv", x.dim() - 2, weight, **given)
    is_last = suggests_channels_last(value(chain.tail))
    is_reordered = x.dim() == 4 and not is_last
    epilogue = norm, chain.residual, chain.activation, is_last or is_reordered
    options = tuple(geometry), transposed, tensors[0].op != "placeholder"
    new = _replace(chain.nodes, fused_convolution, *tensors, *options, *epilogue)
    new.meta["statistics"] = norm[:2] if norm and is_training else ()
    if is_reordered:
        _put_channels_first(new)


def fused_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Sequence[Any],
    transposed: bool,
    is_computed: bool,
    norm: Sequence[Any] | None,
    residual: Tensor | None,
    activation: str | None,
    channels_last: bool,
) -> Tensor:
    if is_computed and x.dim() == 4:  # Inductor then writes it in that layout, at no cost
        x = x.contiguous(memory_format=torch.channels_last)
    epilogue = None if norm is None else Norm(*norm), residual, activation, channels_last
    return convolve(x, weight, bias, Geometry(*geometry), transposed, *epilogue)


def _put_channels_first(node: Node) -> None:
    """The model's own code may rely on that layout, as `view` does."""
    with node.graph.inserting_after(node):
        copy = node.graph.call_method("contiguous", (node,))
    copy.meta = {"example_value": value(node), "is_round_trip": True}
    node.replace_all_uses_with(copy, lambda user: user is not copy)


def _drop_round_trips(module: GraphModule) -> None:
    """Our ops read each other's results as they are, unless the copy may have been changed."""
    for copy in [each for each in module.graph.nodes if "is_round_trip" in each.meta]:
        (source,) = copy.all_input_nodes
        for user in [*copy.users]:
            is_ours = user.target is fused_convolution or "is_reordered" in user.meta
            if is_ours and nodes.may_move([user], copy, user):
                user.replace_input_with(copy, source)
        if not copy.users:
            module.graph.erase_node(copy)


def _pool(node: Node) -> None:
    """Only after one of our ops, since Inductor can join any other to its own pool."""
    names = "input kernel_size stride padding dilation ceil_mode return_indices"
    given = nodes.arguments(node, names, None, 0, 1, False, False)
    x, *window = (given[name] for name in names.split())
    is_reordered = "is_round_trip" in x.meta
    call = _call("max_pool", node, x) if node.all_input_nodes == [x] else None
    if not (call and (is_reordered or x.target is fused_convolution)):
        return
    if policy.reaches(value(x).numel(), policy.POOL.compiled):
        new = _replace([node], max_pool2d, x, *window)
        if is_reordered:
            new.meta["is_reordered"] = True
            _put_channels_first(new)


def _linear_arguments(node: Any) -> tuple[policy.Call, list[Any]] | None:
    if not (isinstance(node, Node) and node.target is F.linear):
        return None
    given = nodes.arguments(node, "input weight bias", None)
    tensors = [given[name] for name in ("input", "weight", "bias")]
    call = _call("matmul", node, *tensors)
    is_usual = call and (tensors[2] is None or value(tensors[2]).dim() == 1)
    return (call, tensors) if call and is_usual else None


def _linear(head: Node) -> None:
    if not (found := _linear_arguments(head)):
        return
    call, tensors = found
    chain = Chain(head)
    if chain.residual and not value(chain.tail).is_contiguous():
        chain = Chain(head, takes_residual=False)
    least = policy.ADDED_PRODUCT if chain.residual else policy.PRODUCT
    least = policy.ACTIVATED_PRODUCT if chain.activation else least
    if policy.product_pays(call, value(tensors[0]), value(tensors[1]), least):
        _replace(
            chain.nodes, linear, *tensors, activation=chain.activation, residual=chain.residual
        )


def _gate(product: Node) -> None:
    """`activation(gate) * up`, where the two are linear layers of one input, or halves of one."""
    if product.kwargs or len(product.all_input_nodes) != 2:
        return
    for activated, up in (product.all_input_nodes, product.all_input_nodes[::-1]):
        if activation := nodes.activation_of(activated):
            gate, *_ = activated.all_input_nodes
            if all(len(each.users) == 1 for each in (activated, gate, up)):
                rest = activated, product
                if _gate_of_pair(gate, up, rest, activation) or _gate_of_halves(
                    gate, up, rest, activation
                ):
                    return


def _gate_of_pair(gate: Node, up: Node, rest: Sequence[Node], activation: str) -> bool:
    first, second = _linear_arguments(gate), _linear_arguments(up)
    if not (first and second):
        return False
    (x, weight, bias), (other, up_weight, up_bias) = first[1], second[1]
    if x is not other or value(weight).shape != value(up_weight).shape:
        return False
    tensors = x, weight, up_weight, bias, up_bias
    return _replace_gate([gate, up, *rest], first[0], gated_pair, tensors, activation)


def _gate_of_halves(gate: Node, up: Node, rest: Sequence[Node], activation: str) -> bool:
    if not (gate.target is up.target is operator.getitem):
        return False
    halves: Any = gate.args[0]
    if (gate.args, up.args) != ((halves, 0), (halves, 1)) or halves.target not in (
        "chunk",
        torch.chunk,
    ):
        return False
    given = nodes.arguments(halves, "input chunks dim", 0)
    both, found = given["input"], _linear_arguments(given["input"])
    if not found or (len(both.users), len(halves.users), given["chunks"]) != (1, 2, 2):
        return False
    if given["dim"] not in (-1, value(both).dim() - 1) or value(both).shape[-1] % 2:
        return False
    return _replace_gate(
        [both, halves, gate, up, *rest], found[0], gated_linear, found[1], activation
    )


def _replace_gate(
    old: list[Node],
    call: policy.Call,
    op: Callable[..., Tensor],
    tensors: Sequence[Any],
    activation: str,
) -> bool:
    old.sort()
    pays = policy.product_pays(call, value(tensors[0]), value(tensors[1]), policy.ACTIVATED_PRODUCT)
    is_alike = all(value(each).dtype == call.dtype for each in old if nodes.is_dense(each))
    if not (pays and is_alike and nodes.may_move(old, old[0], old[-1])):
        return False
    _replace(old, op, *tensors, activation=activation)
    return True
