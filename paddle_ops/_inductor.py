"""Registers our decompositions with Inductor, once something else has imported that: it takes seconds."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from paddle_ops._decompositions import DECOMPOSITIONS
from paddle_ops._torch_internals import DECOMPOSITION_TABLE, register_decompositions


class _RegisterOnImport:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != DECOMPOSITION_TABLE:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        assert spec and spec.loader
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            register_decompositions(DECOMPOSITIONS)

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


if DECOMPOSITION_TABLE in sys.modules:
    register_decompositions(DECOMPOSITIONS)
else:
    sys.meta_path.insert(0, _RegisterOnImport())
