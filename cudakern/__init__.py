"""Autotuned CUTLASS/CuTe kernels for PyTorch. The names below are the public interface."""

from functools import partial as _partial

from cudakern import compat as _compat
from cudakern import nn, stored
from cudakern.acceleration.backend import compile_graph as _compile_graph
from cudakern.acceleration.convert import accelerate, restore
from cudakern.acceleration.report import report
from cudakern.dispatch.after_import import after_import as _after_import
from cudakern.dispatch.explain import explain
from cudakern.jit.kernels import compile_kernels
from cudakern.jit.pointwise import pointwise
from cudakern.ops import flops as _flops
from cudakern.ops.attention.core import triangle_attention
from cudakern.ops.attention.layer import triangle_self_attention
from cudakern.ops.attention.pair_bias import pair_bias
from cudakern.ops.conv.functions import conv1d, conv2d, conv3d, conv_transpose2d
from cudakern.ops.decompositions import decompositions, product_ops
from cudakern.ops.gemm.gated_linear import gated_linear
from cudakern.ops.gemm.grouped_mm import grouped_mm
from cudakern.ops.gemm.linear import linear
from cudakern.ops.gemm.matmul import matmul
from cudakern.ops.gemm.quantize import quantize_rows
from cudakern.ops.gemm.scaled_mm import scaled_mm
from cudakern.ops.msa.outer_product_mean import outer_product_mean
from cudakern.ops.msa.pair_weighted_averaging import pair_weighted_averaging
from cudakern.ops.norm.batch_norm import batch_norm
from cudakern.ops.pointwise.add import add
from cudakern.ops.pointwise.arange import arange
from cudakern.ops.pointwise.mixup import mixup
from cudakern.ops.pointwise.polynomial import polynomial_activation
from cudakern.ops.pool.max_pool import max_pool2d
from cudakern.ops.transition.op import transition
from cudakern.ops.trimul.op import trimul
from cudakern.selection.registry import variants
from cudakern.selection.settings import force, tuning

__version__ = "0.2.0"

triangle_multiplicative_update = trimul  # cuEquivariance's name for it

_flops.register()
_after_import(
    _compat.BACKEND_REGISTRY, _partial(_compat.register_backend, "cudakern", _compile_graph)
)
_after_import(_compat.INDUCTOR_IR, _compat.shorten_inductor_text)

__all__ = [
    "accelerate",
    "add",
    "arange",
    "batch_norm",
    "compile_kernels",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose2d",
    "decompositions",
    "explain",
    "force",
    "gated_linear",
    "grouped_mm",
    "linear",
    "matmul",
    "max_pool2d",
    "mixup",
    "nn",
    "outer_product_mean",
    "pair_bias",
    "pair_weighted_averaging",
    "pointwise",
    "polynomial_activation",
    "product_ops",
    "quantize_rows",
    "report",
    "restore",
    "scaled_mm",
    "transition",
    "triangle_attention",
    "triangle_multiplicative_update",
    "triangle_self_attention",
    "trimul",
    "tuning",
    "variants",
]

stored.publish(globals())
stored.publish(vars(nn))
stored.redirect_old_paths()
