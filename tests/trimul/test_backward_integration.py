"""trimul's backward pass and its stages' ops under opcheck, compile and meta tensors."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import cudakern as ck
from tests.trimul.backward_oracle import (
    NO_BIASES,
    check_gradients,
    differentiable,
    gradients,
    training_call,
)
from tests.trimul.oracle import (
    PARAMETERS,
    random_call,
    run,
)
from tests.trimul.stage_oracle import STAGES, Stage

pytestmark = pytest.mark.usefixtures("poisoned", "untuned")


@pytest.mark.parametrize("name", ["trimul_training", "trimul_dropout"])
def test_opcheck_of_the_ops_that_keep_their_planes(device, name):
    call = training_call(device, n=5, c=16, h=8)
    tensors = [call[name].requires_grad_() for name in ("x", "mask", *PARAMETERS)]
    arguments = (
        *tensors,
        *[None] * 4,
        *[torch.rand_like(call["x"][:, :1])] * (name == "trimul_dropout"),
        "incoming",
        1e-5,
        None,
        "output",
        False,
        False,
    )
    results = torch.library.opcheck(getattr(torch.ops.cudakern, name).default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def compiled(function, **options):
    """For `check_gradients`."""
    torch.compiler.reset()
    made = torch.compile(function, fullgraph=True, **{"backend": "aot_eager"} | options)
    return lambda call: run(call, made)


@pytest.mark.parametrize(
    ("setting", "keywords", "names"),
    [
        ("bf16", NO_BIASES | {"direction": "incoming", "batch": (), "n": 33}, None),
        ("autocast-bf16", {"residual": True, "batch": (2, 1)}, None),
        ("tf32", {"gate": "hidden", "mask": None}, ["x"]),
        ("mixed", {}, PARAMETERS[6:]),
    ],
)
def test_options_under_compile(device, setting, keywords, names):
    check_gradients(training_call(device, setting, **keywords), names, function=compiled(ck.trimul))


def test_a_checkpoint_under_compile(device):
    def checkpointed(**keywords):
        return checkpoint(ck.trimul, use_reentrant=False, **keywords)

    check_gradients(training_call(device), function=compiled(checkpointed))


def test_a_step_compiles_once_for_dynamic_shapes(device):
    """The lengths lie on both sides of the planes' padding."""
    backend = "inductor" if device == "cuda" else "aot_eager"
    function = compiled(ck.trimul, dynamic=True, backend=backend)
    for n, items in [(23, 2), (32, 3), (15, 5)]:
        with torch._dynamo.config.patch(error_on_recompile=True):
            check_gradients(training_call(device, n=n, batch=(items,)), function=function)


@pytest.mark.parametrize("name", STAGES)
@pytest.mark.parametrize(("setting", "has_flags"), [("bf16", True), ("autocast-bf16", False)])
def test_opcheck_of_a_stage(device, name, setting, has_flags):
    stage = Stage.random(name, device, setting, (2, 3, 5), 16, 8, has_flags, has_flags)
    arguments = [x.clone() if isinstance(x, torch.Tensor) else x for x in stage.arguments]
    results = torch.library.opcheck(stage.operator.registered, tuple(arguments))
    assert set(results.values()) == {"SUCCESS"}


def test_opcheck_of_the_planes_product(device):
    a, b = torch.randn(2, 16, 16, dtype=torch.bfloat16, device=device)
    arguments = a.clone(), b.clone().T, None
    results = torch.library.opcheck(torch.ops.cudakern.trimul_product.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("name", "argument", "change", "error"),
    [
        ("emit", "t", lambda t: t[..., :5], ValueError),
        ("emit_grad", "grad", lambda grad: grad.float(), TypeError),
        ("project_grad", "grad_z", lambda grad: grad[:1], ValueError),
        ("project_grad", "grad_b", lambda grad: grad.half(), TypeError),
        ("project", "x", lambda x: x[0], ValueError),
    ],
)
def test_a_stage_names_a_wrong_argument(device, name, argument, change, error):
    stage = Stage.random(name, device, "bf16", (2, 3, 5), 16, 8)
    stage.call[argument] = change(stage.call[argument])
    with pytest.raises(error, match=f": {argument} "):
        stage.run()


def test_meta_tensors_have_gradients():
    call = random_call("meta", "bfloat16", n=5000, batch=(2, 3))
    found = gradients(run, call, differentiable(call), torch.empty_like(call["x"]))
    assert all((x.shape, x.dtype) == (call[n].shape, call[n].dtype) for n, x in found.items())
