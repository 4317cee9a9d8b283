"""Draws the plots of the docs from the benchmarks' results. Needs matplotlib."""

import argparse
import csv
import itertools
import re
from collections import defaultdict
from pathlib import Path

from matplotlib import pyplot

from benchmarks.case import ROW_TENSORS_MOVED
from benchmarks.runner import OURS, PEERS, STOCK
from benchmarks.widths import FEW_ROWS

HEADLINE_OPS = ["gru", "lstm", "rnn", "softmax", "cross_entropy", "layer_norm", "rms_norm", "cast", "fc"]
ROW_OPS = ["softmax", "layer_norm"]
STYLES = {
    "floor": {"color": "0.6", "linestyle": "--"},
    "paddle_ops": {"color": "C3", "linewidth": 2.5},
    "torch": {"color": "C0"},
    "torch.compile": {"color": "C2"},
    "liger": {"color": "C1"},
}

Row = dict[str, str]
Curves = dict[tuple[str, str, bool, str], list[tuple[int, float]]]


def curves_of(rows: list[Row]) -> Curves:
    """Points of width and TB/s, by op, pass, whether the rows are few, and contender."""
    curves: Curves = defaultdict(list)
    for row in rows:
        shape = re.match(r"(\d+)x(\d+),", row["case"])
        if shape and row["op"].endswith("_sweep"):
            count, width = map(int, shape.groups())
            moved_bytes = ROW_TENSORS_MOVED[row["pass"]] * count * width * 2
            key = row["op"].removesuffix("_sweep"), row["pass"], count == FEW_ROWS, row["contender"]
            curves[key].append((width, moved_bytes / float(row["device_us"]) / 1e6))
    return curves


def speedups_of(rows: list[Row]) -> dict[str, list[tuple[float, float]]]:
    """By op, for each case and pass: our speed-up over torch, and over the best peer."""
    times: dict[tuple[str, ...], dict[str, float]] = defaultdict(dict)
    for row in rows:
        if row["op"] in HEADLINE_OPS:
            times[row["op"], row["case"], row["pass"]][row["contender"]] = float(row["device_us"])
    speedups = defaultdict(list)
    for (op, *_), time in times.items():
        best = min(time[peer] for peer in PEERS if peer in time)
        speedups[op].append((time[STOCK] / time[OURS], best / time[OURS]))
    return speedups


def draw_speedups(speedups: dict[str, list[tuple[float, float]]], image: Path) -> None:
    figure, both = pyplot.subplots(1, 2, figsize=(10, 3.6), sharey=True, layout="constrained")
    for column, (axes, title) in enumerate(
        zip(both, ["eager torch", "the best peer of each case"], strict=True)
    ):
        axes.axvline(1, color="0.4", linewidth=1)
        for op in reversed(HEADLINE_OPS):
            ratios = [pair[column] for pair in speedups[op]]
            axes.plot(ratios, [op] * len(ratios), "o", color="C3", alpha=0.45)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.margins(y=0.12)
        axes.set_title(f"Speed-up over {title}", fontsize=10)
        axes.grid(alpha=0.3)
    figure.savefig(image, dpi=90)


def draw_widths(curves: Curves, image: Path) -> None:
    figure, grid = pyplot.subplots(2, 4, figsize=(14, 6.5), sharex=True, sharey="row", layout="constrained")
    for axes, (few, op, pass_name) in zip(
        grid.flat, itertools.product([False, True], ROW_OPS, ROW_TENSORS_MOVED), strict=True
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
    figure.savefig(image, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("csv", type=Path, nargs="+", help="written by `python -m benchmarks`")
    parser.add_argument("--folder", type=Path, default=Path("docs"))
    arguments = parser.parse_args()
    rows = [
        row
        for path in arguments.csv
        for row in csv.DictReader(path.read_text().splitlines())
        if row["device_us"]
    ]
    speedups, curves = speedups_of(rows), curves_of(rows)
    if not speedups and not curves:
        parser.error("no results of the headline ops, or of softmax_sweep or layer_norm_sweep, found")
    if speedups:
        draw_speedups(speedups, arguments.folder / "speedups.png")
    if curves:
        draw_widths(curves, arguments.folder / "widths.png")


main()
