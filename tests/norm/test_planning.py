"""What the batch_norm variants accept and plan for an H100, tested without a GPU."""

import pytest
import torch

import cudakern as ck
from cudakern import native
from cudakern.dispatch.explain import query_of_call
from cudakern.selection.choice import Choice
from tests.fixtures.tensors import meta

CLUSTER = "batch_norm_cluster_sm90"

pytestmark = pytest.mark.skipif(
    CLUSTER not in [variant.name for variant in ck.variants()], reason=f"needs {CLUSTER}"
)


def query(shape, training=True, layout=torch.channels_last):
    x, vector = meta(*shape).to(memory_format=layout), torch.empty(shape[1], device="meta")
    return query_of_call(ck.batch_norm, x, vector, vector, training=training)


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_a_small_tensor_takes_one_launch_and_no_workspace(layout):
    small = query((128, 512, 7, 8), layout=layout)
    assert small.family.is_tuned(small.traits) and small.ranking[0].choice.variant == CLUSTER
    assert {small.plan(each).workspace_bytes for _, each in small.ranking if each.arguments} == {0}


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ((128, 256, 56, 56), {}, "fits in L2"),
        ((0, 8, 4, 4), {}, "fits in L2"),
        ((8, 8, 4, 4), {"training": False}, "adds up each channel"),
    ],
)
def test_other_passes_have_one_candidate_and_are_not_tuned(shape, options, reason):
    other = query(shape, **options)
    assert [choice.variant for _, choice in other.ranking] == ["batch_norm_sweep"]
    assert reason in other.refusals[CLUSTER] and not other.family.is_tuned(other.traits)


@pytest.mark.parametrize(
    ("arguments", "layout"),
    [
        ("threads=384", torch.channels_last),
        ("cluster=16", torch.channels_last),
        ("lanes=33", torch.channels_last),
        ("lanes=2", torch.contiguous_format),
    ],
)
def test_arguments_that_the_kernel_cannot_run(arguments, layout):
    with pytest.raises(native.core.Refusal, match="takes"):
        query((8, 64, 4, 4), layout=layout).plan(Choice.parse(f"{CLUSTER} {arguments}"))
