"""torch.fx singles out torch's own modules by class. This tells it about ours, and no others."""

import functools
from collections.abc import Callable

import torch


def let_fx_keep_whole(is_whole: Callable[[torch.nn.Module], bool]) -> None:
    """torch.fx calls torch's own modules as they are, and traces through others, which fails in a GRU."""
    is_leaf_module = torch.fx.Tracer.is_leaf_module

    @functools.wraps(is_leaf_module)
    def is_leaf_or_ours(tracer: torch.fx.Tracer, m: torch.nn.Module, module_qualified_name: str) -> bool:
        return is_whole(m) or is_leaf_module(tracer, m, module_qualified_name)

    torch.fx.Tracer.is_leaf_module = is_leaf_or_ours  # type: ignore[method-assign, assignment]
