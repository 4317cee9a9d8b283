"""Running another library's `forward` on a stand-in for its module, on the CPU, wherever the module lies."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from paddle_ops._extension import extension
from paddle_ops._routing import kernels
from paddle_ops.nn._subclasses import class_of

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

RECIPE = "_paddle_ops_recipe"  # the attribute of a module that holds its own


class Snapshot(NamedTuple):
    """What a probe's answer rests on: a module's code, and its flags, numbers and names."""

    forward: Callable[..., Any]
    settings: dict[str, object]

    @classmethod
    def of(cls, module: Module) -> "Snapshot":
        plain = (bool, int, float, str, type(None))
        settings: dict[str, object] = {
            name: value
            for name, value in vars(module).items()
            if isinstance(value, plain) and not name.startswith("_") and name != "training"
        }
        return cls(class_of(module).forward, settings)

    def holds(self, kind: type[Module], module: Module) -> bool:
        return kind.forward is self.forward and self.settings.items() <= vars(module).items()


@dataclass(frozen=True)
class Recipe:
    """How the kernels compute one module's result."""

    confirmed: Snapshot

    def run(self, module: Module, input: Tensor) -> Tensor | None:
        """None leaves the call to the module's own `forward`."""
        raise NotImplementedError


def suits_kernels(*tensors: object) -> bool:
    """Only in eager calls: compilers do as well with the module's own code."""
    return kernels(*tensors) is extension


def stand_in(module: Module, kind: type[Module], attributes: dict[str, Any]) -> Module:
    """A module that shares all that this one holds, but for `attributes`, which hide those of their names."""
    other = object.__new__(kind)
    object.__setattr__(other, "__dict__", vars(module) | attributes)
    return other


def call(module: Module, attributes: dict[str, Any], input: Tensor) -> Tensor:
    """Its own `forward` on a stand-in, with the same random numbers each time. It must set no attribute."""
    containers = {
        name: value.copy() for name, value in vars(module).items() if type(value) in (dict, list, set)
    }
    other = stand_in(module, class_of(module), containers | attributes)
    before = _state(other)
    with torch.random.fork_rng(devices=[]):
        output = type(other).forward(other, input.clone())
    if _state(other) != before or not isinstance(output, Tensor):
        raise TypeError("not a function from one tensor to another")
    return output


def _state(module: Module) -> dict[str, object]:
    return {
        name: list(map(id, value.values())) if type(value) is dict else id(value)
        for name, value in vars(module).items()
    }


def is_close(got: Tensor, want: Tensor, units: float) -> bool:
    """Each element, to within `units` of its own size plus that of a typical one."""
    got, want = got.detach().double(), want.detach().double()
    return got.shape == want.shape and bool(
        ((got - want).abs() <= units * (want.abs() + want.abs().median())).all()
    )


def attempt(probe: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result | None]:
    """Runs a probe apart from the user's settings and random numbers. One that raises has found nothing."""

    @functools.wraps(probe)
    def run(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result | None:
        with (
            torch.random.fork_rng(devices=[]),
            torch.device("cpu"),
            torch.inference_mode(False),
            torch.autocast("cpu", enabled=False),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(0)
            try:
                return probe(*arguments, **keywords)
            except Exception:
                return None

    return run
