"""Seeing and steering what the kernels do."""

import contextlib

import pytest
import torch

import paddle_ops as po
from paddle_ops._loading import extension

GUARD_BYTES, POISON = 64, 0xFF


def capabilities(*limits):
    return pytest.mark.parametrize("capability", limits, ids=lambda limit: "sm{}{}".format(*limit))


def kernels(fn, *args, **kwargs):
    return [launch.kernel for launch in po.debug.explain(fn, *args, **kwargs)]


def card():
    return extension.plans.card_of(torch.empty(1, device="cuda"))


def has_clusters():
    return card().capability >= 90


@contextlib.contextmanager
def setting(name, value):
    exchange = getattr(extension, f"exchange_{name}")
    previous = exchange(value)
    try:
        yield
    finally:
        exchange(previous)


def plan_rank(rank):
    """Runs fc's or the GRU's plan of this rank instead of its best."""
    return setting("plan_rank", rank)


@contextlib.contextmanager
def poisoned():
    """Results and scratch start as NaN, and so do some bytes past each result, which must stay so."""
    start = extension.start_recording()
    try:
        with setting("poisons", True):
            yield
    finally:
        launches, guards = extension.stop_recording(start), extension.take_guards()
    assert guards or not launches, "kernels ran, but no result had guard bytes"
    assert not guards or (torch.cat(guards) == POISON).all(), "a result was written past its end"


def bytes_past(tensor):
    """What the storage holds after the last element of a dense tensor."""
    storage = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    return storage[tensor.storage_offset() * tensor.itemsize + tensor.nbytes :]


def is_intact(tensor):
    """Whether this is a `poisoned` result of ours, with all its guard bytes."""
    guard = bytes_past(tensor)
    return len(guard) == GUARD_BYTES and bool((guard == POISON).all())


def called_operators(fn, *args, **kwargs):
    """The names of torch's operators and of ours that a call runs, without those inside ours."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fn(*args, **kwargs)

    def is_inside_ours(event):
        parent = event.cpu_parent
        return parent is not None and (parent.name.startswith("paddle_ops::_") or is_inside_ours(parent))

    return [event.name for event in profile.events() if not is_inside_ours(event)]


def our_operators(fn, *args, **kwargs):
    names = called_operators(fn, *args, **kwargs)
    return [name.removeprefix("paddle_ops::_") for name in names if name.startswith("paddle_ops::_")]
