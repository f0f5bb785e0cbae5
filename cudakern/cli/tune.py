"""Measure every plausible variant ahead of time, and store the winners."""

import argparse
import contextlib

from tqdm import tqdm

from cudakern import native
from cudakern.bench.case import Case
from cudakern.bench.selection import empty_cache, fastest
from cudakern.bench.suites import suite_for
from cudakern.cli import workload
from cudakern.dispatch.explain import query_of_call
from cudakern.selection import cache, settings, shipped
from cudakern.selection.choice import Choice
from cudakern.selection.query import Key
from cudakern.selection.selector import forget, select


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload.add_arguments(parser)
    parser.add_argument(
        "--ship",
        action="store_true",
        help="measure afresh, and rewrite these entries of the package's table for this GPU",
    )


def run(options: argparse.Namespace) -> int:
    cases = suite_for(options.cases).cases
    workload.require_gpu(options)
    if options.ship and native.build().starter:
        command = native.rebuild_command("CUDAKERN_VARIANTS=all")
        raise RuntimeError(
            f"--ship needs every variant, and this is the starter set. Run {command}."
        )
    if options.ship and (shortfall := native.shortfall(workload.current_gpu().capability)):
        raise RuntimeError(f"--ship needs every variant for this GPU. {shortfall}")

    winners: dict[Key, Choice] = {}
    with empty_cache() if options.ship else contextlib.nullcontext(), settings.tuning("full"):
        for case in tqdm(cases, unit="case"):
            found = _tune(case, options.ship) if case.is_one_call else _tune_model(case)
            winners |= found
            choices = "; ".join(map(str, found.values())) or "such calls are never measured"
            tqdm.write(f"{case.label}: {choices if case.is_one_call else f'{len(found)} problems'}")
    if options.ship:
        print(*(f"wrote {path}" for path in shipped.rewrite(winners)), sep="\n")
    elif all(cache.path_of(key).is_file() for key in winners):
        print(f"{len(winners)} choices are stored in {cache.folder()}")
    else:
        raise OSError(f"cannot write to {cache.folder()}; set CUDAKERN_CACHE_DIR to another folder")
    return 0


def _tune_model(case: Case) -> dict[Key, Choice]:
    """The winner for each problem that a step runs, in its backward pass too."""
    inputs = case.make_inputs("cuda")
    forget()  # so the choices in memory afterwards are this step's
    with case.global_state("cuda"):
        case.ours(*inputs)
    return {
        key: entry.choice
        for key, entry in cache.memory.items()
        if isinstance(key, Key) and entry.mode == "full"
    }


def _tune(case: Case, ships: bool) -> dict[Key, Choice]:
    """The winner for the call, and for each problem that it hands to another family."""
    inputs = case.make_inputs("cuda")
    with case.global_state("cuda"):
        call = case.ask(query_of_call, inputs)
        if ships and call.family.op == "matmul" and call.family.is_tuned(call.traits):
            return {call.key: fastest(case)}
        case.ours(*inputs)
    winners = {}
    for query in (call, *(part for part, _ in select(call, settings.current()).parts)):
        if not query.family.is_tuned(query.traits):
            continue
        entry = cache.load(query.key)
        if entry is None or entry.mode != "full":
            raise RuntimeError(f"too little GPU memory is free to measure {case.label}")
        winners[query.key] = entry.choice
    return winners
