"""The models' in-place flags: who sees the result, what it costs, and a shortage of memory."""

import pytest
import torch

from cudakern.nn.folding import overwrite
from tests.nn.folding import stand_ins
from tests.nn.folding.models import IN_PLACE, assert_same, before_and_after, inputs
from tests.oracle import run_python

modes = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


def _layers(kind, device, c=32):
    return before_and_after(kind(c, c, False), device)


@pytest.fixture
def calls(monkeypatch):
    """The `inplace` of each call to the op. An ordinary one fails on a `z` over `calls.limit`."""

    class Calls(list):
        limit = float("inf")

    def update(z, *arguments, inplace=False):
        seen.append(inplace)
        if not inplace and z.nbytes > seen.limit:
            raise torch.OutOfMemoryError
        return op(z, *arguments, inplace=inplace)

    seen, op = Calls(), overwrite.update
    monkeypatch.setattr(overwrite, "update", update)
    return seen


@pytest.mark.skipif(not hasattr(torch._C, "_storage_Use_Count"), reason="this PyTorch cannot tell")
@modes
@pytest.mark.parametrize("kind", [stand_ins.OpenFold, stand_ins.Protenix])
def test_a_tensor_with_its_memory_to_itself_is_overwritten_with_no_copy(kind, mode, calls, device):
    before, after = _layers(kind, device)
    with mode():
        z, mask = inputs(32, device)
        expected, address = z + before(z, mask), z.data_ptr()
        assert after(z, mask, **IN_PLACE) is z
    assert_same(z, expected)
    assert z.data_ptr() != address and calls == [False]


@modes
def test_openfolds_template_stack_finds_the_result_in_its_slices(mode, device):
    before, after = _layers(stand_ins.OpenFold, device)
    with mode():
        templates, mask = inputs(32, device, (3,))
        expected = templates + before(templates, mask)
        for one, its_mask in zip(templates.split(1), mask.split(1), strict=True):
            after(one, its_mask, **IN_PLACE)
    assert_same(templates, expected)


@modes
def test_views_of_z_see_the_result_too(mode, device):
    before, after = _layers(stand_ins.OpenFold, device)
    with mode():
        z, mask = inputs(32, device)
        expected, row = z + before(z, mask), z[0, 3]
        after(z, mask, **IN_PLACE)
    assert_same(row, expected[0, 3])


@torch.no_grad()
def test_memory_that_others_hold_stays_where_it_is():
    before, after = _layers(stand_ins.OpenFold, "cpu")
    z, mask = inputs(32)
    expected = z + before(z, mask)
    for held in (torch.from_numpy(z.numpy().copy()), z.clone().share_memory_()):
        address = held.data_ptr()
        assert after(held, mask, **IN_PLACE).data_ptr() == address
        assert_same(held, expected)


@pytest.mark.parametrize("kind", [stand_ins.OpenFold3, stand_ins.Protenix])
@torch.no_grad()
def test_no_copy_is_made_for_callers_that_take_the_result(kind, device):
    before, after = _layers(kind, device)
    templates, mask = inputs(32, device, (2,))
    kept = templates.clone()
    assert_same(after(templates[1], mask[1], **IN_PLACE), (kept + before(kept, mask))[1])
    assert torch.equal(templates, kept)


@torch.no_grad()
def test_compiled_calls_overwrite_too(device):
    before, after = _layers(stand_ins.OpenFold, device)
    z, mask = inputs(32, device)
    expected = z + before(z, mask)
    torch.compiler.reset()
    torch.compile(after, backend="aot_eager", fullgraph=True)(z, mask, **IN_PLACE)
    assert_same(z, expected)


@torch.no_grad()
def test_a_shortage_is_remembered_for_a_while(calls, monkeypatch, device):
    monkeypatch.setattr(overwrite, "PATIENCE", 3)
    before, after = _layers(stand_ins.Protenix, device)
    calls.limit = inputs(32, n=12)[0].nbytes

    def run(n):
        z, mask = inputs(32, device, n=n)
        expected = z + before(z, mask)
        calls.clear()
        assert after(z, mask, **IN_PLACE) is z
        assert_same(z, expected)
        return list(calls)

    assert [run(n) for n in (13, 13, 12, 14)] == [[False, True], [True], [False], [True]]
    calls.limit = float("inf")
    assert [run(13), run(13)] == [[True], [False]]


@pytest.mark.gpu
def test_a_real_shortage():
    """In a new process, since the gaps that other tests leave in memory could hold the call."""
    run_python(f"import {__name__} as tests; tests.run_short_of_memory()")


@torch.no_grad()
def run_short_of_memory():
    _, after = _layers(stand_ins.Protenix, "cuda", 128)
    z, mask = inputs(128, "cuda", n=1024)
    z = z.bfloat16()
    expected = after(z.clone(), mask, **IN_PLACE).cpu()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 2.2 * z.nbytes
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        assert after(z, mask, **IN_PLACE) is z
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert overwrite.shortages
    assert (z.cpu() - expected).float().norm() < 0.01 * expected.float().norm()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [stand_ins.OpenFold, stand_ins.Protenix])
@torch.no_grad()
def test_a_graphs_input_keeps_its_address(kind):
    before, after = _layers(kind, "cuda")
    z, mask = inputs(32, "cuda")
    address, graph = z.data_ptr(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = after(z, mask, **IN_PLACE)
    expected = z.normal_() + before(z, mask)
    graph.replay()
    assert z.data_ptr() == address
    assert_same(result, expected)
