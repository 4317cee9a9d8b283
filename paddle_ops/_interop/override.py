from collections.abc import Iterator
from contextlib import contextmanager

from paddle_ops._loading import extension


@contextmanager
def override() -> Iterator[None]:
    """In the block, torch's softmax, norms, cross-entropy, slow casts and recurrent layers run our kernels.

    It acts in torch's dispatcher, so on every thread, and on whichever forward and backward passes run
    meanwhile. Any thread may enter and leave at any time. torch's kernels run again when the last block ends.
    """
    extension.begin_override()
    try:
        yield
    finally:
        extension.end_override()
