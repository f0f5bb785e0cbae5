"""What version 0.1.0 pickled or exported still loads, and new pickles use only public paths.

The old pickles are built here, from the paths and the state that the release wrote. So a failure
means that users' files would break: add to `cudakern.stored.MOVED`, and leave these values alone.
"""

import copy
import copyreg
import functools
import importlib
import inspect
import io
import pickle
import pickletools
import typing
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudakern as ck
from cudakern import stored
from cudakern.bench.pairwise.models import randomised
from tests.accelerate.folding import stand_ins
from tests.fixtures.processes import run_python
from tests.jit.conftest import launchable, stand_in, stand_in_path  # noqa: F401
from tests.jit.sources import TWICE, TWICES

# The release's public functions and layers, by the module that pickle wrote for them.
FUNCTIONS = {
    "nn.convert": "accelerate",
    "ops.batch_norm": "batch_norm",
    "ops.conv": "conv1d conv2d conv3d conv_transpose2d",
    "ops.explain": "explain",
    "ops.gated_linear": "gated_linear",
    "ops.grouped_mm": "grouped_mm",
    "ops.linear": "linear",
    "ops.matmul": "matmul",
    "ops.max_pool": "max_pool2d",
    "ops.pointwise.add": "add",
    "ops.pointwise.arange": "arange",
    "ops.pointwise.mixup": "mixup",
    "ops.pointwise.polynomial": "polynomial_activation",
    "ops.quantize": "quantize_rows",
    "ops.scaled_mm": "scaled_mm",
    "ops.trimul.op": "trimul",
    "runtime.kernels": "compile_kernels",
    "runtime.pointwise": "pointwise",
    "selection.registry": "variants",
    "selection.settings": "force tuning",
}
LAYERS = {
    "nn.conv": "Conv1d Conv2d Conv3d ConvTranspose2d",
    "nn.conv_batch_norm": "ConvBatchNorm2d",
    "nn.linear": "Linear",
    "nn.max_pool": "MaxPool2d",
    "nn.mixup": "Mixup",
    "nn.trimul": "TriangleMultiplication",
    "nn.w8a8": "W8A8Linear",
}
RELEASED = {
    f"{module}.{name}": getattr(public, name)
    for public, table in ((ck, FUNCTIONS), (ck.nn, LAYERS))
    for module, names in table.items()
    for name in names.split()
}
PUBLIC = {(each.__name__, name) for each in (ck, ck.nn, stored) for name in each.__all__}


def global_pickle(path):
    module, _, name = f"cudakern.{path}".rpartition(".")
    return f"c{module}\n{name}\n.".encode()


class Reduced:
    """Pickles as a call, and optionally the state that is then set on its result."""

    def __init__(self, *reduction):
        self.reduction = reduction

    def __reduce__(self):
        return self.reduction

    def __call__(self, *arguments):
        return Reduced(self, arguments)


def old(path):
    """Pickles as the class or function at this path, and a call of it as that call."""
    return Reduced(pickle.loads, (global_pickle(path),))


def old_instance(path, state):
    return Reduced(copyreg._reconstructor, (old(path), object, None), state)


def old_layer(path, module, **attributes):
    return old_instance(path, vars(module) | attributes)


def reloaded(value):
    return pickle.loads(pickle.dumps(value))


def assert_computes(value, expected, *inputs):
    with torch.no_grad():
        torch.testing.assert_close(reloaded(value)(*inputs), expected(*inputs), rtol=0, atol=1e-4)


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_path_gives_the_public_object(path):
    assert pickle.loads(global_pickle(path)) is RELEASED[path]


def test_each_old_path_loads_in_a_process_that_has_not_imported_cudakern():
    run_python(f"""
        import pickle
        for each in {[global_pickle(path) for path in ("ops.linear.linear", *stored.MOVED)]}:
            assert callable(pickle.loads(each)), each
    """)


def test_other_missing_modules_and_names_stay_missing():
    for name in ("cudakern.absent", "cudakern.runtime.absent", "cudakern.ops.line", "runtime"):
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(name)
    for name in ("cudakern.ops.linear", "cudakern.nn.conv"):
        assert not hasattr(importlib.import_module(name), "absent")


@pytest.mark.parametrize(
    ("path", "arguments", "shape"),
    [
        ("nn.linear.Linear", (4, 3), (2, 4)),
        ("nn.conv.Conv1d", (2, 3, 3), (1, 2, 5)),
        ("nn.conv.Conv2d", (2, 3, 3), (1, 2, 5, 5)),
        ("nn.conv.Conv3d", (2, 3, 3), (1, 2, 5, 5, 5)),
        ("nn.conv.ConvTranspose2d", (2, 3, 3), (1, 2, 5, 5)),
        ("nn.max_pool.MaxPool2d", (2,), (1, 2, 5, 5)),
    ],
)
def test_a_released_subclass_of_a_pytorch_layer(path, arguments, shape):
    layer = getattr(nn, path.rpartition(".")[2])(*arguments)
    assert_computes(old_layer(path, layer), layer, torch.randn(shape))


def test_a_released_conv_batch_norm():
    conv, norm = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3).eval()
    modules = {"conv": old_layer("nn.conv.Conv2d", conv), "norm": norm}
    path = "nn.conv_batch_norm.ConvBatchNorm2d"
    layer = old_layer(path, nn.Module(), _modules=modules, activation="relu")
    assert_computes(layer, lambda x: norm(conv(x)).relu(), torch.randn(1, 2, 5, 5))


def test_a_released_w8a8_linear():
    new = ck.nn.W8A8Linear.from_linear(nn.Linear(8, 4), torch.float8_e4m3fn)
    weight = new.weight.view(torch.uint8)
    state = {
        "_buffers": {"weight": weight, "weight_scale": new.weight_scale, "bias": new.bias},
        "weight_dtype": torch.float8_e4m3fn,
        "in_features": 8,
        "out_features": 4,
        "fast_accumulation": False,
    }
    assert_computes(old_layer("nn.w8a8.W8A8Linear", nn.Module(), **state), new, torch.randn(3, 8))


def test_a_released_triangle_multiplication():
    weights = dict(ck.nn.TriangleMultiplication(8, bias=True).named_parameters())
    state = {"width": 8, "hidden_width": 8, "bias": True, "_parameters": weights}
    options = {"direction": "incoming", "gate": "output", "eps": 1e-5, "precision": "ieee"}
    layer = old_layer("nn.trimul.TriangleMultiplication", nn.Module(), **state, **options)
    expected = functools.partial(ck.trimul, **weights, **options)
    assert_computes(layer, expected, torch.randn(1, 5, 5, 8))


def test_a_released_mixup():
    state = {"alpha": 0.4, "num_classes": 3, "label_smoothing": 0.1, "per_sample": True}
    generator = torch.Generator()
    layer = old_layer("nn.mixup.Mixup", nn.Module(), **state, generator=generator)
    new = ck.nn.Mixup(**state, generator=generator)
    assert_computes(layer, new, torch.randn(4, 5), torch.tensor([0, 2, 1, 1]))


def test_a_released_pointwise_op():
    state = {"_expression": "a * b + sin(a)", "_names": ("a", "b")}
    op = old_instance("runtime.pointwise.PointwiseOp", state)
    assert_computes(op, lambda a, b: a * b + a.sin(), *torch.randn(2, 5))


def test_released_kernels(launchable):  # noqa: F811
    parameter = old("runtime.signature.Parameter")
    parameters = (
        parameter("Tensor", "float", torch.float32, "f", 4, False),
        parameter("Tensor", "float", torch.float32, "f", 4, True),
        parameter("SymInt", "int64_t", torch.int64, "q", 8, False),
    )
    program = old("runtime.program.Program")(TWICE, ("twice<float>",), (), ())
    state = {
        "_name": "twice",
        "_loaded": old("runtime.loaded.Loaded")(program),
        "_instances": [old("runtime.kernel.Instance")("twice<float>", 0, parameters)],
    }
    kernel = old_instance("runtime.kernel.Kernel", state)
    kernels = reloaded(old_instance("runtime.kernels.Kernels", {"twice": kernel}))
    for each in (kernels, reloaded(kernels)):
        x, out = torch.randn(2, 5, device=launchable)
        each.twice(x, out, 5, grid=1, block=32)
        assert torch.equal(out, 2 * x)


def test_a_released_explanation_and_variant():
    state = {"chosen": "a", "arguments": {"split": 2}, "source": "model", "candidates": ["a"]}
    state |= {"refused": {"b": "is too wide"}, "key": "a key", "parts": [], "note": ""}
    assert reloaded(old_instance("ops.explain.Explanation", state)) == stored.Explanation(**state)
    state = {"name": "a", "op": "matmul", "architecture": "sm90", "dtypes": (torch.float16,)}
    state |= {"tile": (64, 64, 64), "schedule": "pingpong", "stages": 4, "shared_bytes": 1024}
    assert reloaded(old_instance("selection.registry.Variant", state)) == stored.Variant(**state)


SEPARATE = ("layer_norm_in", "linear_a_p", "linear_a_g", "layer_norm_out", "linear_z", "linear_g")
SEPARATE += ("linear_b_p", "linear_b_g")
BOLTZ = ("norm_in", "p_in", "g_in", "norm_out", "p_out", "g_out")


@pytest.mark.parametrize(
    "convention",
    [
        *("OpenFold", "OpenFoldWithKernels", "OpenFold3", "OpenFold3WithoutTriton", "Protenix"),
        *("Boltz", "BoltzWithoutKernels"),
    ],
)
def test_a_released_accelerated_trimul_layer(convention):
    if convention.startswith("Boltz"):
        layer, layout = getattr(stand_ins, f"{convention}Incoming")(8), BOLTZ
    else:
        layer, layout = getattr(stand_ins, convention)(8, 8, True), SEPARATE
    arguments = type(layer), old(f"nn.folding.conventions.{convention}"), layout
    saved = Reduced(old("nn.folding.accelerated.blank"), arguments, vars(randomised(layer)))
    assert_computes(saved, layer, torch.randn(1, 5, 5, 8), torch.ones(1, 5, 5))
    assert "accelerated by cudakern" in repr(reloaded(saved))


def test_a_released_accelerated_convolution_of_timm():
    layer = pytest.importorskip("timm.layers").Conv2dSame(2, 3, 3, stride=2)
    saved = Reduced(old("nn.conv.blank"), (type(layer), old("nn.conv.Conv2dSame")), vars(layer))
    assert_computes(saved, layer, torch.randn(1, 2, 6, 6))


def test_a_released_fused_cnn():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU()).eval()
    guard = old("nn.fusion.plan.Guard")
    guards = (
        (guard(("0",), old("nn.conv.Conv2d"), 0, {}), guard(("1",), nn.BatchNorm2d, 0, {})),
        (guard(("2",), nn.ReLU, 0, {"inplace": False}),),
    )
    chain = old("nn.fusion.plan.Chain")(("0",), ("batch_norm", "relu"), guards)
    plan = old("nn.fusion.plan.Plan")({}, frozenset({()}), (chain,))
    modules = model._modules | {"0": old_layer("nn.conv.Conv2d", model[0])}
    state = vars(model) | {"_modules": modules, "_fusion_plans": (plan, plan)}
    saved = Reduced(old("nn.fusion.owner.blank"), (nn.Sequential,), state)
    assert_computes(saved, model, torch.randn(1, 2, 5, 5))


class Mlp(nn.Module):
    """Has each kind of step that a released plan could hold."""

    def __init__(self):
        super().__init__()
        self.both = nn.Linear(8, 16)
        self.gate, self.up, self.first, self.second, self.last = (nn.Linear(8, 8) for _ in range(5))

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        y = F.silu(gate) * up
        y = F.gelu(self.first(F.silu(self.gate(y)) * self.up(y)))
        return self.last((x + self.second(y)) + x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = Mlp()

    def forward(self, x):
        return x + self.mlp(x)


def test_a_released_fused_mlp_and_its_block():
    def fused(module, children, plan):
        state = vars(module) | {"_modules": children, "_mlp_plans": (plan, plan)}
        return Reduced(old("nn.mlp.fused.blank"), (type(module),), state)

    def code(kind):
        return kind.forward.__code__.co_code, kind.forward.__code__.co_names

    block = Block()
    steps = [
        (("Gated", "both", "silu"), (0,)),
        (("GatedPair", "gate", "up", "silu"), (1,)),
        (("Activated", "first", "gelu"), (2,)),
        (("Residual", "second", True), (3, 0)),
        (("Add",), (4, 0)),
        (("Child", "last"), (5,)),
    ]
    lines = tuple(
        old("nn.mlp.fused.Line")(old(f"nn.mlp.steps.{kind}")(*fields), inputs, ())
        for (kind, *fields), inputs in steps
    )
    layers = {k: old_layer("nn.linear.Linear", v) for k, v in block.mlp.named_children()}
    assumptions = code(Mlp), tuple(layers), {}, tuple(layers)[:-1], ()
    mlp = fused(block.mlp, layers, old("nn.mlp.fused.Program")(("x",), lines, "last", *assumptions))
    guard = old("nn.fusion.plan.Guard")(("mlp",), Mlp, len(layers), {})
    chain = old("nn.fusion.plan.Chain")(("mlp",), ("add",), ((guard,),))
    saved = fused(block, {"mlp": mlp}, old("nn.mlp.fused.Residuals")((chain,), code(Block)))
    assert_computes(saved, block, torch.randn(3, 8))


def test_the_ops_in_released_exported_programs_keep_their_schemas():
    for schema in Path(__file__).with_name("released_schemas.txt").read_text().splitlines():
        name = schema.removeprefix("cudakern::").partition("(")[0]
        assert str(getattr(torch.ops.cudakern, name).default._schema) == schema


def assert_public(value):
    """Returns a copy of the value, made by pickle."""
    data = pickle.dumps(value, protocol=2)  # which, like torch.save, writes each path in one piece
    paths = {tuple(text.split()) for op, text, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    ours = {path for path in paths if path[0].startswith("cudakern")}
    assert ours and ours <= PUBLIC
    return pickle.loads(data)


@pytest.mark.parametrize(("module", "name"), sorted(PUBLIC - {("cudakern", "nn")}))
def test_a_public_name_pickles_by_a_public_path_and_can_still_be_inspected(module, name):
    value = getattr(importlib.import_module(module), name)
    assert assert_public(value) is value
    typing.get_type_hints(value)
    if inspect.isfunction(value):
        assert f"def {value.__name__}(" in inspect.getsource(value)


@pytest.mark.parametrize("name", ck.nn.__all__)
def test_a_layer_pickles_by_public_paths(name):
    counts = {"Linear": 2, "W8A8Linear": 2, "MaxPool2d": 1, "Mixup": 1, "TriangleMultiplication": 1}
    counts |= {"Transition": 1, "PairformerBlock": 1}
    layer = getattr(ck.nn, name)(*[4] * counts.get(name, 3))
    assert repr(assert_public(layer)) == repr(layer)


def test_what_the_functions_return_pickles_by_public_paths():
    x = torch.empty(64, 64, dtype=torch.bfloat16, device="meta")
    for value in (ck.explain(ck.linear, x, x), ck.variants()):
        assert assert_public(value) == value
    kernels = ck.compile_kernels(TWICE, TWICES)
    for value in (ck.pointwise("a + b", "a", "b"), kernels, kernels.twice, kernels[TWICES[0]]):
        assert repr(assert_public(value)) == repr(value)


def test_a_pickled_kernel_keeps_its_options_and_folders_and_a_copy_is_shared(tmp_path):
    (tmp_path / "own.cuh").write_text("using Value = TYPE;")
    source = '#include "own.cuh"\n__global__ void fill(Value* x) {}'
    kernels = ck.compile_kernels(source, "fill", options="-DTYPE=double", include_dirs=tmp_path)
    assert repr(reloaded(kernels.fill)) == "<kernel fill(double*)>"
    assert copy.deepcopy([kernels, kernels.fill]) == [kernels, kernels.fill]


def test_accelerated_layers_pickle_by_public_paths():
    same = pytest.importorskip("timm.layers").Conv2dSame(2, 3, 3)
    for layer in (same, stand_ins.OpenFold(8, 8, True)):
        assert type(assert_public(ck.accelerate(layer))) is type(layer)


def test_weights_only_loading_takes_the_public_class():
    torch.save(ck.nn.Linear(2, 3), file := io.BytesIO())
    file.seek(0)
    with torch.serialization.safe_globals([ck.nn.Linear]):
        assert type(torch.load(file, weights_only=True)) is ck.nn.Linear
