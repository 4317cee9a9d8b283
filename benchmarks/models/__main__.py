"""Checks and times whole models: stock, converted, converted under `override`, and both compiled."""

import argparse
import csv
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.models.runner import measure
from benchmarks.models.zoo import WORKLOADS

LINE = "{model:17}{contender:18}{ms:8.2f} ms {speedup:5.2f}x, GPU {kernel_ms:6.2f} ms, {peak_mb:7.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile, which takes minutes")
    parser.add_argument("--csv", type=Path, default=Path("results/models.csv"))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a GPU.")

    arguments.csv.parent.mkdir(parents=True, exist_ok=True)
    with arguments.csv.open("w", newline="") as file:
        writer = csv.DictWriter(
            file, ["model", "contender", "ms", "speedup", "kernel_ms", "peak_mb", "error"]
        )
        writer.writeheader()
        for name in arguments.models:
            # A process for each, since the profiler leaves CUPTI attached, which slows every later launch.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rows = process.submit(measure, name, not arguments.no_compile).result()
            writer.writerows(rows)
            file.flush()
            for row in rows:
                print(LINE.format(**row), flush=True)


if __name__ == "__main__":
    main()
