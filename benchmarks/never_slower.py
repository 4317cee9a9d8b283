"""Times random cases beside eager torch, in both passes, and prints the share that lose and the worst."""

import argparse
import csv
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.cases.random_cases import DRAWS, Drawn, draw
from benchmarks.harness.runner import OURS, STOCK, measure

# A pass loses if it takes more than this many times torch's time, plus these microseconds.
SLACK, SLACK_US = 1.1, 1.0
WORST_SHOWN = 5


class Timed(NamedTuple):
    op: str
    case: str
    pass_name: str
    ours_us: float
    torch_us: float

    @property
    def ratio(self) -> float:
        return self.ours_us / self.torch_us

    @property
    def loses(self) -> bool:
        return self.ours_us > SLACK * self.torch_us + SLACK_US


def time_passes(op: str, drawn: Drawn) -> Iterator[Timed]:
    """Raises ArithmeticError if our result is wrong, or torch has none to compare with."""
    torch.backends.cuda.matmul.allow_tf32 = drawn.matmul_tf32
    others = ["eager", "torch.compile", "liger", *drawn.case.variants]
    for pass_name in drawn.case.passes:
        found = {each.contender: each for each in measure(drawn.case, pass_name, others)}
        if found[STOCK].device_us is None:
            raise ArithmeticError(f"torch: {found[STOCK].note}")
        yield Timed(op, drawn.case.name, pass_name, found[OURS].device_us, found[STOCK].device_us)


def summary(op: str, cases: list[list[Timed]]) -> str:
    """A case loses if either of its passes does."""
    if not cases:
        return f"{op}: no case was timed"
    passes = [each for case in cases for each in case]
    losses = [[each for each in case if each.loses] for case in cases]
    losing = [max(lost, key=attrgetter("ratio")) for lost in losses if lost]
    heading = (
        f"{op}: {len(losing)} of {len(cases)} cases lose ({len(losing) / len(cases):.1%}). "
        f"Time over torch's: {max(each.ratio for each in passes):.2f} at worst, "
        f"{statistics.geometric_mean(each.ratio for each in passes):.2f} as a geometric mean"
    )
    worst = sorted(losing, key=attrgetter("ratio"), reverse=True)[:WORST_SHOWN]
    lines = [
        f"  {t.ratio:5.2f}  {t.ours_us:.1f} us, torch {t.torch_us:.1f}  {t.case} {t.pass_name}" for t in worst
    ]
    return "\n".join([heading, *lines])


def run(selected: dict[str, list[Drawn]], path: Path) -> int:
    """Prints each op's summary, and writes every time. Returns how many cases failed their check."""
    failures = 0
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", buffering=1) as file:
        writer = csv.writer(file)
        writer.writerow(Timed._fields)
        for op, draws in selected.items():
            cases = []
            for drawn in draws:
                try:
                    cases.append(list(time_passes(op, drawn)))
                except ArithmeticError as failure:
                    failures += 1
                    print(f"FAILED {op} {drawn.case.name}: {failure}", flush=True)
                else:
                    writer.writerows(cases[-1])
            print(summary(op, cases), flush=True)
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.never_slower", description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=DRAWS, default=list(DRAWS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100, help="cases for each op")
    parser.add_argument("--cases", type=re.compile, default="", help="a regular expression for case names")
    parser.add_argument("--csv", type=Path, default=Path("results/never_slower.csv"))
    parser.add_argument("--list", action="store_true", help="print the selected cases, and stop")
    arguments = parser.parse_args()
    selected: dict[str, list[Drawn]] = defaultdict(list)
    for op in arguments.ops:
        for drawn in draw(op, arguments.seed, arguments.count):
            if arguments.cases.search(drawn.case.name):
                selected[op].append(drawn)
    if not selected:
        sys.exit("No case matches: --list prints them all.")
    if arguments.list:
        print("\n".join(f"{op} {drawn.case.name}" for op, draws in selected.items() for drawn in draws))
        return
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a GPU.")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, seed {arguments.seed}")
    print(f"A case loses if a pass takes over {SLACK} times torch's device time plus {SLACK_US} us.")
    with torch.cuda.stream(torch.cuda.Stream()):
        failures = run(selected, arguments.csv)
    print(f"Wrote {arguments.csv}")
    if failures:
        sys.exit(f"{failures} cases failed their check, and were not timed.")


if __name__ == "__main__":
    main()
