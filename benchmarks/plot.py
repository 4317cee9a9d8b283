"""Draws the softmax and layer_norm sweeps, as bandwidth against width. Needs matplotlib."""

import argparse
import csv
import itertools
import re
from collections import defaultdict
from pathlib import Path

from matplotlib import pyplot

from benchmarks.case import ROW_TENSORS_MOVED
from benchmarks.widths import FEW_ROWS

OPS = ["softmax", "layer_norm"]
STYLES = {
    "floor": {"color": "0.6", "linestyle": "--"},
    "paddle_ops": {"color": "C3", "linewidth": 2.5},
    "torch": {"color": "C0"},
    "torch.compile": {"color": "C2"},
    "liger": {"color": "C1"},
}

Curves = dict[tuple[str, str, bool, str], list[tuple[int, float]]]


def read_curves(paths: list[Path]) -> Curves:
    """Points of width and TB/s, by op, pass, whether the rows are few, and contender."""
    curves: Curves = defaultdict(list)
    for path in paths:
        for row in csv.DictReader(path.read_text().splitlines()):
            shape = re.match(r"(\d+)x(\d+),", row["case"])
            if shape and row["op"].endswith("_sweep") and row["device_us"]:
                rows, width = map(int, shape.groups())
                moved_bytes = ROW_TENSORS_MOVED[row["pass"]] * rows * width * 2
                key = row["op"].removesuffix("_sweep"), row["pass"], rows == FEW_ROWS, row["contender"]
                curves[key].append((width, moved_bytes / float(row["device_us"]) / 1e6))
    return curves


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("csv", type=Path, nargs="+", help="written by `python -m benchmarks`")
    parser.add_argument("--image", type=Path, default=Path("docs/widths.png"))
    arguments = parser.parse_args()
    curves = read_curves(arguments.csv)
    if not curves:
        parser.error("no rows of softmax_sweep or layer_norm_sweep found")

    figure, grid = pyplot.subplots(2, 4, figsize=(14, 6.5), sharex=True, sharey="row", layout="constrained")
    for axes, (few, op, pass_name) in zip(
        grid.flat, itertools.product([False, True], OPS, ROW_TENSORS_MOVED), strict=True
    ):
        for contender, style in STYLES.items():
            if points := curves[op, pass_name, few, contender]:
                axes.plot(*zip(*sorted(points), strict=True), label=contender, **style)
        axes.set_xscale("log", base=2)
        axes.set_title(f"{op}, {pass_name}, {FEW_ROWS if few else 'many'} rows", fontsize=10)
        axes.grid(alpha=0.3)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=len(STYLES))
    figure.supxlabel("width, in bfloat16")
    figure.supylabel("TB/s")
    figure.savefig(arguments.image, dpi=90)


main()
