"""Adds an input's gradient from a shortcut in the epilogue of the one from its convolution.

Autograd makes that sum, so Dynamo's graph does not have it, and this is a pass of Inductor's.
Importing this module imports Inductor.
"""

from pathlib import Path

import torch
from torch.fx import Graph, Node

from cudakern import compat
from cudakern.ops.conv.operators import CONVOLUTIONS, Conv

_GRADIENTS = {each.registered for each in CONVOLUTIONS.values() if each.transposed}


class Accumulation(compat.inductor_pass_class()):  # type: ignore[misc]
    def __call__(self, graph: Graph) -> None:
        for total in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
            if total.kwargs or len(total.all_input_nodes) != 2:
                continue
            other, gradient = sorted(total.all_input_nodes)
            if _takes_residual(gradient) and len({*map(_layout, (other, gradient, total))}) == 1:
                gradient.update_arg(Conv._fields.index("residual"), other)
                gradient.meta.pop("eager_input_vals", None)  # the layouts of its former arguments
                total.replace_all_uses_with(gradient)
                graph.erase_node(total)

    def uuid(self) -> bytes:
        """Inductor's caches are keyed by it."""
        return Path(__file__).read_bytes()


def _takes_residual(node: Node) -> bool:
    """With a stride, the residual would take a pass of its own."""
    if node.target not in _GRADIENTS or len(node.users) != 1 or node.kwargs:
        return False
    args = Conv._make(node.args)
    return args.residual is None and not args.has_norm_or_activation() and max(args.stride) == 1


def _layout(node: Node) -> str:
    """As text, since comparing dynamic sizes would add guards."""
    value = node.meta["val"]
    return str(isinstance(value, torch.Tensor) and (value.shape, value.stride(), value.dtype))
