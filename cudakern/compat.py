"""All that the package uses of PyTorch's private names, under names of its own.

Each has no public equal, or only one that is too slow for a call's path to its launch.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _has_storage
from torch._C._profiler import _RecordFunctionFast
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.autograd import forward_ad, profiler
from torch.autograd.function import _SingleLevelFunction
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.modules import batchnorm, conv, module
from torch.utils._python_dispatch import TorchDispatchMode

Block = AbstractContextManager[Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Global state.

raw_stream: Any = torch.backends.cuda.is_built() and torch._C._cuda_getCurrentRawStream
"""Gives the handle of a GPU's current stream. A build of PyTorch without CUDA lacks it."""
exchange_device, restore_device = torch.cuda._exchange_device, torch.cuda._maybe_exchange_device
empty_strided = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
"""Takes a shape, strides and a dtype, and allocates on the current GPU without the dispatcher."""
is_deterministic = torch._C._get_deterministic_algorithms
is_cudnn_deterministic = torch._C._get_cudnn_deterministic
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
no_autocast: Callable[[], Block] = torch._C._DisableAutocast

if hasattr(torch._C, "_get_fp32_precision_getter"):  # the older flags raise once this one is set

    def allows_tf32() -> bool:
        return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"

    def _allows_tf32_in_cudnn() -> bool:
        return torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"

else:
    allows_tf32 = torch._C._get_cublas_allow_tf32
    _allows_tf32_in_cudnn = torch._C._get_cudnn_allow_tf32


def allows_tf32_conv() -> bool:
    """PyTorch's convolutions read their flag only if they run on cuDNN."""
    return _allows_tf32_in_cudnn() and torch._C._get_cudnn_enabled()


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


profiler_event: Callable[[str, list[Any]], Block] = _RecordFunctionFast

# The dispatcher.

ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
TRACER_TYPES = (FakeTensor, FunctionalTensor)
# Tracers, dispatch modes and torch.func each add a key to those that a thread starts with.
_ADDED_KEYS = ~(
    DispatchKeySet(DispatchKey.BackendSelect) | DispatchKeySet(DispatchKey.ADInplaceOrView)
).raw_repr()


_in_function_mode = torch._C._is_torch_function_mode_enabled
_dispatch_mode_count = torch._C._len_torch_dispatch_stack
_included_keys = torch._C._dispatch_tls_local_include_set


def is_intercepted() -> bool:
    """Whether a tracer, a mode or `torch.func` must see this thread's ops."""
    return is_compiling() or _in_function_mode() or _included_keys().raw_repr() & _ADDED_KEYS != 0


def may_run_plans() -> bool:
    """Whether nothing needs to see this thread's ops. A plan's guards check its dispatch keys."""
    return not (
        is_dynamo_compiling()
        or _in_function_mode()
        or _dispatch_mode_count()
        or in_torch_func()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
    )


def function_watcher() -> str | None:
    """What sees the calls of PyTorch's functions: None, a default "device", or "other"."""
    if in_torch_func() or forward_ad._current_level >= 0 or torch._C._get_tracing_state():
        return "other"
    if not _in_function_mode():
        return None
    homes = {type(each).__module__ for each in torch.overrides._get_current_function_mode_stack()}
    tracers = (
        "torch._export.",
        "torch.export.",
        "torch.fx.",
        "cudakern.dispatch.replay",
        "cudakern.dispatch.chain",
    )
    homes = {each for each in homes if not each.startswith(tracers)}
    return None if not homes else "device" if homes == {"torch.utils._device"} else "other"


def can_bypass_dispatcher(tensors: Sequence[Any]) -> bool:
    """Whether nothing intercepts this thread's ops, and each tensor is just its memory."""
    if is_intercepted():
        return False
    for each in tensors:
        if type(each) in ORDINARY_TYPES:
            # Sparse tensors and torch.func's wrappers have no storage.
            if not _has_storage(each) or each.is_nested or each.is_neg() or each._is_zerotensor():
                return False
        elif each is not None:
            return False
    return tensors[0] is not None


def base_of(tensor: Tensor) -> Tensor:
    """The tensor of which it is a view, or itself."""
    base = tensor._base
    return tensor if base is None else base


def schema_of(op: Any) -> torch.FunctionSchema:
    schema: torch.FunctionSchema = op._schema
    return schema


def put_before_dispatcher(op: Any, shortcut: Callable[..., Any]) -> None:
    """A call of `op` from Python gives `shortcut(*args)`, unless that is NotImplemented."""
    dispatch = op._op

    @functools.wraps(dispatch)
    def call(*args: Any, **kwargs: Any) -> Any:
        found = NotImplemented if kwargs else shortcut(*args)
        return dispatch(*args, **kwargs) if found is NotImplemented else found

    op._op = call


def destroy_library(library: torch.library.Library) -> None:
    """Unregister its ops now, so that their names can be defined again."""
    library._destroy()


def tensor_guards(tensors: Sequence[Tensor]) -> Any:
    """Its `check(*others)` compares types, dtypes, devices, sizes and strides natively.

    It compares `requires_grad` too, but may overlook a mode. It fails if one object is given twice.
    """
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


# Autograd.


class SingleLevelFunction(_SingleLevelFunction):
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


allow_single_level: Callable[[], Block] = enable_single_level_autograd_function
below_autograd: Callable[[], Block] = torch._C._AutoDispatchBelowAutograd
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled
set_forward_grad_enabled: Callable[[bool], Block] = forward_ad._set_fwd_grad_enabled
in_torch_func = torch._C._are_functorch_transforms_active
backward_pass_id = torch._C._current_graph_task_id
"""-1 outside a backward pass."""
runs_every_node: Callable[[], bool] = torch.autograd._is_checkpoint_valid
"""False in a backward pass for only some inputs."""
will_execute = torch._C._will_engine_execute_node
LeafNode = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr


retains_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
"""Whether this backward pass leaves its nodes their saved tensors."""


def replace_saved_tensor(node: Any, position: int, replace: Callable[[Tensor], Tensor]) -> None:
    """Raises RuntimeError if it has been freed, or has hooks."""
    node._raw_saved_tensors[position].register_hooks(replace, lambda x: x)


def running_node_number() -> int | None:
    """That of the node whose backward pass this thread runs. Nodes are numbered in order."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def in_forward_mode() -> bool:
    """Whether a tensor may be dual."""
    return forward_ad._current_level >= 0


# Layers.

ConvNd = conv._ConvNd
CONV_METHOD = "_conv_forward"
"""The method that a convolution's `forward` calls, and that some subclasses replace."""
output_padding = conv._ConvTransposeNd._output_padding
BatchNorm = batchnorm._BatchNorm
sample_dirichlet = torch._sample_dirichlet
"""Unlike the distribution's, it takes a generator."""


def parameters_of(layer: torch.nn.Module) -> dict[str, Any]:
    """Its own by name, with None for those that it lacks. Changing the table changes the layer."""
    return layer._parameters


def buffers_of(layer: torch.nn.Module) -> dict[str, Any]:
    return layer._buffers


def children_of(layer: torch.nn.Module) -> dict[str, Any]:
    return layer._modules


def state_of(layer: torch.nn.Module, **changes: Any) -> dict[str, Any]:
    """A shallow copy's `__dict__`, with other `parameters`, `buffers`, `children` or fields."""
    names = {"parameters": "_parameters", "buffers": "_buffers", "children": "_modules"}
    changed = {names.get(name, name): value for name, value in changes.items()}
    return vars(layer) | {"_compiled_call_impl": None} | changed


def member(layer: torch.nn.Module, name: str) -> Any:
    """`getattr` for a parameter, a buffer or a child, without its slow first attempt."""
    if name in layer._parameters:
        return layer._parameters[name]
    if name in layer._buffers:
        return layer._buffers[name]
    return layer._modules[name] if name in layer._modules else getattr(layer, name)


def explicit_padding(layer: ConvNd) -> list[int]:
    """As `F.pad` takes it."""
    return layer._reversed_padding_repeated_twice


def is_managed_by_fsdp(layer: torch.nn.Module) -> bool:
    return bool(vars(layer).get("_is_fsdp_managed_module"))


def jagged_like(x: Any, values: Tensor) -> Tensor:
    layout = x.offsets(), x.lengths(), x._ragged_idx, x._maybe_min_seqlen, x._maybe_max_seqlen
    return torch.nested.nested_tensor_from_jagged(values, *layout)


def own_parameters(layer: torch.nn.Module) -> tuple[Any, Any]:
    """Its weight and bias. None for both if one is not a parameter, as after pruning."""
    found = layer._parameters
    return (
        (found["weight"], found["bias"]) if "weight" in found and "bias" in found else (None, None)
    )


def is_customised(layer: torch.nn.Module) -> bool:
    """Whether a hook applies to `layer`, or it has a replaced `forward` or a compiled call."""
    state = layer.__dict__  # attribute access is slow on a module
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
        or state.get("_compiled_call_impl")
        or has_global_hooks()
    )


def has_forward_hooks(layer: torch.nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


def has_global_hooks() -> bool:
    return bool(
        module._global_forward_hooks
        or module._global_forward_pre_hooks
        or module._global_backward_hooks
        or module._global_backward_pre_hooks
    )


MODULE_ATTRIBUTES = {"_modules": 1, "_parameters": 2, "_buffers": 2, "config": 4}
"""By their `Kind` in csrc/python/module_state.hpp."""
MODULE_ATTRIBUTES |= dict.fromkeys(("_forward_hooks", "_forward_pre_hooks"), 3)
MODULE_ATTRIBUTES |= dict.fromkeys(("_backward_hooks", "_backward_pre_hooks"), 3)


# The compiler.


def constant_in_graphs(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_exporting() -> bool:
    return _is_dynamo_exporting() if is_dynamo_compiling() else torch.compiler.is_exporting()


@constant_in_graphs
def _is_dynamo_exporting() -> bool:
    """In PyTorch 2.7 the public function is always True where Dynamo traces it, and False where it
    is really called during that trace. So the tracer is asked too."""
    tracer = importlib.import_module("torch._dynamo.symbolic_convert").InstructionTranslator
    return torch.compiler.is_exporting() or bool(tracer.current_tx().export)


_GUARDS_EVERY_COMPARISON = torch.__version__ < "2.8"


def holds_at_every_size(condition: Any) -> bool:
    """Whether a condition on sizes always holds. A guard would recompile, or fail an export."""
    if _GUARDS_EVERY_COMPARISON and is_dynamo_compiling():
        return not (is_exporting() or not condition)  # it cannot trace `bool`
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # noqa: PLC0415  # slow

    return statically_known_true(condition)


def decompose_before_functionalisation(op: Any, library: torch.library.Library) -> None:
    """An op that changes its inputs is otherwise wrapped before any decomposition sees it."""

    def rule(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        tracer = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
        older = importlib.import_module("torch.fx.experimental.proxy_tensor").__dict__
        table = older.get("CURRENT_DECOMPOSITION_TABLE") or getattr(
            tracer, "decomposition_table", {}
        )
        if op not in table:
            return mode.__torch_dispatch__(func, types, args, kwargs)
        with mode:
            return table[op](*args, **kwargs)

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule, lib=library)


def inductor() -> Any:
    return importlib.import_module("torch._inductor")


def inductor_pass_class() -> Any:
    return importlib.import_module("torch._inductor.custom_graph_pass").CustomGraphPass


INDUCTOR_PASS = "post_grad_custom_pre_pass"
"""The option that takes an instance of that class."""


def reset_inductor_graphs() -> None:
    importlib.import_module("torch._inductor.cudagraph_trees").reset_cudagraph_trees()


INDUCTOR_IR = "torch._inductor.ir"


def shorten_inductor_text(ir: Any) -> None:
    """Make Inductor print a call of one of our ops without its inputs.

    It prints inputs recursively, so the text doubles with each residual block. Older versions make
    that text for a log line whenever they meet a new op, and then never finish a deep ResNet.
    """
    in_full = ir.FallbackKernel.__str__

    def text(kernel: Any) -> Any:
        is_ours = getattr(kernel.op_overload, "namespace", None) == "cudakern"
        return f"{kernel.name} = {kernel.op_overload}" if is_ours else in_full(kernel)

    ir.FallbackKernel.__str__ = ir.FallbackKernel.__repr__ = text


BACKEND_REGISTRY = "torch._dynamo.backends.registry"


def register_backend(name: str, backend: Callable[..., Any], registry: Any) -> None:
    """Unless the compiler has found its entry point, and so registers it itself."""
    if name not in registry._BACKENDS:
        registry.register_backend(backend, name)


def watching_ops(note: Callable[[Any, Sequence[Any], Any], None]) -> Block:
    """Within it, `note` takes each op that is dispatched, its arguments and its result."""

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
            note(op, args, result := op(*args, **kwargs or {}))
            return result

    return Watcher()  # type: ignore[no-untyped-call]


# The benchmarks' peers.

addmm_activation, int_mm, scaled_mm = torch._addmm_activation, torch._int_mm, torch._scaled_mm
grouped_mm: Callable[..., Tensor] | None = getattr(torch, "_grouped_mm", None)


def allowing_transforms() -> Any:
    """For `torch.func` inside an op's kernel. A dispatch mode turns off the keys that it needs."""
    autocast = DispatchKeySet(DispatchKey.AutocastCPU) | DispatchKeySet(DispatchKey.AutocastCUDA)
    return torch._C._ForceDispatchKeyGuard(_included_keys(), autocast)


def zero_padded(x: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Appends rows and columns of zeros. If `x` is empty, the result must be empty too.

    PyTorch 2.7's `pad` refuses an empty tensor.
    """
    if x.numel() == 0:
        return x.reshape(*x.shape[:-2], x.shape[-2] + rows, x.shape[-1] + columns)
    return torch.nn.functional.pad(x, (0, columns, 0, rows))
