"""Draws the plots of the docs from the benchmarks' results. Needs matplotlib."""

import argparse
import csv
import itertools
import re
from collections import defaultdict
from pathlib import Path

from matplotlib import pyplot

from benchmarks.cases.widths import FEW_ROWS
from benchmarks.harness.case import ROW_TENSORS_MOVED
from benchmarks.harness.runner import OURS, PEERS, STOCK

HEADLINE_OPS = ["gru", "lstm", "rnn", "softmax", "cross_entropy", "layer_norm", "rms_norm", "cast", "fc"]
ROW_OPS = ["softmax", "layer_norm"]
CONVERTED = "convert+override"
REWRITTEN_MODELS = ["policy"]  # its gain takes an edit of the model as well, so the plot leaves it out
CLOCKS = {"ms": "wall time", "kernel_ms": "GPU time"}
HALF_PAGE = (6.4, 5.2)  # inches: the README puts two plots side by side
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


def model_speedups_of(rows: list[Row]) -> dict[tuple[str, str], dict[str, float]]:
    """By contender and clock, each model's speed-up over eager torch."""
    eager = {row["model"]: row for row in rows if row["contender"] == "eager"}
    speedups: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for row, clock in itertools.product(rows, CLOCKS):
        model = row["model"]
        speedups[row["contender"], clock][model] = float(eager[model][clock]) / float(row[clock])
    return speedups


def style_speedup_axes(axes: pyplot.Axes, title: str) -> None:
    axes.axvline(1, color="0.4", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_title(title, fontsize=10)
    axes.grid(alpha=0.3)
    axes.set_axisbelow(True)


def draw_models(speedups: dict[tuple[str, str], dict[str, float]], image: Path) -> None:
    figure, both = pyplot.subplots(1, 2, figsize=HALF_PAGE, sharex=True, sharey=True, layout="constrained")
    in_wall_time = speedups[CONVERTED, "ms"]
    models = sorted(in_wall_time, key=in_wall_time.get)
    for axes, (clock, title) in zip(both, CLOCKS.items(), strict=True):
        ours, compiled = speedups[CONVERTED, clock], speedups["torch.compile", clock]
        lengths = [ours[model] - 1 for model in models]
        bars = axes.barh(models, lengths, left=1, height=0.6, color="C3", label="convert and override")
        for bar, model in zip(bars, models, strict=True):
            # At the right edge, where no marker can hide it.
            place = 0.99, bar.get_center()[1]
            axes.text(
                *place, f"{ours[model]:.3g}x", transform=axes.get_yaxis_transform(), ha="right", va="center"
            )
        axes.plot(
            compiled.values(), compiled.keys(), "k|", markeredgewidth=2, label="torch.compile, where timed"
        )
        style_speedup_axes(axes, title)
    both[0].set_xlim(0.5, 5 * max(in_wall_time.values()))
    both[0].margins(y=0.02)
    figure.suptitle("Whole models: speed-up over eager torch")
    figure.legend(*both[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(image, dpi=90)


def draw_speedups(speedups: dict[str, list[tuple[float, float]]], image: Path) -> None:
    figure, both = pyplot.subplots(1, 2, figsize=HALF_PAGE, sharey=True, layout="constrained")
    for column, (axes, title) in enumerate(
        zip(both, ["over eager torch", "over the best peer of each case"], strict=True)
    ):
        for op in reversed(HEADLINE_OPS):
            ratios = [pair[column] for pair in speedups[op]]
            axes.plot(ratios, [op] * len(ratios), "o", color="C3", alpha=0.45)
        style_speedup_axes(axes, title)
    figure.suptitle("Kernels: speed-up in device time")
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
    parser.add_argument(
        "csv", type=Path, nargs="+", help="written by `python -m benchmarks`, or `benchmarks.models`"
    )
    parser.add_argument("--folder", type=Path, default=Path("docs"))
    arguments = parser.parse_args()
    rows = [row for path in arguments.csv for row in csv.DictReader(path.read_text().splitlines())]
    of_kernels = [row for row in rows if row.get("device_us")]
    of_models = [row for row in rows if "model" in row and row["model"] not in REWRITTEN_MODELS]
    plots = {
        "models.png": (draw_models, model_speedups_of(of_models)),
        "speedups.png": (draw_speedups, speedups_of(of_kernels)),
        "widths.png": (draw_widths, curves_of(of_kernels)),
    }
    if not any(data for _, data in plots.values()):
        parser.error("no results of models, the headline ops, softmax_sweep or layer_norm_sweep found")
    for name, (draw, data) in plots.items():
        if data:
            draw(data, arguments.folder / name)


main()
