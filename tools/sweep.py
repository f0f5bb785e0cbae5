"""Time the candidates on random shapes, for fit_cost.py and count_wins.py. Needs a GPU."""

import argparse
import json
import math
import random
import time
from collections.abc import Iterator
from pathlib import Path

from cudakern.bench.case import Case
from cudakern.bench.gemm import suites as gemm
from cudakern.bench.selection import sweep
from cudakern.bench.suites import SUITES, suite_for
from cudakern.dispatch.explain import query_of_call
from cudakern.selection.query import Key


class Draw(random.Random):
    def size(self, least: int, most: int, step: int) -> int:
        """A log-uniform size, rounded to a multiple of `step`."""
        found = math.exp(self.uniform(math.log(least), math.log(most)))
        return max(1, round(found / step)) * step


def random_matmul(draw: Draw) -> str:
    """A layer of any width at any number of tokens, forward or backward."""
    tokens = draw.size(1, 64, 1) if draw.random() < 0.2 else draw.size(64, 200_000, 1)
    widest = 20_000 if tokens < 20_000 else 2_000
    n, k = (draw.size(widest // 50, widest, draw.choice([64, 128, 256])) for _ in "nk")
    shapes = [f"{tokens}x{n}x{k}", f"{tokens}x{n}x{k},nn", f"{n}x{k}x{tokens},tn"]
    return draw.choices(shapes, weights=[2, 1, 1])[0]


def random_conv(draw: Draw) -> str:
    """A layer whose channels grow as its image shrinks, forward or backward."""
    side, step = draw.size(7, 200, 1), draw.choice([8, 32, 64, 64])
    c, k = (draw.size(1500 // side, 16_000 // side, step) for _ in "ck")
    taps = draw.choice(["1", "1", "3", "3", "3", "3,s2", "5"])
    passes = draw.choice(["", "", ",bias,residual,relu", ",dgrad", ",wgrad", ",wgrad"])
    return f"conv:{draw.size(1, 256, 1)}x{side}x{side},{c}/{k},{taps}{passes}"


def random_other(draw: Draw) -> str:
    """A case in a dtype or form that has variants of its own, but no fitted prices."""
    weight = f"{draw.size(400, 16_000, 128)}x{draw.size(400, 16_000, 128)}"
    groups, sizes = draw.size(4, 64, 4), f"{draw.size(2, 10_000, 1)}x{weight}"
    return draw.choice(
        [
            *(f"scaled:{sizes}{words}" for words in ("", ",fast", ",int8")),
            *(f"{sizes},{dtype}" for dtype in ("tf32", "fp32")),
            f"grouped:{groups * draw.size(4, 1000, 1)}x{weight},g{groups}",
            f"{random_conv(draw)},tf32",
        ]
    )


FAMILIES = {
    "matmul": (random_matmul, [*gemm.UNSEEN, *gemm.FUSED_UNSEEN]),
    "conv": (random_conv, SUITES["conv-unseen"].cases),
    "other": (random_other, []),
}


def key_of(case: Case) -> Key:
    key: Key = case.ask(query_of_call, case.make_inputs("meta")).key
    return key


def random_cases(family: str, seed: int) -> Iterator[Case]:
    """Endless cases, without the held-out ones on which selection is judged."""
    draw, (random_text, unseen) = Draw(seed), FAMILIES[family]
    keys = set(map(key_of, unseen))
    while True:
        (case,) = suite_for([random_text(draw)]).cases
        if case.flops < 4e11 and case.moved_bytes < 1e9 and key_of(case) not in keys:
            yield case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("output", type=Path, help="a file of JSON lines, one a shape")
    parser.add_argument("shapes", nargs="*", help="suites and shapes to sweep before random ones")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_intermixed_args()

    deadline = time.monotonic() + options.seconds
    named = list(suite_for(options.shapes).cases)
    cases = random_cases(options.family, options.seed)
    with options.output.open("a") as output:
        while time.monotonic() < deadline:
            case = named.pop(0) if named else next(cases)
            with case.global_state("cuda"):
                times = sweep(case, case.make_inputs("cuda"), margin=2)
            rounded = {str(choice): round(us, 2) for choice, us in times.items()}
            print(json.dumps({"case": case.label, "us": rounded}), file=output, flush=True)


if __name__ == "__main__":
    main()
