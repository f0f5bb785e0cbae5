"""Take a kernel of your own from its source to a model under torch.compile, and train that.

pip install ".[runtime-cu13]"
python examples/own_kernel.py

With no GPU, it compiles the kernel and checks the model's shapes on meta tensors.
"""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import cudakern as ck

# A block sums one row from left to right, or from right to left.
SOURCE = """
template <class T>
__global__ void running_sum(const T* x, T* out, int length, bool backwards) {
  extern __shared__ float sums[];  // one for each thread
  x += blockIdx.x * int64_t(length);
  out += blockIdx.x * int64_t(length);
  auto at = [&](int i) { return backwards ? length - 1 - i : i; };

  int share = (length + blockDim.x - 1) / blockDim.x;
  int first = threadIdx.x * share, last = min(first + share, length);
  float sum = 0;
  for (int i = first; i < last; ++i) sum += float(x[at(i)]);
  sums[threadIdx.x] = sum;
  __syncthreads();

  sum = 0;
  for (int thread = 0; thread < threadIdx.x; ++thread) sum += sums[thread];
  for (int i = first; i < last; ++i) out[at(i)] = T(sum += float(x[at(i)]));
}
"""
THREADS = 128

kernels = ck.compile_kernels(SOURCE, ["running_sum<float>", "running_sum<__nv_bfloat16>"])
running_sum_op = kernels.running_sum.register("example::running_sum")
gate = ck.pointwise("x * sigmoid(g)", "x", "g")  # an op already, with its derivatives


def launch(x: Tensor, backwards: bool) -> Tensor:
    x = x.contiguous()
    out, length = torch.empty_like(x), x.shape[-1]
    rows = x.numel() // length
    running_sum_op(x, out, length, backwards, grid=rows, block=THREADS, shared_bytes=4 * THREADS)
    return out


class RunningSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return launch(x, backwards=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return launch(grad, backwards=True)


def running_sum(x: Tensor) -> Tensor:
    result: Tensor = RunningSum.apply(x)  # type: ignore[no-untyped-call]
    return result


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inner, self.outer = torch.nn.Linear(64, 600), torch.nn.Linear(300, 64)
        self.running_sum: Callable[..., Tensor] = running_sum
        self.gate: Callable[..., Tensor] = gate

    def forward(self, x: Tensor) -> Tensor:
        values, gates = self.inner(x).chunk(2, -1)
        result: Tensor = self.outer(self.gate(self.running_sum(values), gates))
        return result


def losses(model: Model, x: Tensor, compiled: bool) -> list[float]:
    forward = torch.compile(model, fullgraph=True) if compiled else model
    optimizer, found = torch.optim.SGD(model.parameters(), lr=1e-3), []
    for _ in range(5):
        optimizer.zero_grad()
        loss = F.mse_loss(forward(x), x)
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


def main() -> int:
    print(kernels.running_sum)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "meta"
    model, x = Model().to(device), torch.randn(32, 64, device=device)
    if x.is_meta:
        result = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
        result.sum().backward()
        print(f"There is no GPU. The compiled model would give {tuple(result.shape)}.")
        return 0

    plain = copy.deepcopy(model)
    plain.running_sum, plain.gate = lambda x: x.cumsum(-1), lambda x, g: x * g.sigmoid()
    ours, exact = losses(model, x, compiled=True), losses(plain, x, compiled=False)
    for label, row in (("compiled, on our kernels", ours), ("eager PyTorch", exact)):
        print(f"{label:>24}:", *(f"{loss:.5f}" for loss in row))
    return 0 if torch.allclose(torch.tensor(ours), torch.tensor(exact), rtol=1e-3) else 1


if __name__ == "__main__":
    sys.exit(main())
