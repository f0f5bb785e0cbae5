"""What each op is given on described Ampere, Ada and Hopper cards, by the cost model alone."""

import dataclasses
from functools import partial

import pytest
import torch

import cudakern as ck
from cudakern import native
from cudakern.bench.suites import SUITES, suite_for
from cudakern.dispatch.explain import query_of_call
from cudakern.selection import devices, selector
from cudakern.selection.query import Query
from cudakern.selection.registry import built_variants
from cudakern.selection.settings import Settings
from tests.fixtures.tensors import meta
from tests.fixtures.variants import needs_wgmma

pytestmark = pytest.mark.skipif(
    not ck.variants() or native.build().starter, reason="needs every variant"
)
every_card = pytest.mark.parametrize("card", ["A6000", "A100", "4090"])

# Each call, and what the name of its variant must hold.
CALLS = {
    "4096x4096x4096": "mma_sm80_bf16",
    "1x4096x4096,fp16": "mma_sm80_f16",
    "4095x4097x4099,tn": "mma_sm80_bf16",
    "4096x4096x1024,bias,residual,gelu": "mma_sm80_bf16",
    "4096x4096x1024,gated": "mma_sm80_bf16",
    "4096x4096x1024,int8": "mma_sm80_i8",
    "4096x4096x1024,nn,tf32": "mma_sm80_tf32",
    "4096x4096x1024,fp32": "matmul_tile",
    "1024x1024x1024,fp64": "matmul_tile",
    "scaled:4096x4096x1024,int8,bias": "mma_sm80_i8",
    "scaled:4096x4096x1024": "mma_sm80_fp8",
    "scaled:32x4096x4096,fast": "mma_sm80_fp8",
    "grouped:4096x1024x1024,g8": "mma_sm80_bf16",
    "grouped:4096x1024x1024,g8,dgrad": "mma_sm80_bf16",
    "grouped:4096x1024x1024,g8,wgrad": "mma_sm80_bf16",
    "quantize:4096x4096": "quantize_",
    "conv:8x40000,64,3,d512": "conv_mma_sm80_bf16",
    "conv:64x56x56,64,3,fp16,nchw,bn,relu": "conv_mma_sm80_f16",
    "conv:64x224x224,3/64,7,s2": "conv_mma_sm80_bf16",
    "conv:4x16x28x28,64,3": "conv_mma_sm80_bf16",
    "conv:64x28x28,64,4,s2,transposed": "conv_mma_sm80_bf16",
    "conv:64x56x56,61/67,3,s2,dgrad": "conv_mma_sm80_bf16",
    "conv:64x56x56,64,3,tf32": "conv_mma_sm80_tf32",
    "conv:64x56x56,128,3,g8,wgrad": "conv_wgrad_sm80_bf16",
    "conv:64x56x56,64,3,tf32,wgrad": "conv_wgrad_sm80_tf32",
    "conv:64x56x56,96,7,dw": "conv_depthwise",
    "conv:64x56x56,96,3,s2,dw,wgrad": "conv_depthwise",
    "conv:64x56x56,64,3,fp32": "conv_tile",
    "bn:128x7x8,512,train": "batch_norm_sweep",
    "pool:32x112x112,64,3,s2,p1": "max_pool_",
    "trimul:512": "trimul_mma_sm80_bf16",
    "trimul:301,64,incoming,fp16,bias": "trimul_mma_sm80_f16",
    "trimul:512,256,tf32": "trimul_mma_sm80_f16",
    "trimul:512,384/128": "trimul_mma_sm80_bf16",
    "trimul:2048,inplace": "trimul_mma_sm80_bf16",
    "trimul:256,fp32": "trimul_plain",
    "attention:384": "attention_mma_sm80",
    "attention:301,d24,strided,tf32": "attention_mma_sm80",
    "attention:64,d96": "attention_plain",
    "attention-layer:384,ending,autocast": "self_attention",
    "transition:384": "transition_mma_sm80_bf16",
    "transition:384,c64,tf32": "transition_mma_sm80_f16",
    "pair-bias:384": "projection_mma_sm80_bf16",
    "outer-product:384": "msa",
    "pair-averaging:384,d8,autocast": "msa",
}


@pytest.fixture(autouse=True)
def _built_for_all(built_as):
    """Planning is host code, so it is the same whichever GPUs the kernels were compiled for."""
    built_as(architectures=[(80, True)])


def query_of(case, card):
    with case.global_state("cuda"):
        return case.ask(partial(query_of_call, gpu=card), case.make_inputs("meta"))


def query_for(text, card):
    return query_of(*suite_for([text]).cases, card)


@pytest.mark.parametrize("card", ["H100", "A6000"])
def test_a_choice_that_fits_has_an_estimate_whichever_problem_it_was_made_for(card):
    queries = [query_for(text, card) for text in CALLS]
    for query in queries:
        ranked = {choice: estimate for estimate, choice in query.ranking}
        related = [other for other in queries if other.family is query.family]
        for choice in {choice for other in related for _, choice in other.ranking[::7]}:
            try:
                selector.planned(query, Settings(), False, choice, "")
            except native.core.Refusal:
                continue
            assert 0 <= query.estimate(choice) == ranked.get(choice, query.estimate(choice)) < 1e12


def test_the_calls_reach_every_family_with_a_public_function():
    reached = {query_for(text, "A6000").family.op for text in CALLS} | {"pointwise"}
    assert reached == {each.op for each in ck.variants()} - {
        x.op for x in ck.variants() if x.op.endswith("_grad")
    }


@every_card
@pytest.mark.parametrize("text", CALLS)
def test_each_call_gets_a_fitting_variant(text, card):
    query = query_for(text, card)
    selection = selector.select(query, Settings("off"))
    assert CALLS[text] in selection.choice.variant
    for part, chosen in selection.parts:
        if part.family.op == "matmul" and "_sm80_" in CALLS[text]:
            assert "_sm80_" in chosen.choice.variant
    for estimate, choice in query.ranking:
        variant = built_variants()[choice.variant]
        assert variant.architecture == "portable" and variant.shared_bytes <= 99 << 10
        assert estimate >= 0
        selector.planned(query, Settings("off"), False, choice, "")


@every_card
def test_each_pointwise_op_gets_a_variant(card):
    x, indices = meta(8, 64), meta(8, dtype=torch.int64)
    for explanation in (
        ck.explain(ck.add, x, x, gpu=card),
        ck.explain(ck.arange, 512, device="meta", gpu=card),
        ck.explain(ck.polynomial_activation, x, gpu=card),
        ck.explain(ck.mixup, x, indices, 0.3, indices, num_classes=10, gpu=card),
    ):
        assert explanation.chosen.startswith("pointwise_")


@needs_wgmma
@every_card
def test_hoppers_variants_say_why_they_refuse(card):
    for text in ("512x512x512", "conv:2x9x9,64,3", "trimul:64"):
        query = query_for(text, card)
        hoppers = [each for each in ck.variants(query.family.op) if each.architecture == "sm90"]
        assert hoppers and all("runs on sm90" in query.refusals[each.name] for each in hoppers)


def on_a_changed_a6000(text, **fields):
    query = query_for(text, "A6000")
    device = dataclasses.replace(devices.described("A6000"), **fields)
    return Query(query.family, query.problem, device)


def test_a_card_with_less_shared_memory_gets_the_tiles_that_fit():
    query = on_a_changed_a6000("4096x4096x4096", shared_bytes_per_block=64 << 10)
    offered = [built_variants()[choice.variant] for _, choice in query.ranking]
    assert "_sm80_" in offered[0].name and max(each.shared_bytes for each in offered) <= 64 << 10
    assert any("bytes of shared memory" in reason for reason in query.refusals.values())


@pytest.mark.parametrize(
    "text", ["256x256x65536,tn", "conv:1x7x7,2048/128,3", "conv:64x56x56,64,3,wgrad"]
)
def test_splits_follow_the_number_of_sms(text):
    def splits(sm_count):
        ranking = on_a_changed_a6000(text, sm_count=sm_count).ranking
        name = min(choice.variant for _, choice in ranking if "_sm80_" in choice.variant)
        return [dict(each.arguments)["split"] for _, each in ranking if each.variant == name]

    few, usual = splits(14), splits(84)
    assert 1 < few[0] < usual[0] and max(few) < max(usual)


@every_card
def test_a_product_that_fills_the_card_is_not_split(card):
    for text in ("8192x8192x8192", "conv:256x56x56,256,3"):
        assert dict(query_for(text, card).ranking[0].choice.arguments)["split"] == 1


@needs_wgmma
@pytest.mark.parametrize(
    "name",
    [x for x in SUITES if x.startswith(("gemm", "conv", "trimul", "attention", "transition"))],
)
def test_on_hopper_no_sm80_variant_goes_before_one_of_its_own(name):
    passed_over = []
    for case in (each for each in SUITES[name].cases if each.is_one_call):
        names = [choice.variant for _, choice in query_of(case, "H100").ranking]
        # Hopper has no counterpart to the variants for narrow groups.
        has_counterpart = "_sm80_" in names[0] and not names[0].startswith("conv_grouped")
        if has_counterpart and any("_sm90_" in each for each in names):
            passed_over.append(f"{case.label}: {names[0]}")
    assert not passed_over
