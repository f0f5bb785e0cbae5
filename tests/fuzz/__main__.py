"""Checks random calls of every op against float64, on random variants."""

import argparse
import collections
import json
import os
import sys
import time
from functools import partial
from pathlib import Path

import cudakern as ck
from cudakern.bench.report import provenance
from tests.fuzz import case, repeats, workers

_REPEATED_LENGTH = 60  # microseconds by the cost model: several tiles for each SM


def main(arguments=None):
    options = _parser().parse_args(arguments)
    if options.case:
        if options.repeat:
            repeats.repeat((options.case, options.repeat), options.repeats or 1000)
        print(*case.run(options.case, options.device), "right", sep="\n")
        return 0
    failures, start = [], time.monotonic()
    counts, launches = _fuzz(options, failures)
    summary = {
        "first_case": options.first,
        "cases": counts.total(),
        "cases_by_op": dict(sorted(counts.items())),
        "variants_reached": len(launches),
        "variants_not_reached": [each.name for each in ck.variants() if each.name not in launches],
    }
    if options.repeats:
        summary |= {"repeats": options.repeats, "repeated": _repeat(options, launches, failures)}
    summary |= {"failures": len(failures), "seconds": round(time.monotonic() - start)}
    print(json.dumps(summary, indent=1))
    if options.json:
        about = provenance() if options.device == "cuda" else {}
        options.json.write_text(json.dumps(about | summary | {"failed": failures}, indent=1) + "\n")
    return bool(failures)


def _fuzz(options, failures):
    """The cases of each op, and for each variant the cases that ran it, with their lengths."""
    deadline = time.monotonic() + options.seconds
    counts, launches = collections.Counter(), collections.defaultdict(list)
    names = map(case.name_of, range(options.first, options.first + options.cases))
    due = (name for name in names if time.monotonic() < deadline)
    outcomes = workers.outcomes(partial(case.run, device=options.device), due, options.processes)
    for name, ran, failure in outcomes:
        counts[name.partition(":")[0]] += 1
        if failure:
            _report(failures, case.command_for(name, options.device), failure)
        for choice, microseconds in (ran or {}).items():
            launches[choice.variant].append((microseconds, name))
    return counts, launches


def _repeat(options, launches, failures):
    """Each variant on the case that is nearest to the right length. Gives how many passed."""

    def fitness(launch):
        microseconds, name = launch
        return (microseconds is not None, -abs(_REPEATED_LENGTH - (microseconds or 0)), name)

    jobs = [(max(each, key=fitness)[1], variant) for variant, each in sorted(launches.items())]
    before = len(failures)
    repeat = partial(repeats.repeat, count=options.repeats)
    for (name, variant), _, failure in workers.outcomes(repeat, jobs, options.processes):
        if failure:
            _report(failures, f"{case.command_for(name, 'cuda')} --repeat {variant}", failure)
    return len(jobs) - (len(failures) - before)


def _report(failures, command, failure):
    failures.append(command)
    print(f"{command}\n  {failure}", flush=True)


def _parser():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--cases", type=int, default=20_000, metavar="N")
    add("--first", type=int, default=0, metavar="N", help="the number of the first case")
    add("--seconds", type=float, default=float("inf"), help="start no case after this long")
    add("--processes", type=int, default=min(len(os.sched_getaffinity(0)), 12), metavar="N")
    add("--repeats", type=int, metavar="N", help="then run each variant N times under load")
    add("--json", type=Path, metavar="F", help="write the counts and the failures to F")
    add("--case", metavar="OP:NUMBER", help=f"run this case alone; OP is {', '.join(case.OPS)}")
    add("--repeat", metavar="VARIANT", help="with --case, repeat that variant's launch")
    return parser


if __name__ == "__main__":
    sys.exit(main())
