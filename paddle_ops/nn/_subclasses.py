"""Classes for converted subclasses of torch's modules. Pickles name `rebuild` here, so it must not move."""

import functools
from typing import Any

from torch.nn import Module


@functools.cache
def converted_subclass(subclass: type, ours: type) -> type[Module]:
    """A class that is both, and that pickles as the pair, since it has no name to be found by."""

    def reduce(module: Module, protocol: int) -> tuple[Any, ...]:
        return rebuild, (subclass, ours), module.__getstate__()

    return type(subclass.__name__, (subclass, ours), {"__reduce_ex__": reduce, "__module__": __name__})


def rebuild(subclass: type, ours: type) -> Module:
    both = converted_subclass(subclass, ours)
    return both.__new__(both)
