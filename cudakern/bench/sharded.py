"""A rank's peak memory in a sharded call, beside that of the whole call on one GPU."""

import multiprocessing
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor

from cudakern.bench import accuracy, memory, parsing, training
from cudakern.bench.case import Case
from cudakern.bench.figures import largest, summary
from cudakern.bench.speed import Row
from cudakern.bench.suite import Suite

_RANKS = 2


def suite(subject: str, cases: Sequence[Case]) -> Suite:
    about = (
        f"peak memory of each of two ranks against the unsharded {subject}, in sizes of all of x"
    )
    figures = summary(largest_share_of_whole=largest("share_of_whole"))
    return Suite(about, cases, row, figures, plotted="share_of_whole")


def row(case: Case) -> Row:
    """The ranks share the card. The row is that of the one that needs the most."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(_RANKS, spawn) as pool:
        jobs = [pool.submit(_rank, case.label, f"{folder}/store", rank) for rank in range(_RANKS)]
        rows = [job.result() for job in jobs]
    worst = max(rows, key=lambda each: each["memory"])
    return {"case": case.label, **worst, "accurate": all(each["accurate"] for each in rows)}


def _rank(text: str, store: str, rank: int) -> Row:
    from torch.distributed.tensor import Shard  # noqa: PLC0415  # slow to import

    from cudakern.bench import ranks  # noqa: PLC0415

    mesh, rows, case = ranks.join(store, rank, _RANKS, "cuda"), Shard(1), parsing.parse(text)[0]
    torch.manual_seed(0)

    def first(found: Any) -> Any:
        """The result, or of a training step the gradient of x."""
        return found if isinstance(found, Tensor) else found[0]

    def sharded(each: Tensor) -> Tensor:
        return ranks.distributed(each, mesh, rows).requires_grad_(each.requires_grad)

    with case.global_state("cuda"):
        whole = case.make_inputs("cuda")
        parts = [sharded(x) if x is not None and x.dim() > 2 else x for x in whole]
        own, peers = memory.peak(case.ours, parts), memory.peak(case.ours, whole)
        wide = [x if x is None else training.widened(x) for x in whole]
        expected = (ranks.own_part(first(case.peer(*x)), mesh, rows) for x in (whole, wide))
        verdict = accuracy.judge(first(case.ours(*parts)).to_local(), *expected)
    torch.distributed.destroy_process_group()
    return {"memory": own, "peer_memory": peers, "share_of_whole": own / peers, **verdict._asdict()}
