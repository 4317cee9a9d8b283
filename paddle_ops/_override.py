from collections.abc import Iterator
from contextlib import contextmanager

from paddle_ops._extension import extension


@contextmanager
def override() -> Iterator[None]:
    """In the block, torch's softmax, norms, cross-entropy, slow casts and recurrent layers run our kernels.

    It replaces kernels in torch's dispatcher, so it acts on every thread, and on whichever forward and
    backward passes run meanwhile. Blocks may nest or overlap: torch is restored when the last one ends.
    Enter and leave while no other thread is calling those operators.
    """
    extension.begin_override()
    try:
        yield
    finally:
        extension.end_override()
