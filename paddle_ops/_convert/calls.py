"""Runs a call through the program that was read for calls like it, or reads a new one."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from paddle_ops._convert.program import MISS, Unreadable
from paddle_ops._convert.reader import Reader
from paddle_ops._interop.routing import formulas, route
from paddle_ops._interop.tracers import outside_graphs
from paddle_ops._loading import extension

# A model needs a program for each width, dtype and mode of a class. The oldest go beyond this count.
_MOST_PROGRAMS = 32


class Programs:
    """The programs of one class or function, with the last one that was used first.

    `recognise(reader, result)` gives an object whose `steps()` compute the result on our kernels, or raises
    Unreadable. The program then returns `own_code`.
    """

    def __init__(self, recognise: Callable[[Reader, Any], Any], own_code: str, **constants: Any) -> None:
        self._recognise, self._own_code, self._constants = recognise, own_code, constants
        self._programs: list[Callable[..., Any]] = []

    @staticmethod
    def suit(input: object) -> bool:
        """Only eager calls do, since compilers do as well with the module's own code."""
        is_plain = not is_dynamo_compiling() and type(input) in (Tensor, Parameter)
        return is_plain and route(input) is not formulas and extension.suits_kernels(input)

    def run(self, root: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        programs = self._programs
        for program in programs:
            result = program(root, args, kwargs)
            if result is not MISS:
                # Two programs often take turns, so only a later one moves up.
                if program is not programs[0] and program is not programs[1]:
                    self._programs = [program, *(each for each in programs if each is not program)]
                return result
        program = _read(self, root, args, kwargs)
        self._programs = [program, *programs[: _MOST_PROGRAMS - 1]]
        result = program(root, args, kwargs)
        # Another thread may have changed the module meanwhile.
        return self._own_program(Reader())(root, args, kwargs) if result is MISS else result

    def _own_program(self, reader: Reader) -> Callable[..., Any]:
        return reader.compile(
            [],
            self._own_code.format(**{name: reader.constant(each) for name, each in self._constants.items()}),
        )


@outside_graphs
def _read(programs: Programs, root: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
    reader = Reader()
    try:
        result = reader.read(root, args, kwargs)
        return reader.compile(programs._recognise(reader, result).steps(), reader.code(result))
    except Unreadable:
        return programs._own_program(reader)
