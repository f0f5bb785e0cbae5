"""Notes each op that reaches PyTorch's dispatcher."""

from torch.utils._python_dispatch import TorchDispatchMode


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        """Each op, with its positional arguments."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **(kwargs or {}))

    @property
    def ops(self):
        return [op for op, _ in self.calls]
