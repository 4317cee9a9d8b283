"""A GRU on a PackedSequence, with I = H. Eager time and peak memory are what count."""

import torch
from torch import Tensor, float16, float32

from benchmarks.cases.recurrent import TF32_UNIT, contenders
from benchmarks.harness.case import Case, dtype_name, randn


def draw_lengths(spread: str, batch: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    if spread == "lognormal":
        return (20 * torch.randn(batch, generator=generator).exp()).round().clamp(1, 512)
    if spread == "uniform":
        return torch.randint(1, 101, (batch,), generator=generator)
    return torch.tensor([1000] + [10] * (batch - 1))


def case(spread: str, batch: int, hidden: int, dtype: torch.dtype) -> Case:
    lengths = draw_lengths(spread, batch)
    batch_sizes = (lengths > torch.arange(int(lengths.max()))[:, None]).sum(1)
    return Case(
        f"{spread},B={batch},H={hidden},{dtype_name(dtype)}",
        lambda: [randn(int(batch_sizes.sum()), hidden, dtype=dtype)],
        lambda: contenders("GRU", hidden, hidden, batch_sizes=batch_sizes, dtype=dtype),
        {"forward": None, "forward+backward": None},
        tolerance=TF32_UNIT if dtype == float32 else None,
        variants=("reset-before",),
        most_sets=1,
    )


CASES = [
    case("lognormal", 1024, 512, float32),
    case("lognormal", 2048, 1024, float16),
    case("one-long", 2048, 512, float32),
    case("uniform", 2048, 1024, float32),
]
