"""What the conv family's variants accept and plan for an H100, tested without a GPU."""

import contextlib

import pytest
import torch

import cudakern as ck
from cudakern import native
from cudakern.bench.conv.cases import case
from cudakern.dispatch.explain import query_of_call
from cudakern.selection import selector, settings
from cudakern.selection.choice import Choice
from tests.conv.paths import PATHS, SETTINGS
from tests.fixtures.cudnn_flags import conv_tf32
from tests.fixtures.variants import WGMMA, needs_wgmma, sm80

FORWARD, GRADIENT = "conv_wgmma_sm90_bf16_128x128_pingpong", "conv_wgrad_sm90_bf16_128x128_coop"
SM80 = {
    kernel: [each for each in sm80("conv2d") if f"_{kernel}_sm80_bf16" in each]
    for kernel in ("mma", "wgrad", "grouped")
}


def asked(question, text):
    layer = case(f"conv:{text}")
    with layer.global_state("cuda"):
        return layer.ask(question, layer.make_inputs("meta"))


def plan(text, choice):
    query = asked(query_of_call, text)
    return selector.planned(query, settings.current(), False, Choice.parse(choice), "").plan


def test_the_gpu_tests_reach_every_variant_and_every_kind_of_argument():
    variants, arguments = set(), set()
    with conv_tf32(True):
        for dtype in SETTINGS.values():
            for path in PATHS.values():
                for choice in path.at(dtype).choices(path.at(dtype).inputs("meta")):
                    variants.add(choice.variant)
                    kernel = "_".join(choice.variant.split("_")[1:3])
                    arguments |= {(kernel, *each) for each in choice[1]}
    assert variants == {variant.name for variant in ck.variants("conv2d")}
    shared = [("fold", 1), ("fold", 2), ("split", 2)]
    wanted = {"mma_sm80": shared, "wgrad_sm80": shared}
    if WGMMA:
        hoppers = [*shared, ("width", 32), ("cluster_m", 2), ("cluster_n", 2)]
        wanted |= {"wgmma_sm90": [*hoppers, ("halo", 1)], "wgrad_sm90": hoppers}
    assert {(kernel, *each) for kernel in wanted for each in wanted[kernel]} <= arguments


@pytest.mark.parametrize("name", PATHS)
def test_all_that_the_sm80_variants_offer_on_the_gpu_tests_paths_can_be_planned(name):
    path = PATHS[name]
    query = query_of_call(*path.call(path.inputs("meta")))
    offered = [each for _, each in query.ranking if "_sm80_" in each.variant]
    general = {each.variant for each in offered if "_grouped_" not in each.variant}
    assert general == {*SM80["wgrad" if path.epilogue is None else "mma"]}
    for choice in offered:
        selector.planned(query, settings.current(), False, choice, "")


@needs_wgmma
@pytest.mark.parametrize(
    ("text", "kernel"),
    [
        ("64x56x56,64,3", "wgmma"),
        ("64x56x56,64,3,fp16,nchw,bn,relu", "wgmma"),
        ("64x56x56,64,3,tf32,dgrad", "wgmma"),
        ("64x56x56,64,3,tf32,wgrad", "wgrad"),
        ("64x56x56,61/67,3,s2,dgrad", "wgmma"),
        ("64x56x56,128,3,g32,wgrad", "wgrad"),
        ("64x224x224,3/768,32,s32", "wgmma"),
        ("8x40000,64,3,d512", "wgmma"),
        ("64x56x56,96,7,dw", "depthwise"),
        ("64x56x56,96,3,s2,dw,dgrad", "depthwise"),
        ("64x56x56,64,3,fp32", "tile"),
        ("64x56x56,96,9,dw,fp32", "stencil"),
    ],
)
def test_the_models_favourite_kind_of_kernel(text, kernel):
    if native.build().starter and (kernel == "depthwise" or "tf32,dgrad" in text):
        pytest.skip("the starter set has no such variant")
    assert asked(ck.explain, text).chosen.split("_")[1] == kernel


@pytest.mark.parametrize(
    ("text", "is_exact"),
    [
        *(
            (f"{layer}{suffix}", is_exact)
            for layer, is_exact in [
                ("8x64x64,3,11,dw", True),
                ("8x64x64,64,3,d2,dw", True),
                ("8x64x64,32/64,3,g32", True),
                ("8x1000,512,31,dw", True),
                ("8x64x64,1/64,3", True),
                ("8x64x64,1/64,1,nchw", True),
                ("8x64x64,64,4,s2,dw,transposed", True),
                ("8x64x64,2/64,3", False),
                ("8x64x64,64,3,g32", False),
            ]
            for suffix in ("", ",dgrad", ",wgrad")
        ),
        ("8x64x64,1/64,4,s2,transposed", True),
        ("8x64x64,64/1,3", False),
    ],
)
def test_fp32_is_not_rounded_where_a_group_has_one_input_channel(text, is_exact):
    query = asked(query_of_call, f"{text},tf32")
    kernels = {choice.variant.split("_")[1] for _, choice in query.ranking}
    assert query.traits["dtype"] == ("float32" if is_exact else "tf32")
    assert kernels.isdisjoint({"wgmma", "mma", "wgrad", "matmul"}) or not is_exact


@needs_wgmma
def test_few_channels_are_folded():
    assert asked(ck.explain, "64x224x224,3/64,7,s2").arguments["fold"] == 1
    assert asked(ck.explain, "64x224x224,3/768,16,s16").arguments["fold"] == 2


@pytest.mark.parametrize("suffix", ["", ",dgrad", ",s2,dgrad", ",evalbn,residual,gelu"])
@needs_wgmma
def test_channels_last_needs_no_copies(suffix):
    assert plan(f"8x28x28,128,3{suffix}", f"{FORWARD} width=128").workspace_bytes == 0


@needs_wgmma
def test_nchw_copies_the_input_the_filter_and_the_output():
    image, weight = 8 * 28 * 28 * 128 * 2, 128 * 128 * 9 * 2
    assert plan("8x28x28,128,3,nchw", FORWARD).workspace_bytes == 2 * image + weight


@needs_wgmma
def test_in_training_the_norm_is_a_part_that_takes_the_gathered_statistics():
    (part,) = asked(ck.explain, "8x28x28,128,3,bn").parts
    assert part.chosen == "batch_norm_sweep"
    tiles = 8 * 28 * 28 // 128
    assert plan("8x28x28,128,3,bn", FORWARD).workspace_bytes == tiles * 128 * 16


@pytest.mark.parametrize(
    ("text", "choice", "reason"),
    [
        ("2x9x9,64,3", f"{FORWARD} width=48", "32, 64 or 128"),
        ("2x9x9,64,3", f"{FORWARD} cluster_m=2 cluster_n=2", "no 2 x 2"),
        ("2x9x9,64,3", f"{FORWARD} width=128 split=10", "cannot split"),
        ("2x9x9,64,3", f"{FORWARD} halo=1 split=2", "cannot split"),
        ("2x9x9,64,3", f"{FORWARD} swap=1", "no argument swap"),
        ("2x9x9,64,3,s2", f"{FORWARD} halo=1", "stride 1"),
        ("2x9x9,64,1", f"{FORWARD} halo=1", "row of taps"),
        ("2x9x9,64,3,g2", f"{FORWARD} fold=1", "cannot fold"),
        ("2x99x99,64,31", f"{FORWARD} halo=1 width=128", "no room"),
        ("2x99x99,64,3,s9", FORWARD, "strides up to 8"),
        ("2x9x40x40,64,3,d20", FORWARD, "under 16 pixels"),
        ("2x9x9,64,3,fp16", FORWARD, "takes bfloat16"),
        ("2x9x9,64,3,wgrad", FORWARD, "does not compute"),
        ("2x9x9,64,3,wgrad", f"{GRADIENT} halo=1 width=128", "one row of taps"),
        ("2x9x9,64,3,fp32,wgrad", GRADIENT, "TF32"),
        ("40000x256x256,8,1", FORWARD, "2\\^31"),
    ],
)
@needs_wgmma
def test_refusals_say_why(text, choice, reason):
    with pytest.raises(native.core.Refusal, match=reason):
        plan(text, choice)


@pytest.mark.parametrize(
    ("text", "kernel", "arguments", "reason"),
    [
        ("2x9x9,64,3", "mma", "split=100", "cannot split K"),
        ("2x9x9,64,3,s2,dgrad", "mma", "split=2", "cannot split phases"),
        ("2x9x9,64,3", "mma", "halo=1", "no argument halo"),
        ("2x9x9,64,3,g2", "mma", "fold=1", "cannot fold"),
        ("2x9x9,64,3,fp16", "mma", "", "takes bfloat16"),
        ("2x9x9,64,3,wgrad", "mma", "", "does not compute"),
        ("40000x256x256,8,1", "mma", "", "2\\^31"),
        ("1x1100x1100x1100,8,3", "mma", "", "coordinates to fit in 32 bits"),
        ("2000x256x256,512/8,1", "mma", "", "under 64 GiB"),
        ("2x9x9,64,3", "wgrad", "", "only the weight's gradient"),
        ("2x9x9,64,3,wgrad", "wgrad", "split=100", "cannot split K"),
        ("2x9x9,64,3,fp32,wgrad", "wgrad", "", "TF32"),
    ],
)
def test_the_sm80_variants_refusals_say_why(text, kernel, arguments, reason):
    with pytest.raises(native.core.Refusal, match=reason):
        plan(text, f"{SM80[kernel][0]} {arguments}".strip())


@pytest.mark.parametrize("suffix", [",evalbn,residual,gelu", ",s2,dgrad"])
def test_the_sm80_variants_copy_nothing_even_a_transposed_filter(suffix):
    assert plan(f"8x28x28,128,3{suffix}", SM80["mma"][0]).workspace_bytes == 0


@pytest.mark.skipif(not SM80["grouped"], reason="needs every variant")
@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("2x9x9,64,3,g8", "groups of 16"),
        ("2x9x9,64/128,3,g4", "groups of 16"),
        ("2x9x9,64,5,g4", "3 x 3"),
        ("2x9x9,64,3,d2,g4", "not dilated"),
        ("2x9x9,64,3,g4,wgrad", "another pass"),
        ("2x9x9,64,3,s2,g4,dgrad", "another pass"),
        ("2x9x9,64,3,p4,g4", "no larger than its input"),
        ("2x9x300,64,3,g4", "shorter rows"),
    ],
)
def test_the_grouped_variants_refusals_say_why(text, reason):
    with pytest.raises(native.core.Refusal, match=reason):
        plan(text, "conv_grouped_sm80_bf16_64x16")


@pytest.mark.parametrize("text", ["2x33x35,24/40,3", "2x33x35,3/40,5,s2,wgrad", "2x9x9,16,3,dw"])
def test_any_arguments_are_planned_or_refused(text):
    """They may come from a file."""
    generator, planned = torch.Generator().manual_seed(0), 0
    for _, (variant, arguments) in asked(query_of_call, text).ranking:
        for name, _ in arguments:
            value = int(2 ** (torch.rand((), generator=generator) * 11)) - 1
            with contextlib.suppress(native.core.Refusal):
                plan(text, str(Choice.of(variant, dict(arguments) | {name: value})))
                planned += 1
    assert planned


@pytest.mark.parametrize(
    ("suffix", "sizes"),
    [
        (",bias,residual,gelu", (1568, 96, 64)),
        (",dgrad", (1568, 64, 96)),
        (",tf32,wgrad", (96, 64, 1568)),
        (",tf32,nchw,bias,residual,gelu", (196, 96, 64)),
        (",tf32,nchw,dgrad", (196, 64, 96)),
        (",tf32,nchw,wgrad", (96, 64, 196)),
    ],
)
def test_one_tap_is_handed_to_the_matmul_family(suffix, sizes):
    query = asked(query_of_call, f"8x14x14,64/96,1{suffix}")
    found = selector.planned(query, settings.current(), False, Choice.parse("conv_matmul"), "")
    ((part, _),) = found.parts
    assert tuple(part.traits[name] for name in "mnk") == sizes


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("2x9x9,64,3", "one tap"),
        ("2x9x9,64,1,s2", "no stride"),
        ("2x9x9,64,1,p1", "or padding"),
        ("2x9x9,64,1,g2", "no groups"),
        ("2x9x9,64,1,fp32", "TF32"),
        ("2x9x9,64,1,nchw", "rows of channels"),
        ("2x9x9,64,1,bn", "no norm"),
        ("2x9x9,64,1,evalbn", "no norm"),
    ],
)
def test_what_is_not_a_plain_product_is_kept_from_the_matmul_family(text, reason):
    with pytest.raises(native.core.Refusal, match=reason):
        plan(text, "conv_matmul")
