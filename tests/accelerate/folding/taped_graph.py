"""Stands in for a CUDA graph on the CPU: it repeats the recorded ops on the recorded tensors."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_WAITS_FOR_GPU = ("aten::item", "aten::_local_scalar_dense")


class TapedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.name() in _WAITS_FOR_GPU:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = op(*args, **(kwargs or {}))
        # A graph keeps addresses, so it does not follow an assignment to `.data`.
        aliases = [each.detach() if isinstance(each, torch.Tensor) else each for each in args]
        self.steps.append((op, aliases, kwargs or {}, result))
        return result

    def replay(self):
        for op, args, kwargs, result in self.steps:
            found = op(*args, **kwargs)
            pairs = zip(result, found, strict=True) if isinstance(result, (list, tuple)) else None
            for old, new in pairs or [(result, found)]:
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def capture(call, device, other):
    with TapedGraph() as graph:
        return graph, call()
