"""Under Inductor, our private operators turn back into their formulas, unless their kernels win.

Inductor cannot fuse through a kernel of ours, which costs a pass over memory on either side. Each op's file
says at which sizes its kernel wins more than that. Inductor takes seconds to import, so the formulas are
registered only once something else has imported it.
"""

import hashlib
import importlib.machinery
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from paddle_ops._interop.routing import Function, formula_of
from paddle_ops._loading import build

_TABLE = "torch._inductor.decomposition"

# Softmax is 1.2 to 1.6 times as fast as Inductor's at 32,000, and 0.8 at 16,384, where Inductor still reads a
# row once. All such ratios are from an H100, beside an elementwise neighbour that Inductor fuses.
LONG_ROW = 30_000
# Inductor spreads a few long rows over several launches, and our backward layer_norm takes up to 32 in one.
_FEW_ROWS = 32

decompositions: dict[Any, Callable[..., Any]] = {}


def is_known(condition: Any) -> bool:
    """False for a size that may vary, since asking about that one would add a guard."""
    if isinstance(condition, torch.SymBool):
        return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)
    return condition is True  # under torch.jit.trace it is a tensor


def has_few_rows(input: torch.Tensor, width: int) -> bool:
    return is_known(input.numel() <= _FEW_ROWS * width)


def can_pass_a_dtype() -> bool:
    """An AOTInductor package hands a custom operator the wrong dtype: float64 for float32, in torch 2.11."""
    from torch._inductor.virtualized import V

    return V.aot_compilation is not True


def private_formula(
    name: str, keeps_kernel: Callable[..., bool] | None = None
) -> Callable[[Function], Function]:
    """Registers a private operator's formula. `keeps_kernel` takes the same arguments, all by position."""
    operator = getattr(torch.ops.paddle_ops, name).default

    def register(formula: Function) -> Function:
        def decompose(*arguments: Any) -> Any:
            if not (keeps_kernel and keeps_kernel(*arguments)):
                return formula(*arguments)
            from torch._inductor import lowering

            # Inductor calls an operator that has a decomposition only once it has been told that it may.
            if operator not in lowering.lowerings:
                lowering.make_fallback(operator, lowering.constrain_to_fake_tensors, override_decomp=True)
            return NotImplemented

        decompositions[operator] = decompose
        return formula_of(name)(formula)

    return register


def _register(table: ModuleType) -> None:
    for operator, decomposition in decompositions.items():
        table.register_decomposition(operator)(decomposition)
    table.fast_random_decomps.cache_clear()  # a copy of the table, if something was compiled already
    _mark_caches()


def _mark_caches() -> None:
    """Inductor's caches are keyed on its settings, and on a graph that holds only our operators' names."""
    digest = hashlib.sha256(build["version"].encode())
    package = Path(__file__).parent.parent
    for file in sorted([*package.glob("_ops/*.py"), *package.glob("_build/sources/binding/*/*")]):
        digest.update(file.read_bytes())
    settings, mark = sys.modules["torch._inductor.config"], {"paddle_ops": digest.hexdigest()}
    name = "unsafe_marked_cacheable_functions"
    # In torch 2.16 each thread starts from the default, and notices a later change only if it is assigned.
    settings._config[name].default.update(mark)
    setattr(settings, name, getattr(settings, name) | mark)


class _RegisterOnImport:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _TABLE else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        # Somebody may only be asking whether the module exists, so this finder stays until it is loaded.
        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            sys.meta_path.remove(self)
            _register(module)

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register_when_imported() -> None:
    if _TABLE in sys.modules:
        _register(sys.modules[_TABLE])
    else:
        sys.meta_path.insert(0, _RegisterOnImport())
