"""`torch.compile(model, backend="cudakern")`: our fused ops in Dynamo's graph, and then Inductor.

The graph still has PyTorch's functions as the model called them, and autograd has not seen it yet.
So one rewrite serves inference and training.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from cudakern import compat
from cudakern.acceleration.backend.rewrites import fused_convolution, rewrite


def compile_graph(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    graphs = [each for each in graph.modules() if isinstance(each, GraphModule)]
    for each in graphs:  # a checkpoint's body is a graph of its own
        rewrite(each)
    inductor = compat.inductor()
    settings = inductor.list_mode_options(mode) if mode else {}
    convolves = any(node.target is fused_convolution for x in graphs for node in x.graph.nodes)
    if convolves and not getattr(inductor.config, compat.INDUCTOR_PASS):
        from cudakern.acceleration.backend.accumulation import Accumulation  # noqa: PLC0415  # slow

        settings = {**settings, compat.INDUCTOR_PASS: Accumulation()}
    return inductor.compile(graph, list(inputs), {**settings, **(options or {})})


vars(compile_graph)["reset"] = compat.reset_inductor_graphs  # `torch.compiler.reset` calls it
