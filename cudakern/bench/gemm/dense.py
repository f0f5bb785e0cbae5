"""The cases of `matmul`, `linear` and `gated_linear`. The peer is cuBLAS, through eager PyTorch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cudakern import compat
from cudakern.bench import cublas, slices, speed
from cudakern.bench.case import Case, Inputs, Part, Samples, Stage, calling
from cudakern.bench.gemm.operands import BYTE_RATE, HALVES, matrix
from cudakern.bench.gemm.scaled import int_mm
from cudakern.bench.speed import Row
from cudakern.bench.words import Words
from cudakern.ops.activation import ACTIVATIONS
from cudakern.ops.gemm.gated_linear import gated_linear
from cudakern.ops.gemm.linear import linear
from cudakern.ops.gemm.matmul import matmul

# "tf32" is fp32 with PyTorch's TF32 flag on.
_DTYPES = HALVES | {"tf32": torch.float, "fp32": torch.float, "fp64": torch.double}
_DTYPES |= {"int8": torch.int8}
_RATES = {"bf16": 1, "fp16": 1, "tf32": 0.5, "int8": BYTE_RATE}
# As in BLAS, but for row-major A [M, K] and B [K, N]. A layer's forward pass is nt, its input's
# gradient nn, and its weight's gradient tn.
_LAYOUTS = ("nt", "nn", "tn", "tt")

GRAMMAR = (
    f"MxNxK[,{'|'.join(_LAYOUTS)}][,{'|'.join(_DTYPES)}][,bias][,residual|gated][,relu|gelu|...]"
    "[,grad|train]"
)


def case(text: str) -> Case:
    """The case for text such as "4096x4096x1024,nn,fp16" or "512x14336x4096,gated".

    The defaults are nt and bf16. A gated layer has N outputs, so 2N rows of weights, and by default
    silu. With "grad", B requires a gradient, so autograd records the call; "train" is a forward
    and a backward pass.
    """
    words = Words(text, GRAMMAR)
    m, n, k = words.sizes("sizes", {3})
    layout, precision = words.one_of(_LAYOUTS) or "nt", words.one_of(_DTYPES) or "bf16"
    has_bias, form = words.flag("bias"), words.one_of(["residual", "gated"])
    activation = words.one_of(ACTIVATIONS) or ("silu" if form == "gated" else None)
    mode = words.one_of(["grad", "train"])
    words.finish()
    if precision == "int8" and (has_bias or form or activation or mode):
        raise words.error("int8 takes only a layout, and scaled:MxNxK,int8 a bias")

    dtype, columns = _DTYPES[precision], 2 * n if form == "gated" else n

    def operands(device: str) -> Inputs:
        """Before an activation, the sums are near 1, where it is not linear."""
        a = matrix((m, k), layout[0], dtype, device)
        b = matrix((k, columns), layout[1], dtype, device, k**-0.5 if form or activation else 1)
        return a, b.detach().requires_grad_(mode == "grad")

    def layer_inputs(device: str) -> Inputs:
        """x, the weight, the bias or None, any residual, and in training the result's gradient."""
        x, b = operands(device)
        bias = matrix((columns,), "n", dtype, device) if has_bias else None
        count = (form == "residual") + (mode == "train")
        return x, b.T, bias, *(matrix((m, n), "n", dtype, device) for _ in range(count))

    out = m * n * (4 if precision == "int8" else dtype.itemsize)
    moved = (m + columns) * k * dtype.itemsize + out * (1 + (form == "residual"))
    # The contenders are the functions themselves, since host time may count.
    product = Case(
        words.label,
        matmul,
        torch.matmul,
        operands,
        (Stage(2 * m * columns * k, moved),),
        has_floor=precision in _RATES,
        rate=_RATES.get(precision, 1),
        global_state=lambda _: cublas.tf32(precision == "tf32"),
    )
    if form or activation or mode == "train":
        layer = _fused(replace(product, make_inputs=layer_inputs), form, activation)
        if mode == "train":
            return _training(layer)
        if has_bias and not form and activation in ("relu", "gelu", "gelu_tanh"):
            return replace(layer, measure=partial(_row_with_cublaslt, activation))
        return layer
    if precision == "int8":
        return replace(product, peer=int_mm, exact=_exact_integers)
    if layout != "nt" and not has_bias:
        return product
    return replace(
        product,
        ours=linear,
        peer=F.linear,
        make_inputs=lambda device: layer_inputs(device)[: 2 + has_bias],
    )


def _exact_integers(a: Tensor, b: Tensor) -> Part:
    rows = slices.rows(a)
    return rows, a[rows].double() @ b.double()


def _fused(product: Case, form: str | None, activation: str | None) -> Case:
    options: dict[str, Any] = {"activation": activation}

    def bind(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Tensor) -> partial[Tensor]:
        if form == "gated":
            return partial(gated_linear, x, weight, bias, **options)
        return partial(linear, x, weight, bias, residual=rest[0] if form else None, **options)

    def peer(x: Tensor, weight: Tensor, bias: Tensor | None, *residual: Tensor) -> Tensor:
        y = F.linear(x, weight, bias)
        if form == "gated":
            gate, up = y.chunk(2, -1)
            return ACTIVATIONS[activation](gate) * up
        return ACTIVATIONS[activation](y + residual[0] if residual else y)

    def exact(x: Tensor, weight: Tensor, bias: Tensor | None, *residual: Tensor) -> Part:
        rows = slices.rows(x)
        wide_x, *wide_residual = (slices.widened(each, 0, rows) for each in (x, *residual))
        return rows, peer(wide_x, slices.widened(weight), slices.widened(bias), *wide_residual)

    return replace(product, ours=calling(bind), peer=peer, bind=bind, exact=exact)


def _row_with_cublaslt(activation: str, case: Case) -> Row:
    """cuBLASLt fuses a bias with a ReLU, or with GELU's tanh form, which stands for both."""

    def fused(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return compat.addmm_activation(bias, x, weight.T, use_gelu=activation != "relu")

    return speed.device_row(case, alternatives={"cublaslt_fused": fused})


def _training(layer: Case) -> Case:
    ours, peer = partial(_gradients, layer.ours), partial(_gradients, layer.peer)

    def sample(*inputs: Any) -> Samples:
        """Some rows of each gradient, scaled so that none hides another."""
        exact = peer(*map(slices.widened, inputs))
        scales = [each.square().mean().rsqrt() for each in exact]

        def joined(gradients: Any) -> Tensor:
            parts = zip(gradients, scales, strict=True)
            return torch.cat([x[slices.rows(x)].double().flatten() * scale for x, scale in parts])

        return Samples(joined(ours(*inputs)), joined(peer(*inputs)), joined(exact))

    stages = layer.stages * 3  # a backward pass is two more products of the same size
    return replace(layer, ours=ours, peer=peer, stages=stages, sample=sample, is_one_call=False)


def _gradients(layer: Callable[..., Tensor], *inputs: Any) -> Any:
    """Of all of a layer's inputs. The last of `inputs` is its result's gradient."""
    leaves = [None if each is None else each.detach().requires_grad_() for each in inputs[:-1]]
    with torch.enable_grad():
        wanted = [each for each in leaves if each is not None]
        return torch.autograd.grad(layer(*leaves), wanted, inputs[-1])
