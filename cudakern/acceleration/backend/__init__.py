"""`torch.compile(model, backend="cudakern")`: our fused ops in Dynamo's graph, and then Inductor.

The graph still has PyTorch's functions as the model called them, and autograd has not seen it yet.
So one rewrite serves inference and training.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from cudakern import compat
from cudakern.acceleration.backend.rewrites import rewrite


def compile_graph(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    for each in graph.modules():  # a checkpoint's body is a graph of its own
        if isinstance(each, GraphModule):
            rewrite(each)
    inductor = compat.inductor()
    settings = inductor.list_mode_options(mode) if mode else {}
    return inductor.compile(graph, list(inputs), {**settings, **(options or {})})


vars(compile_graph)["reset"] = compat.reset_inductor_graphs  # `torch.compiler.reset` calls it
