"""Every variant of the four ops, forced. A new variant is tested here without a new test."""

import pytest
import torch

import cudakern as ck
from cudakern.dispatch.explain import query_of_call
from tests.fixtures.calls import input_name
from tests.fixtures.variants import runs_here
from tests.pairwise.calls import random_call, without_extras
from tests.pairwise.oracle import CORE, LAYER, TRANSITION, check, run
from tests.pairwise.values import LOGITS, MASKS
from tests.pairwise.variants import VARIANTS, accepts, is_tiled, modes_of, sizes_for

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poisoned", "untuned")]

_OPTIONS = {
    LAYER: {"node": "ending", "transpose_bias": True, "residual": True},
    TRANSITION: {"gated": False, "activation": "relu", "residual": True, "masked": True},
}


def each_of(variants):
    return pytest.mark.parametrize("variant", variants, ids=lambda variant: variant.name)


@pytest.fixture
def modes(variant):
    if not runs_here(variant):
        pytest.skip("needs a Hopper GPU")
    found = modes_of(variant)
    assert found, "it accepts no call"
    return found


def call_for(variant, op, setting, n, is_ragged=False, **keywords):
    return random_call(op, "cuda", setting, n, **sizes_for(variant, op, is_ragged) | keywords)


def check_forced(name, call, note=""):
    with ck.force(name):
        check(call, f"{name} {note}")


@each_of(VARIANTS)
def test_full_and_ragged_tiles(variant, modes):
    for op, setting in modes:
        full = variant.tile[0] * 2 if op == CORE and is_tiled(variant) else 64
        check_forced(variant.name, without_extras(call_for(variant, op, setting, full)))
        odd = {"keys": 139, "rows": 7} if op == CORE else _OPTIONS.get(op, {})
        ragged = call_for(variant, op, setting, 37, True, **odd)
        if not accepts(variant, ragged):  # its width may be fixed, but not its N
            ragged = call_for(variant, op, setting, 37, **odd)
        check_forced(variant.name, ragged)


@each_of(VARIANTS)
def test_more_tiles_than_sms(variant, modes):
    """In its first and its last setting for each op."""
    for op, setting in {*dict(modes).items(), *dict(reversed(modes)).items()}:
        sizes = {"rows": 101, "heads": 4} if op == CORE else {}
        check_forced(variant.name, call_for(variant, op, setting, 203, batch=(), **sizes))


@each_of(ck.variants(CORE))
def test_logits_and_masks_that_a_shortcut_would_get_wrong(variant, modes):
    call = call_for(variant, *modes[0], 70, keys=300, rows=7, batch=())
    changed = {name: change(call) for name, change in LOGITS.items()}
    changed |= {name: call | {"mask": MASKS[name](call["mask"])} for name in [*MASKS][:9]}
    faults = []
    for name, each in changed.items():
        try:
            check_forced(variant.name, each, name)
        except AssertionError as fault:
            faults.append(str(fault))
    assert not faults, "\n".join(faults)


@each_of(VARIANTS)
def test_all_that_it_offers(variant, modes):
    call = call_for(variant, *modes[0], 70)
    offered = [x for _, x in run(call, query_of_call).ranking if x.variant == variant.name]
    for choice in offered or [variant.name]:  # it may serve only as a part
        check_forced(str(choice), call)


@each_of(ck.variants(LAYER))
@pytest.mark.parametrize("bands", [1, 2, 3, 7])
def test_each_number_of_bands(variant, bands):
    for node in ("starting", "ending"):
        call = random_call(LAYER, "cuda", n=141, node=node, residual=True)
        check_forced(f"{variant.name} bands={bands}", call)
        check_forced(f"{variant.name} bands={bands}", call | {"inplace": True})


@each_of(VARIANTS)
def test_a_chain_of_overlapped_launches_gives_the_same_bits(variant, modes):
    """Each call reads what the last wrote, and takes over its workspace while it still runs."""
    op, setting = modes[-1][0], dict(reversed(modes))[modes[-1][0]]
    call = call_for(variant, op, setting, 100, batch=())
    name = input_name(call)

    def chain(wait):
        x = call[name]
        torch.cuda._sleep(0 if wait else 5_000_000)  # lets the launches queue up
        for _ in range(6):
            with ck.force(variant.name):
                result = run(call | {name: x})
            x = result.to(x.dtype) if result.shape == x.shape else x
            if wait:
                torch.cuda.synchronize()
        return result

    expected = chain(wait=True)
    assert expected.isfinite().all() and expected.any()
    assert torch.equal(chain(wait=False), expected)
