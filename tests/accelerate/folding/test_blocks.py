"""An accelerated block gives what the model's own gives, however the model calls it."""

import copy
import inspect
import itertools
import weakref
from collections import Counter

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import cudakern as ck
from cudakern.acceleration.folding import Accelerated, PairTrack, overwrite
from cudakern.bench.accuracy import judge
from cudakern.bench.pairwise.models import randomised
from cudakern.dispatch.operator import Operator
from tests.accelerate.folding.blocks import (
    BLOCKS,
    TRUNKS,
    as_tuple,
    assert_all_same,
    both_forms,
    copies,
    each_block,
    tensors,
)
from tests.accelerate.folding.models import assert_same
from tests.fixtures.recorder import Recorder

pytestmark = [
    pytest.mark.usefixtures("untuned"),
    pytest.mark.filterwarnings("ignore:Using a non-tuple sequence"),  # ESMFold's indexing
    pytest.mark.filterwarnings("ignore:.*(CUDA is not available|In CUDA autocast)"),
]


def seeded(module, inputs, **flags):
    """Its results, and then the next random numbers."""
    torch.manual_seed(1)
    results = as_tuple(module(*inputs, **flags))
    return *results, torch.randn(4, device=results[0].device)


@each_block()
@torch.no_grad()
def test_every_combination_of_flags(block, device):
    (before, after), inputs = both_forms(block, device), tensors(block, device)
    assert sum(isinstance(each, PairTrack) for each in after.modules()) == 1
    for flags in block.calls:
        expected = seeded(before, copies(inputs), **flags)
        for kernel in ({}, *block.kernels):
            assert_all_same(seeded(after, copies(inputs), **flags, **kernel), expected, flags)


@each_block()
@torch.inference_mode()
def test_only_inputs_that_the_model_writes_are_written(block, device):
    """The block's own code runs around accelerated layers, which take any flag."""
    (before, after), inputs = both_forms(block, device), tensors(block, device)
    ck.accelerate(before, only="folding")
    for each in before.modules():
        if isinstance(each, PairTrack):
            each.__class__ = each._original
    for flags, kernel in itertools.product(block.calls, ({}, *block.kernels[:1])):
        ours, theirs = copies(inputs), copies(inputs)
        found, expected = after(*ours, **flags, **kernel), before(*theirs, **flags, **kernel)
        assert_all_same(found, expected)
        for given, our, their in zip(inputs, ours, theirs, strict=True):
            if given is not None and torch.equal(their, given):
                assert torch.equal(our, given), (flags, kernel)
            elif given is not None:
                assert any(each.data_ptr() == our.data_ptr() for each in as_tuple(found))


@each_block()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.inference_mode()
def test_autocast_keeps_the_models_dtypes_and_accuracy(block, dtype, device):
    (before, after), inputs = both_forms(block, device), tensors(block, device, 17, dtype)
    wide = [x.float() if x is not None and x.dtype == dtype else x for x in inputs]
    for flags in block.calls:
        truths = as_tuple(before(*copies(wide), **flags))
        with torch.autocast(device, torch.bfloat16):
            found, expected = (as_tuple(x(*copies(inputs), **flags)) for x in (after, before))
        for ours, theirs, truth in zip(found, expected, truths, strict=True):
            assert ours.dtype == theirs.dtype, flags
            verdict = judge(ours, theirs, truth.double())
            assert truth.any() and verdict.error <= 2 * verdict.peer_error + 1e-6, (flags, verdict)


@each_block("like-boltz", "like-protenix", "boltz2", "protenix", "openfold3", "esmfold2")
@torch.no_grad()
def test_only_our_ops_read_the_pair_tensor(block):
    """But for the adds of the MSA's outer product, and of a masked transition."""
    if "m" in block.inputs.replace("_", " ").split():
        pytest.skip("the MSA's layers read it too")
    (_, after), inputs = both_forms(block), tensors(block, "cpu")
    flags = {"_mask_trans": False} if "_mask_trans" in block.calls[0] else {}
    with torch.autocast("cpu", torch.bfloat16), Recorder() as recorder:
        after(*inputs, **flags)
    passes = Counter(
        op.name()
        for op, (x, *_) in ((op, args or [None]) for op, args in recorder.calls)
        if isinstance(x, torch.Tensor) and x.shape[-3:] == (13, 13, block.width) and not op.is_view
    )
    del passes["aten::new_empty"]
    assert passes["cudakern::trimul"] == 2 * passes["cudakern::transition"] > 0
    assert all(name.startswith("cudakern::") for name in passes), passes


@each_block("like-boltz", "like-protenix", "boltz", "protenix", "openfold3")
@torch.no_grad()
def test_no_residual_add_is_left_on_the_single_track(block):
    if "s" not in block.inputs.split() or block is BLOCKS["boltz1-pairs-only"]:
        pytest.skip("it has no single track")
    (_, after), inputs = both_forms(block), tensors(block, "cpu")
    with Recorder() as recorder:
        after(*inputs)
    names = {op.name() for op, _ in recorder.calls}
    assert "cudakern::pair_bias" in names and not any("aten::add" in name for name in names), names


@each_block("like", "boltz2-template", "protenix", "openfold3-fused", "esmfold2")
@torch.no_grad()
def test_at_most_two_new_pair_tensors_live_at_once(block, monkeypatch):
    """One, if the result may stay in the caller's."""
    if {"m_by_residue", "templates"} & {*block.inputs.split()}:
        pytest.skip("it also holds an MSA's update, or the other templates' results")
    (_, after), inputs = both_forms(block), tensors(block, "cpu")
    live, counts, call = weakref.WeakValueDictionary(), [], Operator.call

    def counted(self, *arguments):
        result = call(self, *arguments)
        is_new = inspect.currentframe().f_back.f_code.co_name not in ("call_in_place", "call_into")
        if is_new and result.shape[-3:] == (13, 13, block.width):
            live[id(result)] = result
            counts.append(len(live))
        return result

    monkeypatch.setattr(Operator, "call", counted)
    for flags in block.calls:
        counts.clear()
        after(*inputs, **flags)
        assert max(counts) == (1 if flags.get("inplace_safe") else 2), flags


@pytest.mark.gpu
@each_block("like-boltz", "like-protenix")
@torch.inference_mode()
def test_peak_memory(block):
    (_, after), inputs = both_forms(block, "cuda"), tensors(block, "cuda", 512)
    z = inputs[1]
    with torch.autocast("cuda", torch.bfloat16):
        after(*inputs)
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        after(*inputs)
    # Two results, and a workspace of two bf16 tensors.
    assert torch.cuda.max_memory_allocated() - held < 3.2 * z.nbytes


@each_block("like")
@torch.no_grad()
def test_a_shortage_of_memory(block, monkeypatch, device):
    (before, after), inputs = both_forms(block, device), tensors(block, device)
    update, modes = overwrite.update, []

    def short(*arguments, inplace=False):
        modes.append(inplace)
        if not inplace:
            raise torch.OutOfMemoryError
        return update(*arguments, inplace=True)

    monkeypatch.setattr(overwrite, "update", short)
    for flags in block.calls:
        given = copies(inputs)
        assert_all_same(after(*given, **flags), before(*copies(inputs), **flags))
        if not flags.get("inplace_safe"):
            assert all(x is None or torch.equal(x, y) for x, y in zip(given, inputs, strict=True))
    assert modes[:3] == [False, True, True] and all(modes[1:])


@each_block()
@pytest.mark.parametrize("training", [False, True])
def test_gradients(block, training, device):
    """In training, with the model's own dropout masks."""
    forms, inputs = both_forms(block, device), tensors(block, device, 9)
    leaves = [x.requires_grad_() for x in inputs if x is not None and x.shape[-1] > 9]

    def unpadded(x):
        """As a loss reads them. A wholly masked row has no gradient in our logits."""
        return x[tuple(slice(5 if size == 9 else None) for size in x.shape)]

    def gradients(module):
        torch.manual_seed(1)
        results = as_tuple(checkpoint(module.train(training), *inputs, use_reentrant=False))
        loss = sum(
            (each * torch.randn(each.shape).to(device)).sum() for each in map(unpadded, results)
        )
        found = torch.autograd.grad(loss, [*leaves, *module.parameters()])
        return (
            *results,
            *found[: len(leaves)],
            torch.cat([x.flatten() for x in found[len(leaves) :]]),
        )

    expected = gradients(forms[0])
    for result, wanted in zip(gradients(forms[1]), expected, strict=True):
        assert wanted.any() and (result - wanted).norm() <= 1e-3 * wanted.norm()


@each_block(
    "like-boltz", "like-protenix", "like-openfold3", "boltz2-post", "protenix-t", "openfold3-f"
)
@pytest.mark.parametrize("training", [False, True])
def test_with_gradients_the_block_is_still_ours(block, training):
    """No pass over a pair tensor is left to PyTorch, not even dropout's."""
    (_, after), inputs = both_forms(block), tensors(block, "cpu")
    with Recorder() as recorder:
        after.train(training)(*inputs)
    shape = 13, 13, block.width
    passes = Counter(
        op.name()
        for op, args in recorder.calls
        if args and getattr(args[0], "shape", ())[-3:] == shape and not op.is_view
        if op.name().startswith("aten::") and not op.name().startswith("aten::new_")
    )
    assert recorder.calls and not passes


@each_block("like", "esm")
@torch.no_grad()
def test_dropout_that_alone_is_in_training(block):
    forms, inputs = both_forms(block), tensors(block, "cpu")
    for each in itertools.chain(*(form.modules() for form in forms)):
        each.training = isinstance(each, torch.nn.Dropout)
    assert_all_same(seeded(forms[1], inputs), seeded(forms[0], inputs))


@each_block()
@torch.no_grad()
def test_with_its_linear_layers_converted_too(block, device):
    (before, after), inputs = both_forms(block, device, None), tensors(block, device)
    assert sum(isinstance(each, PairTrack) for each in after.modules()) == 1
    with Recorder() as recorder:
        found = after(*inputs)
    assert_all_same(found, before(*inputs))
    residuals = [args[-2] for op, args in recorder.calls if op.name() == "cudakern::trimul"]
    assert residuals and all(residuals)


@each_block("like", "esm")
def test_only_trimul_keeps_its_meaning(block):
    _, after = both_forms(block, only="trimul")
    names = [name for name, each in after.named_modules() if isinstance(each, Accelerated)]
    assert names == ["tri_mul_out", "tri_mul_in"]


@torch.no_grad()
def test_a_mask_that_widens_or_broadcasts_z(device):
    block = BLOCKS["like-openfold"]
    (before, after), (z, mask) = both_forms(block, device), tensors(block, device)
    assert_same(after(z[:1], mask), before(z[:1], mask))
    assert_same(after(z, mask[:1]), before(z, mask[:1]))
    found, expected = after(z.bfloat16(), mask), before(z.bfloat16(), mask)
    assert found.dtype == expected.dtype and (found - expected).norm() < 0.03 * expected.norm()


class InFloat64(torch.overrides.TorchFunctionMode):
    """The models' casts to fp32 give float64 within it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_cast = function is torch.Tensor.to and kwargs.get("dtype") is torch.float32
        if is_cast or function is torch.Tensor.float:
            return args[0].double()
        return function(*args, **kwargs)


def _through(blocks, inputs, **flags):
    inputs = copies(inputs)
    for block in blocks:
        results = as_tuple(block(*inputs, **flags))
        inputs[: len(results)] = results
    return results


_OWN_SETTINGS = {  # the inputs' dtype, autocast, the precision of fp32 products, and flags
    "boltz2": (torch.float32, True, "highest", {}),
    "boltz1": (torch.float32, False, "highest", {}),
    "protenix": (torch.bfloat16, True, "high", {"inplace_safe": True}),
    "openfold3": (torch.float32, False, "high", {"inplace_safe": True}),
    "esmfold": (torch.float32, False, "highest", {}),
    "esmfold2": (torch.bfloat16, True, "highest", {}),
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if "esm" in x else pytest.mark.models) for x in _OWN_SETTINGS]
)
@torch.no_grad()
def test_the_error_after_48_blocks(name, device="cuda"):
    block, (dtype, autocast, precision, flags) = TRUNKS[name], _OWN_SETTINGS[name]
    first = block.build().to(device)
    before = randomised(torch.nn.ModuleList(copy.deepcopy(first) for _ in range(48)))
    after = ck.accelerate(copy.deepcopy(before), only="folding")
    inputs = tensors(block, device, 24, dtype)
    if "mask" in block.inputs.split():  # a wholly masked row is a mean only where fp32 rounds
        inputs[2:] = [torch.ones_like(each) for each in inputs[2:]]
    wide = [x.double() if x is not None and x.is_floating_point() else x for x in inputs]
    exact = copy.deepcopy(before).double()
    with InFloat64():
        truths = _through(exact, wide)
    torch.set_float32_matmul_precision(precision)
    try:
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            found, expected = (_through(each, inputs, **flags) for each in (after, before))
    finally:
        torch.set_float32_matmul_precision("highest")
    for ours, theirs, truth in zip(found, expected, truths, strict=True):
        verdict = judge(ours, theirs, truth)
        assert truth.any() and verdict.error <= 2 * verdict.peer_error < 0.5, verdict
