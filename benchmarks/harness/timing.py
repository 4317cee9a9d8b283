"""The two clocks: device time from CUDA graph replays, and eager time from a Python loop."""

import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence

import torch

ROTATED_BYTES = 200 << 20  # four times an H100's L2 cache
MOST_SETS = 32
SECONDS_PER_FIGURE = 0.02

Call = Callable[[], object]


def sets_for(bytes_per_set: int) -> int:
    """How many sets of inputs and outputs to rotate through, so that the cache does not hold them."""
    return min(MOST_SETS, math.ceil(ROTATED_BYTES / bytes_per_set))


def device_microseconds(calls: Sequence[Call]) -> float:
    """The median time of one call, in a graph of all of them. Must run on a side stream."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        results = [call() for call in calls]  # kept, so that the outputs rotate too
    finally:
        graph.capture_end()

    def replay(count: int) -> list[float]:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        graph.replay()  # the GPU is then busy while the others are queued
        for event in events:
            event.record()
            if event is not events[-1]:
                graph.replay()
        events[-1].synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(events)]

    seconds = replay(max(3, min(50, int(SECONDS_PER_FIGURE / replay(1)[0]))))
    del results
    graph.reset()
    torch.cuda.empty_cache()
    return statistics.median(seconds) / len(calls) * 1e6


def eager_microseconds(calls: Sequence[Call], shortest_loop: int = 1, fewest_turns: int = 3) -> list[float]:
    """The median wall time of each call. Their loops take turns, because the host's speed drifts."""

    def loop(call: Call, count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    once = [min(loop(call, 1), loop(call, 1)) for call in calls]
    turns = fewest_turns if max(once) > SECONDS_PER_FIGURE / 20 else 9
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(turns):
        # In a new order each time, and after one call, so that nobody always pays for the one before.
        for index in random.sample(range(len(calls)), len(calls)):
            calls[index]()
            times[index].append(
                loop(calls[index], max(shortest_loop, min(200, int(SECONDS_PER_FIGURE / 2 / once[index]))))
            )
    return [statistics.median(each) * 1e6 for each in times]


def floor_microseconds(moved_bytes: int) -> float:
    """The device time of `torch.neg` reading and writing this many bytes in all."""
    sources = [torch.randn(max(1, moved_bytes // 8), device="cuda") for _ in range(sets_for(moved_bytes))]
    return device_microseconds([source.neg for source in sources])
