"""Print how often each variant is the fastest in the output of sweep.py, and its largest lead."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from cudakern.selection.choice import Choice


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", type=Path, nargs="+")
    leads: dict[str, list[float]] = defaultdict(list)
    for path in parser.parse_args().sweeps:
        for line in path.read_text().splitlines():
            best: dict[str, float] = {}
            for choice, us in sorted(json.loads(line)["us"].items(), key=lambda each: each[1]):
                best.setdefault(Choice.parse(choice).variant, us)
            for name, us in best.items():
                others = [time for other, time in best.items() if other != name]
                leads[name].append(min(others, default=float("inf")) / us)
    for name, found in sorted(leads.items()):
        wins = sum(lead > 1 for lead in found)
        print(f"{name:56}{wins:4} of {len(found):4}   {max(found):.2f} times the best other")


if __name__ == "__main__":
    main()
