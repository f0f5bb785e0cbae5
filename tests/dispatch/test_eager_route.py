"""The way from a call on CUDA tensors to its launches, with the GPU stood in for."""

import ctypes
import weakref
from array import array

import pytest
import torch

import cudakern as ck
from cudakern import compat, native
from cudakern.dispatch import checks, launch
from cudakern.dispatch.intercept import Intercept
from cudakern.dispatch.operator import OPERATORS
from cudakern.selection import selector

pytestmark = pytest.mark.usefixtures("untuned")


LAUNCH = getattr(native, "core", None) and native.core.Launch


def trimul(x, *weights, **options):
    names = ("p_in_weight", "g_in_weight", "p_out_weight", "g_out_weight")
    return ck.trimul(x, **dict(zip(names, weights, strict=True)), **options)


def self_attention(x, *weights):
    names = (f"{name}_weight" for name in ("q", "k", "v", "gate", "bias", "out"))
    return ck.triangle_self_attention(x, **dict(zip(names, weights, strict=True)))


def transition(x, up, gate, down):
    return ck.transition(x, up_weight=up, gate_weight=gate, down_weight=down)


def outer_product_mean(m, a, b, out):
    return ck.outer_product_mean(m, a_weight=a, b_weight=b, out_weight=out)


def averaging(m, z, *weights):
    names = (f"{name}_weight" for name in ("bias", "value", "gate", "out"))
    return ck.pair_weighted_averaging(m, z, **dict(zip(names, weights, strict=True)))


def norm(x, weight, bias):
    return ck.batch_norm(x, None, None, weight, bias, True, activation="relu")


CALLS = {
    "linear": (ck.linear, (24, 64), (32, 64), (32,)),
    "gated_linear": (ck.gated_linear, (24, 64), (128, 64)),
    "conv2d": (ck.conv2d, (2, 16, 9, 9), (24, 16, 3, 3), (24,)),
    "batch_norm": (norm, (2, 16, 9, 9), (16,), (16,)),
    "max_pool2d": (lambda x: ck.max_pool2d(x, 2), (2, 16, 8, 8)),
    "add": (ck.add, (24, 64), (64,)),
    "trimul": (trimul, (1, 9, 9, 64), (128, 64), (128, 64), (64, 64), (64, 64)),
    "triangle_attention": (ck.triangle_attention, *[(1, 3, 2, 9, 32)] * 3, (1, 1, 2, 9, 9)),
    "triangle_self_attention": (self_attention, (1, 9, 9, 64), *[(64, 64)] * 4, (2, 64), (64, 64)),
    "transition": (transition, (9, 9, 64), (128, 64), (128, 64), (64, 128)),
    "pair_bias": (ck.pair_bias, (9, 9, 64), (4, 64)),
}


def leaves(shapes):
    return [torch.ones(each, dtype=torch.bfloat16, requires_grad=True) for each in shapes]


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operators_record_has_its_schemas_names(name):
    operator = OPERATORS[name]
    names = tuple(each.name for each in compat.schema_of(operator.registered).arguments)
    assert operator.Arguments._fields == names


@pytest.mark.parametrize("name", CALLS)
def test_a_later_step_runs_the_same_plans_on_its_own_tensors(name, launches, monkeypatch):
    function, *shapes = CALLS[name]

    def step(inputs):
        launches.clear()
        result = function(*inputs)
        torch.autograd.grad(result, inputs, torch.ones_like(result))
        numbers = {each.data_ptr(): number for number, each in enumerate(inputs)}
        return [(plan, [*map(numbers.get, addresses)]) for plan, addresses in launches]

    inputs = [leaves(shapes) for _ in range(3)]
    first = step(inputs[0])
    assert 0 in first[0][1]
    monkeypatch.delattr(selector, "planned")
    assert step(inputs[1]) == step(inputs[2]) == first


@pytest.mark.parametrize("name", CALLS)
def test_tensors_are_saved_through_autograd(name, launches):
    """One that the context held itself would escape a checkpoint, and the version check."""
    function, *shapes = CALLS[name]
    node = function(*leaves(shapes)).grad_fn
    assert not any(isinstance(each, torch.Tensor) for each in node.application.values)


def test_a_misaligned_tensor_gets_a_plan_of_its_own(launches):
    memory, weight = torch.ones(2600, dtype=torch.bfloat16), torch.ones(24, 16, 3, 3).bfloat16()
    for first in (0, 1, 8):
        ck.conv2d(memory[first : first + 2592].view(2, 16, 9, 9), weight)
    aligned, misaligned, again = (plan for plan, _ in launches)
    assert aligned is again is not misaligned


def test_trimuls_backward_pass_frees_what_the_forward_pass_saved(launches):
    _, *shapes = CALLS["trimul"]
    planes, alive = [], []
    for _ in range(3):  # the third replays the second's launches
        result = trimul(*leaves(shapes))
        planes[:] = [weakref.ref(x.untyped_storage()) for x in result.grad_fn.saved_tensors[-3:]]
        with launch.noting(lambda *_: alive.append(sum(each() is not None for each in planes))):
            result.backward(torch.ones_like(result))
    assert alive == [3, 2, 1, 0] * 3


def test_one_tensor_given_twice_keeps_its_plan_apart_from_two(launches):
    a, b = torch.ones(2, 64, 64).bfloat16()
    pairs = [(a, a), (a, b), (b, b), (b, a)]
    for pair in pairs:
        ck.matmul(*pair)
    plans, addresses = zip(*launches, strict=True)
    assert plans[:2] == plans[2:]
    assert [each[:2] for each in addresses] == [[x.data_ptr() for x in pair] for pair in pairs]


def test_a_replayed_call_has_the_shape_of_its_input(launches):
    _, _, *weights = CALLS["trimul"]
    for _ in range(2):
        assert trimul(*leaves([(2, 3, 9, 9, 64), *weights])).shape == (2, 3, 9, 9, 64)


def test_out_skips_the_checks_until_it_overlaps_an_input(launches, monkeypatch):
    memory, b = torch.ones(3 * 64, 64).bfloat16(), torch.ones(64, 64).bfloat16()
    a, apart, across = memory[:64], memory[128:], memory[32:96]
    ck.matmul(a, b, out=apart)
    with monkeypatch.context() as patch:
        patch.delattr(checks, "out_tensor")
        version = apart._version
        assert ck.matmul(a, b, out=apart) is apart and apart._version == version + 1
    for out in (across, a):
        ck.matmul(a, b, out=out)
    written = [addresses[-1] for _, addresses in launches]
    assert written[:2] == [apart.data_ptr()] * 2
    assert not {across.data_ptr(), a.data_ptr()} & set(written)
    with pytest.raises(ValueError, match="out= has no gradient"):
        with torch.no_grad():
            ck.matmul(a, b.requires_grad_(), out=apart)
        ck.matmul(a, b, out=apart)


def test_an_inference_tensor_is_written_only_in_inference_mode(launches):
    ordinary = [torch.ones(8) for _ in range(3)]
    with torch.inference_mode():
        a, b, out = (each.clone() for each in ordinary)
        ck.add(*ordinary[:2], out=ordinary[2]), ck.add(a, b, out=out)
    with pytest.raises(RuntimeError, match="inference tensor"):
        ck.add(a, b, out=out)


def test_a_plan_for_adding_in_place_serves_no_partial_overlap(launches):
    memory, b = torch.ones(256), torch.ones(128)
    a, shifted = memory[:128], memory[64:192]
    for out in (a, a, shifted):
        ck.add(a, b, out=out)
    first, second, third = (addresses[-1] for _, addresses in launches)
    assert first == second == a.data_ptr() and third != shifted.data_ptr()


def test_in_place_skips_the_checks(launches, monkeypatch):
    _, *shapes = CALLS["trimul"]
    for _ in range(2):
        x, *weights = (each.detach() for each in leaves(shapes))
        assert trimul(x, *weights, inplace=True) is x
        assert launches[-1][1][0] == launches[-1][1][-1] == x.data_ptr() and x._version == 1
        monkeypatch.setattr(checks, "writable", None)


def test_each_launch_has_its_own_scalars(launches):
    x, seen = torch.ones(8), []

    def read(_, addresses, __):
        seen.append(array("d", ctypes.string_at(addresses[-2], 24))[-1])

    with launch.noting(read):
        for alpha in (2, 3.5):
            ck.add(x, x, alpha=alpha)
    assert seen == [2, 3.5] and launches[0][0] is launches[1][0]


def test_what_needs_the_dispatcher_does_not_take_an_ordinary_calls_plan(launches):
    class Subclass(torch.Tensor):
        pass

    x, weight = torch.ones(24, 64), torch.ones(32, 64)
    ck.linear(x, weight)
    assert type(ck.linear(x, weight.as_subclass(Subclass))) is Subclass
    ck.linear(x, weight._neg_view())
    assert launches[-1][1][1] != weight.data_ptr()  # the dispatcher made a negated copy
    with Intercept(lambda operator, _: operator.name):
        assert ck.linear(x, weight) == "linear"
    for bad in (weight.to_sparse(), torch.nested.nested_tensor([weight]), [weight]):
        with pytest.raises(TypeError, match="linear: weight is a"):
            ck.linear(x, bad)


def test_the_registered_ops_kernel_plans_once_for_a_subclass(launches):
    class Subclass(torch.Tensor):
        pass

    x, weight = torch.ones(24, 64), torch.ones(32, 64).as_subclass(Subclass)
    with torch._C.DisableTorchFunctionSubclass():
        for _ in range(2):
            launch.launch(OPERATORS["linear"], (x, weight, None))
    assert launches[0][0] is launches[1][0] and launches[1][1][1] == weight.data_ptr()


def test_a_call_plan_keeps_no_tensor_alive(launches):
    for _ in range(3):
        inputs = leaves(CALLS["conv2d"][1:])
        result = ck.conv2d(*inputs)
        made = [result, *torch.autograd.grad(result, inputs, torch.ones_like(result))]
        references = [weakref.ref(each) for each in (*inputs, *made)]
        del inputs, result, made
        assert not any(each() is not None for each in references)


def test_a_step_hands_its_plan_the_workspace_and_the_stream(launches, monkeypatch):
    """With the real step, all runs up to the core's refusal of a GPU that is only described."""
    streams, sizes, allocate = [], [], compat.empty_strided
    monkeypatch.setattr(native.core, "Launch", LAUNCH)
    monkeypatch.setattr(compat, "raw_stream", lambda _: launch.PER_THREAD_STREAM)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: streams.append(1))
    monkeypatch.setattr(compat, "empty_strided", lambda *a: sizes.append(a[0]) or allocate(*a))
    x = torch.ones(24, 65).bfloat16()  # its rows are packed in the workspace
    with pytest.raises(ValueError, match="planned for a described device"):
        ck.linear(x, x)
    assert sizes == [(24, 24), (launches[0][0].workspace_bytes,)] and streams == [1]
