"""What the modules' `forward` methods share."""

from collections.abc import Callable
from typing import Any

import torch

from paddle_ops._torch_internals import is_under_torch_func


def try_torch(forward: Callable[..., Any], *arguments: object) -> Any:
    """The result of torch's module, or None if that cannot take the call.

    Our operator then runs the reference, as for a sequence of no steps, or names the argument at fault.
    """
    if is_under_torch_func():  # cuDNN might refuse only in the backward pass
        return None
    try:
        return forward(*arguments)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, IndexError):
        return None
