"""Time the matmul family's candidates on random shapes, for fit_matmul_cost.py. Needs a GPU."""

import argparse
import json
import math
import random
import time
from collections.abc import Iterator
from pathlib import Path

from cudakern.bench import gemm
from cudakern.bench.case import Case
from cudakern.bench.selection import sweep
from cudakern.ops.explain import query_of_call
from cudakern.selection.query import Key


def key_of(case: Case) -> Key:
    return query_of_call(case.ours, *case.make_inputs("meta")).key


def random_cases(seed: int) -> Iterator[Case]:
    """Layers of any width at any number of tokens, forward and backward; none of the unseen."""
    draw = random.Random(seed)
    unseen = {key_of(case) for case in gemm.UNSEEN}

    def size(least: int, most: int, step: int) -> int:
        return max(1, round(math.exp(draw.uniform(math.log(least), math.log(most))) / step)) * step

    while True:
        tokens = size(1, 64, 1) if draw.random() < 0.2 else size(64, 200_000, 1)
        widest = 20_000 if tokens < 20_000 else 2_000
        n, k = (size(widest // 50, widest, draw.choice([64, 128, 256])) for _ in "nk")
        shapes = [f"{tokens}x{n}x{k}", f"{tokens}x{n}x{k},nn", f"{n}x{k}x{tokens},tn"]
        case = gemm.case(draw.choices(shapes, weights=[2, 1, 1])[0])
        if case.flops < 4e11 and case.moved_bytes < 1e9 and key_of(case) not in unseen:
            yield case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a file of JSON lines, one a shape")
    parser.add_argument("shapes", nargs="*", help="shapes to sweep before the random ones")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_intermixed_args()

    deadline, named = time.monotonic() + options.seconds, [gemm.case(s) for s in options.shapes]
    cases = random_cases(options.seed)
    with options.output.open("a") as output:
        while time.monotonic() < deadline:
            case = named.pop(0) if named else next(cases)
            times = sweep(case, case.make_inputs("cuda"), margin=2)
            rounded = {str(choice): round(us, 2) for choice, us in times.items()}
            print(json.dumps({"case": case.label, "us": rounded}), file=output, flush=True)


if __name__ == "__main__":
    main()
