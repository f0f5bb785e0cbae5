"""`batch_norm`: values, running statistics, gradients, layouts and edge cases."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import cudakern as ck
from cudakern.ops.norm.batch_norm import Norm
from tests.conv import implementations, oracle
from tests.conv.inputs import Inputs
from tests.conv.oracle import check_forward, check_gradients
from tests.fixtures.activations import ACTIVATIONS, CORNERS
from tests.fixtures.guards import surrounded
from tests.fixtures.tensors import DTYPES
from tests.fixtures.views import VIEWS, significant_strides, with_idle_strides
from tests.norm.inputs import make_norm

pytestmark = pytest.mark.usefixtures("poisoned")

CLUSTER = "batch_norm_cluster_sm90"
CLUSTERS = {  # a channels-first tensor refuses the first of each
    "small-blocks": ("cluster=4 lanes=2", "cluster=2"),
    "large-blocks": ("cluster=7 lanes=4 threads=512", "cluster=3 threads=512"),
    "lone-blocks": ("lanes=32 threads=512", "threads=512"),
}

both_modes = pytest.mark.parametrize("training", [False, True], ids=["eval", "training"])
both_layouts = pytest.mark.parametrize("channels_last", [True, False], ids=["last", "first"])


@pytest.fixture(
    params=["cpu", *(pytest.param(each, marks=pytest.mark.gpu) for each in ("sweep", *CLUSTERS))]
)
def device(request):
    """On a GPU each variant has a turn. The sweep takes whatever the clusters refuse."""
    if request.param == "cpu":
        yield "cpu"
        return
    choices = []
    if request.param in CLUSTERS:
        if CLUSTER not in [
            each.name for each in ck.variants()
        ] or torch.cuda.get_device_capability() != (9, 0):
            pytest.skip(f"needs {CLUSTER}, and a Hopper GPU")
        choices = [f"{CLUSTER} {arguments}" for arguments in CLUSTERS[request.param]]
    with ck.force(*choices, "batch_norm_sweep"):
        yield "cuda"


@pytest.fixture
def make(device):
    def inputs(shape, training, channels_last=True, dtype=torch.bfloat16, activation="relu"):
        x, residual = (surrounded(shape, dtype, device, channels_last) for _ in "xr")
        norm = make_norm(shape[1], torch.promote_types(dtype, torch.float32), device, training)
        return Inputs(x.mul_(2).add_(0.5), residual=residual, norm=norm, activation=activation)

    return inputs


def check(inputs, note="", rule=True):
    check_forward(None, inputs, note, rule)
    check_gradients(None, inputs, note=note, rule=rule)


@both_modes
@both_layouts
@pytest.mark.parametrize(
    "shape",
    [
        (37, 40),
        (2, 1031),
        (3, 24, 50),
        (4, 64, 8, 8),
        (3, 13, 7, 7),
        (5, 1, 9, 31),
        (33, 72, 1, 1),
        (2, 2056, 2, 3),
        (3, 8, 67, 64),
        (2, 16, 3, 5, 8),
    ],
    ids=str,
)
def test_shapes_in_every_dtype(make, shape, training, channels_last):
    # With few values a channel, x's gradient is what is left after cancellation: noise.
    is_steady = not training or torch.Size(shape).numel() > 16 * shape[1]
    for dtype, activation in zip(DTYPES, ["relu", "silu", None, "gelu"], strict=True):
        check(make(shape, training, channels_last, dtype, activation), rule=is_steady)


@both_modes
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_with_and_without_a_residual(make, training, activation):
    for channels_last, dtype in [(True, torch.bfloat16), (False, torch.float32)]:
        inputs = make((3, 24, 6, 8), training, channels_last, dtype, activation)
        check(inputs)
        check(inputs._replace(residual=None))


@pytest.mark.parametrize("activation", CORNERS)
def test_the_slope_at_a_corner_is_pytorchs(device, activation):
    x = torch.tensor([[-4.0, -3, 0, 1, 3, 6, 7, -0.0]], device=device, requires_grad=True)
    mean, var = torch.zeros(8, device=device), torch.ones(8, device=device)
    ours = ck.batch_norm(x, mean, var, eps=0, activation=activation)
    peers = ACTIVATIONS[activation](x)
    # PyTorch's releases differ on hardswish's.
    compared = [2, 3, 5] if activation == "hardswish" else slice(None)
    assert_close(*(torch.autograd.grad(y.sum(), x)[0][0, compared] for y in (ours, peers)))


@both_modes
@both_layouts
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_vectors_and_mixed_ones(make, training, channels_last, dtype):
    inputs = make((3, 24, 6, 8), training, channels_last, dtype)
    wide = inputs.norm
    narrow = Norm(*(each.to(dtype) for each in wide[:4]), *wide[4:])
    check(inputs._replace(norm=narrow))
    check(inputs._replace(norm=Norm(*wide[:2], *narrow[2:])), "fp32 statistics", rule=False)
    check(inputs._replace(norm=Norm(*narrow[:2], *wide[2:])), "fp32 parameters", rule=False)


@both_modes
def test_absent_vectors(make, training):
    inputs = make((3, 24, 6, 8), training)
    absences = [["weight"], ["bias"], ["weight", "bias"]]
    for absent in absences + [["running_mean", "running_var"]] * training:
        norm = inputs.norm._replace(**dict.fromkeys(absent))
        check(inputs._replace(norm=norm), f"without {absent}", rule=False)


@both_modes
@both_layouts
@pytest.mark.parametrize("activation", [None, "relu"])
def test_each_gradient_alone(make, training, channels_last, activation):
    inputs = make((3, 24, 6, 8), training, channels_last, activation=activation)
    for name in inputs.differentiable():
        check_gradients(None, inputs, [name], f"only {name}")


def test_running_statistics_follow_pytorchs_over_steps(device):
    ours, peers = ([torch.zeros(8, device=device), torch.ones(8, device=device)] for _ in "op")
    for step, momentum in enumerate([1, 1 / 2, 1 / 3, 0.1, 0.1, 0]):
        x = torch.randn(2, 8, 3, device=device) * (step + 1) + step
        options = {"training": True, "momentum": momentum}
        ck.batch_norm(x, *ours, **options), F.batch_norm(x, *peers, **options)
        assert_close(ours, peers)


@both_modes
def test_changes_through_data_are_seen(make, training):
    inputs = make((3, 24, 6, 8), training)
    for _ in range(2):
        check(inputs)
        for each in inputs.norm[:4]:
            each.data.mul_(1.5)


@both_layouts
@pytest.mark.parametrize("shape", [(64, 8), (3, 13, 7, 7), (16, 16, 56, 56)], ids=str)
@pytest.mark.parametrize("first", [1000, 0], ids=["even", "an outlier first"])
def test_the_variance_survives_a_mean_1000_times_the_spread(make, shape, channels_last, first):
    inputs = make(shape, True, channels_last, torch.float32, None)
    inputs = inputs._replace(residual=None, norm=inputs.norm._replace(momentum=1.0))
    inputs.x.normal_(1000, 1)
    inputs.x[(0, slice(None), *[0] * (len(shape) - 2))] = first
    x, exact = inputs.x.requires_grad_(), inputs.map(lambda each: each.detach().double())
    result, expected = (
        implementations.ours(None, inputs),
        F.batch_norm(exact.x.requires_grad_(), *exact.norm),
    )
    assert_close(inputs.norm.running_mean.double(), exact.norm.running_mean, rtol=1e-5, atol=0)
    assert_close(inputs.norm.running_var.double(), exact.norm.running_var, rtol=2e-3, atol=0)
    assert_close(result.double(), expected, rtol=2e-3, atol=1e-2)
    grad = torch.randn_like(x)
    ours, peers = (
        torch.autograd.grad(result, x, grad),
        torch.autograd.grad(expected, exact.x, grad.double()),
    )
    assert_close(ours[0].double(), peers[0], rtol=2e-3, atol=1e-2)


@both_layouts
def test_squares_beyond_fp16s_range(make, channels_last):
    inputs = make((3, 24, 6, 8), True, channels_last, torch.float16)
    inputs.x.mul_(2000)
    check_forward(None, inputs)


@both_modes
@both_layouts
@pytest.mark.parametrize("view", VIEWS)
def test_views(make, view, training, channels_last):
    inputs = make((3, 16, 5, 8), training, channels_last)
    for name in ("x", "residual"):
        check(
            inputs.having(**{name: VIEWS[view](getattr(inputs, name))}), f"{name} is {view}", False
        )

    leaves = {name: each.requires_grad_() for name, each in inputs.differentiable().items()}
    inputs = inputs._replace(activation="silu")
    grad = VIEWS[view](oracle.make_upstream(None, inputs))
    found = torch.autograd.grad(implementations.ours(None, inputs), [*leaves.values()], grad)
    named = dict(zip(leaves, found, strict=True))
    oracle.assert_gradients(named, None, inputs, grad, f"grad is {view}", rule=False)


@both_modes
@both_layouts
def test_the_gradient_of_a_sum(make, training, channels_last):
    inputs = make((3, 16, 5, 8), training, channels_last, activation="silu")
    leaves = {name: each.requires_grad_() for name, each in inputs.differentiable().items()}
    implementations.ours(None, inputs).sum().backward()
    found = {name: each.grad for name, each in leaves.items()}
    oracle.assert_gradients(found, None, inputs, torch.ones_like(inputs.x), rule=False)


@both_modes
@pytest.mark.parametrize("view", ["at an odd element", "every other column"])
def test_vectors_that_are_views(make, training, view):
    inputs = make((3, 16, 5, 8), training)
    norm = Norm(*map(VIEWS[view], inputs.norm[:4]), *inputs.norm[4:])
    check(inputs._replace(norm=norm), view)
    for vector in norm[:2]:
        assert (~vector._base.isnan()).sum() == vector.numel(), "written between its elements"


@both_modes
@both_layouts
def test_dimensions_of_size_one_with_any_strides(make, training, channels_last):
    shapes = [(1, 16, 1, 9), (1, 16, 9, 1), (9, 16, 1, 1), (3, 1, 4, 4)]
    for shape, stride in itertools.product(shapes, (0, 1, 3, 1 << 33)):
        inputs = make(shape, training, channels_last)
        check(inputs.map(lambda each, stride=stride: with_idle_strides(each, stride)), rule=False)


@both_modes
@both_layouts
@pytest.mark.parametrize("shape", [(5, 8), (2, 8, 3, 4), (2, 8, 3, 4, 5)], ids=str)
def test_results_have_pytorchs_strides(make, shape, training, channels_last):
    inputs = make(shape, training, channels_last, torch.float32)
    expected = significant_strides(F.batch_norm(inputs.x, *inputs.norm))
    assert significant_strides(implementations.ours(None, inputs)) == expected
    assert significant_strides(check_gradients(None, inputs)["x"]) == expected


@both_modes
@both_layouts
@pytest.mark.parametrize("shape", [(0, 8, 3, 3), (2, 0, 3, 3), (2, 8, 0, 3), (0, 8)], ids=str)
def test_empty_dimensions(make, shape, training, channels_last):
    inputs = make(shape, training, channels_last)
    before = [each.clone() for each in inputs.norm[:2]]
    leaves = [each.requires_grad_() for each in inputs.differentiable().values()]
    result = implementations.ours(None, inputs)
    assert result.shape == shape
    assert_close(inputs.norm[:2], before, rtol=0, atol=0)
    assert_close(torch.autograd.grad(result.sum(), leaves), [*map(torch.zeros_like, leaves)])


@both_modes
@both_layouts
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_non_finite_values_stay_and_do_not_spread(make, training, channels_last, activation):
    """In training they reach their whole channel, as in PyTorch."""
    inputs = make((3, 16, 5, 8), training, channels_last, activation=activation)
    inputs.x[0, 3, 0, 0], inputs.x[2, 8, 4, 7] = torch.nan, torch.inf
    inputs.norm.weight.abs_()
    inputs.residual[1, 15, 2, 2] = torch.nan
    exact = inputs.map(lambda each: each.double().cpu())
    result, expected = implementations.ours(None, inputs), implementations.pytorchs(None, exact)
    for ours, peers in zip((result, *inputs.norm[:2]), (expected, *exact.norm[:2]), strict=True):
        assert torch.equal(ours.isfinite().cpu(), peers.isfinite())


@pytest.mark.parametrize("training", [False, True])
def test_more_than_five_dimensions(device, training):
    x, residual = torch.randn(2, 2, 3, 2, 3, 4, 5, dtype=torch.float64, device=device)
    statistics = torch.rand(2, 3, dtype=torch.float64, device=device) + 0.5

    def outcome(function):
        leaves, running = [each.clone().requires_grad_() for each in (x, residual)], statistics + 0
        result = function(*leaves, *running)
        return result, torch.autograd.grad(result.square().sum(), leaves), running

    torch.testing.assert_close(
        outcome(lambda x, r, *s: ck.batch_norm(x, *s, training=training, residual=r)),
        outcome(lambda x, r, *s: torch.nn.functional.batch_norm(x, *s, training=training) + r),
    )
