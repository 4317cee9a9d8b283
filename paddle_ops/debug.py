"""See which kernels a call launches and what `scan` generates, and plan as for an older card.

All act on every thread of the process, because autograd runs backward passes on a thread of its own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from paddle_ops._loading import extension as _extension
from paddle_ops._scan import program as _program

__all__ = ["Launch", "explain", "limit_capability", "scan_sources"]


class Launch(NamedTuple):
    """One launch. Grids and blocks have one dimension. cuBLAS chooses its own, so "cublas_gemm" has zeros."""

    kernel: str
    grid: int
    block: int
    cluster: int
    shared_memory: int  # dynamic, in bytes


def explain(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> list[Launch]:
    """Calls `fn(*args, **kwargs)`, and returns the launches that paddle_ops made meanwhile, in order."""
    start = _extension.start_recording()
    try:
        fn(*args, **kwargs)
    finally:
        launches = _extension.stop_recording(start)
    return [
        Launch(x.kernel, x.shape.grid, x.shape.block, x.shape.cluster, x.shape.shared_bytes) for x in launches
    ]


def scan_sources(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> list[str]:
    """Calls `fn(*args, **kwargs)`, and returns the CUDA source of each scan that it ran on the kernels."""
    sources = _program.observers[key := object()] = []
    try:
        fn(*args, **kwargs)
    finally:
        del _program.observers[key]
    return sources


@contextmanager
def limit_capability(capability: tuple[int, int]) -> Iterator[None]:
    """Plans every pass that runs inside the block as for a card of at most this compute capability."""
    major, minor = capability
    if major < 1 or not 0 <= minor <= 9:
        raise ValueError(
            f"limit_capability: capability must be (major, minor) like (7, 0), but is {capability}"
        )
    previous = _extension.exchange_capability_limit(10 * major + minor)
    try:
        yield
    finally:
        _extension.exchange_capability_limit(previous)
