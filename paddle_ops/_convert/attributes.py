"""Python's attribute lookup, which here runs none of the user's code, and guards each place it looks."""

from dataclasses import dataclass
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.nn import Module

from paddle_ops._convert.program import ABSENT, Bound, Program, Unreadable, Value, example_of
from paddle_ops._convert.source import static_attribute
from paddle_ops._interop.internals import MODULE_REGISTRIES


class Absent(Unreadable):
    """An attribute does not exist, which `hasattr` and `getattr` can take."""


@dataclass
class Super:
    kind: type
    instance: Value


class Attributes(Program):
    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def entry(self, mapping: Any, code: str, name: str) -> Any:
        if name in mapping:
            return self.load(mapping[name], f"{code}[{name!r}]")
        self.require(f"{name!r} not in {code}")
        return ABSENT

    def class_attribute(self, kind: type, name: str, after: type | None = None) -> Any:
        classes = kind.__mro__[kind.__mro__.index(after) + 1 if after else 0 : -1]
        # SimpleNamespace adds nothing to the lookup of `object`, which is last.
        for each in (each for each in classes if each is not SimpleNamespace):
            members = self.members_of(each)
            found = vars(each).get(name)
            # A converted module computes what its original class does, so we read that.
            if type(found) is FunctionType and found.__globals__["__name__"].startswith("paddle_ops."):
                self.require(f"{members}[{name!r}] is {self.constant(found)}")
            elif (found := self.entry(vars(each), members, name)) is not ABSENT:
                return found
        return ABSENT

    def attribute(self, owner: Any, name: str) -> Any:
        if name.startswith("__") and not name.endswith("__"):
            raise Unreadable(f"it reads the private name {name}")
        if issubclass(type(owner), ModuleType):
            found = self.entry(vars(owner), self.constant(vars(owner)), name)
        elif type(owner) is type:  # as in `nn.LayerNorm.forward(self, x)`
            found = self.class_attribute(owner, name)
            example = example_of(found)
            found = found if type(example) is FunctionType else self._bind(found, None)
        elif type(owner) is SimpleNamespace:
            found = getattr(owner, name, ABSENT)
        elif type(owner) is Super and name == "__getattribute__":
            found = self.class_attribute(type(owner.instance.example), name, owner.kind)
            return Bound(object.__getattribute__ if found is ABSENT else found, (owner.instance,))
        elif type(owner) is Super:
            found = self._bind(
                self.class_attribute(type(owner.instance.example), name, owner.kind), owner.instance
            )
        elif type(owner) is Value and type(owner.example) is dict and name == "get":
            return Bound(dict.get, (owner,))
        elif type(owner) is Value and not issubclass(
            type(owner.example), (FunctionType, dict, list, str, tuple)
        ):
            return self._instance_attribute(owner, name)
        else:
            found = ABSENT
        if found is ABSENT:
            raise Unreadable(f"it reads {name}")
        return found

    def _instance_attribute(self, owner: Value, name: str) -> Any:
        kind = type(owner.example)
        lookup = self.class_attribute(kind, "__getattribute__")
        try:
            return (
                self.plain_attribute(owner, name)
                if lookup is ABSENT
                else self.call(lookup, (owner, name), {})
            )
        except Absent:
            fallback = self.class_attribute(kind, "__getattr__")
            if fallback is ABSENT:
                raise
        if fallback is not vars(Module)["__getattr__"]:
            return self.call(fallback, (owner, name), {})
        for registry in MODULE_REGISTRIES:
            members = vars(owner.example)[registry]
            found = self.entry(
                members, self.alias(f"{self.alias(f'{owner.name}.__dict__')}[{registry!r}]"), name
            )
            if found is not ABSENT:
                return found
        raise Absent(f"it has no attribute {name}")

    def plain_attribute(self, owner: Value, name: str) -> Any:
        """`object.__getattribute__`."""
        kind = type(owner.example)
        if not kind.__dictoffset__ or name == "__class__":
            raise Unreadable(f"it reads {name} of a {kind.__name__}")
        # A class with a `__getattribute__` of its own must not be asked for its `__dict__`.
        is_usual = static_attribute(kind, "__getattribute__") is object.__getattribute__
        code = f"{owner.name}.__dict__" if is_usual else f"object.__getattribute__({owner.name}, '__dict__')"
        attributes = object.__getattribute__(owner.example, "__dict__")
        if name == "__dict__":  # transformers' configs look in there
            return self.load(attributes, code)
        in_class = self.class_attribute(kind, name)
        if type(in_class) is Value and hasattr(type(in_class.example), "__set__"):
            return self._bind(in_class, owner)
        found = self.entry(attributes, self.alias(code), name)
        found = self._bind(in_class, owner) if found is ABSENT else found
        if found is ABSENT:
            raise Absent(f"it has no attribute {name}")
        return found

    def _bind(self, member: Any, owner: Value | None) -> Any:
        """What a class's member is when an instance is asked for it."""
        example = example_of(member)
        if type(example) is FunctionType:
            return Bound(member, (owner,))
        if type(example) is property and owner:
            return self.call(self.load(example.fget, f"{member.name}.fget"), (owner,), {})
        if type(example) is staticmethod:
            return self.load(example.__func__, f"{member.name}.__func__")
        if hasattr(type(example), "__get__") and not issubclass(type(example), torch.Tensor):
            raise Unreadable(f"it reads a {type(example).__name__}")
        return member
