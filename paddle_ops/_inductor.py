"""Registers our decompositions with Inductor, once something else has imported that: it takes seconds."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from paddle_ops._decompositions import DECOMPOSITIONS

_TABLE_MODULE = "torch._inductor.decomposition"


def _or_kernel(operator: Any, decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor calls an operator that has a decomposition only once it has been told that it may."""

    def decompose(*arguments: Any) -> Any:
        from torch._inductor import lowering  # which imports the table, and so cannot come before it

        results = decomposition(*arguments)
        if results is NotImplemented and operator not in lowering.lowerings:
            lowering.make_fallback(operator, lowering.constrain_to_fake_tensors, override_decomp=True)
        return results

    return decompose


def _register(table: ModuleType) -> None:
    for operator, decomposition in DECOMPOSITIONS.items():
        table.register_decomposition(operator)(_or_kernel(operator, decomposition))
    table.fast_random_decomps.cache_clear()  # a copy of the table, if something was compiled already


class _RegisterOnImport:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != _TABLE_MODULE:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        assert spec and spec.loader
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register(module)

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


if _TABLE_MODULE in sys.modules:
    _register(sys.modules[_TABLE_MODULE])
else:
    sys.meta_path.insert(0, _RegisterOnImport())
