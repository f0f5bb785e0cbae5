"""Checks random calls of every op against float64, on random variants."""

import argparse
import collections
import itertools
import json
import os
import sys
import textwrap
import time
from functools import partial
from pathlib import Path

import cudakern as ck
from cudakern.bench.report import provenance
from tests.fuzz import case, repeats, workers
from tests.fuzz.report import Failures

_REPEATED_LENGTH = 60  # microseconds by the cost model: several tiles for each SM


def main(arguments=None):
    options = _parser().parse_args(arguments)
    if options.case:
        if options.repeat:
            repeats.repeat((options.case, options.repeat), options.repeats or 1000)
        passed = case.run(options.case, options.device)
        print(*passed.ran, f"right ({passed.structure})", sep="\n")
        return 0
    failures, start = Failures(), time.monotonic()

    def in_time(jobs):
        return itertools.takewhile(lambda _: time.monotonic() < start + options.seconds, jobs)

    counts, structures, launches = _fuzz(options, in_time, failures)
    summary = {
        "first_case": options.first,
        "cases": counts.total(),
        "cases_by_op": dict(sorted(counts.items())),
        "passes_by_structure": dict(sorted(structures.items())),
        "variants_reached": len(launches),
        "variants_not_reached": [each.name for each in ck.variants() if each.name not in launches],
    }
    if options.repeats:
        repeated = _repeat(options, in_time, launches, failures)
        summary |= {"repeats": options.repeats, "repeated": repeated}
    if failures.all:
        summary |= failures.clusters({variant: len(each) for variant, each in launches.items()})
    summary |= {"failures": len(failures.all), "seconds": round(time.monotonic() - start)}
    for name, each in summary.items():
        print(f"{name}: {textwrap.shorten(str(each), 1000)}")
    if options.json:
        whole = (provenance() if options.device == "cuda" else {}) | summary
        options.json.write_text(json.dumps(whole | {"failed": failures.all}, indent=1) + "\n")
    return bool(failures.all)


def _fuzz(options, in_time, failures):
    """The cases of each op, the passes of each structure, and each variant's with their lengths."""
    counts, structures = collections.Counter(), collections.Counter()
    launches = collections.defaultdict(list)
    names = in_time(map(case.name_of, range(options.first, options.first + options.cases)))
    run = partial(case.run, device=options.device)
    for name, passed, failure in workers.outcomes(run, names, options.processes):
        counts[name.partition(":")[0]] += 1
        if failure:
            failures.add(name, case.command_for(name, options.device), failure)
            continue
        structures[passed.structure] += 1
        firsts = {choice.variant: length for choice, length in reversed(passed.ran.items())}
        for variant, microseconds in firsts.items():
            launches[variant].append((microseconds, name))
    return counts, structures, launches


def _repeat(options, in_time, launches, failures):
    """Each variant on the case that is nearest to the right length. Gives how many passed."""

    def fitness(launch):
        microseconds, name = launch
        return (microseconds is not None, -abs(_REPEATED_LENGTH - (microseconds or 0)), name)

    jobs = [(max(each, key=fitness)[1], variant) for variant, each in sorted(launches.items())]
    repeat, passes = partial(repeats.repeat, count=options.repeats), 0
    for (name, variant), _, failure in workers.outcomes(repeat, in_time(jobs), options.processes):
        passes += not failure
        if failure:
            failures.add(name, f"{case.command_for(name, 'cuda')} --repeat {variant}", failure)
    return passes


def _parser():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--cases", type=int, default=20_000, metavar="N")
    add("--first", type=int, default=0, metavar="N", help="the number of the first case")
    add(
        "--seconds",
        type=float,
        default=float("inf"),
        help="start no case or repeat after this long",
    )
    add("--processes", type=int, default=min(len(os.sched_getaffinity(0)), 12), metavar="N")
    add("--repeats", type=int, metavar="N", help="then run each variant N times under load")
    add("--json", type=Path, metavar="F", help="write the counts, and every failure in full, to F")
    add("--case", metavar="OP:NUMBER", help=f"run this case alone; OP is {', '.join(case.OPS)}")
    add("--repeat", metavar="VARIANT", help="with --case, repeat that variant's launch")
    return parser


if __name__ == "__main__":
    sys.exit(main())
