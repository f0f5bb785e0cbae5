"""Runs one launch of a case many times, while another stream competes for SMs and memory."""

import functools

import torch

from tests.fuzz import case, instrumentation
from tests.fuzz.draw import GUARD


def repeat(job, count):
    """The case's first launch with this variant must give the same bits each time."""
    (name, variant), done = job, []

    def on_launch(selection, *launch):
        if not done and any(
            each.variant == variant for each in instrumentation.choices_in(selection)
        ):
            done.append(_differing_runs(selection.plan, *launch, count))

    case.run(name, "cuda", on_launch)
    assert done, f"{variant} did not run"
    assert not done[0], f"{variant} gave other bits in {done[0]} of {count} runs"


def _differing_runs(plan, addresses, made, written, count):
    """Each run starts from what the `written` inputs hold now, and they are left with that."""
    # Autograd does not see changes through .data.
    written = [case.bits_of(each.data) for each in written]
    results = [case.bits_of(each.data) for each in made if each is not None] + written
    before = [each.clone() for each in written]
    workspace = torch.full((plan.workspace_bytes,), GUARD, dtype=torch.uint8, device="cuda")
    stream, (side, load) = torch.cuda.current_stream(), _load()

    def reset():
        for each in results:
            each.fill_(-1)
        for each, values in zip(written, before, strict=True):
            each.copy_(values)

    def run():
        reset()
        plan.run(addresses, workspace.data_ptr(), stream.cuda_stream)

    run()
    first = [each.clone() for each in results]
    differs = torch.zeros(count, len(results), dtype=torch.bool, device="cuda")
    for index in range(count):
        # It starts with the run, and lasts for a time that varies.
        side.wait_stream(stream)
        with torch.cuda.stream(side):
            load[index % len(load)]()
        run()
        for place, (each, expected) in enumerate(zip(results, first, strict=True)):
            torch.any((each != expected).flatten(), 0, out=differs[index, place])
    side.synchronize()
    reset()
    return differs.any(1).sum().item()


@functools.cache
def _load():
    """Products that hold some or all of the SMs, and a copy that flushes L2."""
    a, b = torch.zeros(2, 4096, 4096, dtype=torch.bfloat16, device="cuda")
    products = [functools.partial(torch.mm, a[:rows], b[:, :2048]) for rows in (512, 2048)]
    return torch.cuda.Stream(), [*products, a.clone]
