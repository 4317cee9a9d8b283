"""A projection with the activation or gate after it, and `Conv1D`, a Linear with a `[K, N]` weight."""

from collections import Counter
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from paddle_ops._convert.algebra import ACTIVATION_FORMS, Polynomial, X, elementwise
from paddle_ops._convert.program import Unreadable, Value, example_of, substitute, values_in
from paddle_ops._convert.reader import Reader
from paddle_ops._interop.internals import weight_and_bias
from paddle_ops._interop.routing import route
from paddle_ops._ops.linear import gated_linear, linear
from paddle_ops.nn._linear import Linear

# torch saves the result of these three, as our kernel does. A longer formula for one of them would not.
_SAVES_ITS_RESULT = ("relu", "sigmoid", "tanh")
_RESHAPING = ("size", "shape", "getitem", "add", "view", "reshape")


def _run_linear(module: Module, input: Tensor, activation: str) -> Tensor:
    return linear(input, *weight_and_bias(module, Linear), activation)


def _run_gate(gate: Module, up: Module, input: Tensor, activation: str) -> Tensor:
    (gate_weight, gate_bias), (up_weight, up_bias) = (
        weight_and_bias(gate, Linear),
        weight_and_bias(up, Linear),
    )
    if gate_weight.shape != up_weight.shape:  # the product broadcasts
        return linear(input, gate_weight, gate_bias, activation) * linear(input, up_weight, up_bias)
    return gated_linear(input, gate_weight, up_weight, gate_bias, up_bias, activation)


def _run_conv1d(weight: Tensor, bias: Tensor, input: Tensor, activation: str | None) -> Tensor:
    if (rank := input.dim()) < 2:
        return linear(input, weight.t(), bias, activation)
    return route(input, weight, bias).fc(input, weight, bias, activation, rank - 1, False)


def _fits_conv1d(weight: Tensor, bias: Tensor, width: int) -> bool:
    return len(shape := weight.shape) == 2 and shape[1] == width and bias.shape == (width,)


class Fusion(NamedTuple):
    """The children that run as one kernel."""

    projection: Value
    activation: str
    activation_module: Value | None
    up: Value | None


def _term(value: Any) -> Any:
    """A computation as nested tuples, with one spelling for sizes and reshapes."""
    if type(value) in (tuple, list):
        return tuple(map(_term, value))
    if type(value) is not Value or value.kwargs or value.op not in (*_RESHAPING, "addmm"):
        return value
    if value.op in ("size", "shape"):
        return (
            ("getitem", ("size", value.args[0]), value.args[1]) if value.args[1:] else ("size", value.args[0])
        )
    if value.op in ("view", "reshape"):
        return "view", value.args[0], *_term(value.args[1:])
    return value.op, *_term(value.args)


class Block:
    """Raises Unreadable unless some of the steps that were read can run as one kernel."""

    def __init__(self, reader: Reader, result: Any) -> None:
        self.reader, self.result = reader, result
        self.fusions: list[Fusion] = []
        self._uses = Counter(values_in(result) + [each for step in reader.steps for each in step.operands()])
        self._steps = list(reader.steps)
        if operands := self._as_conv1d(reader.steps, result, reader.args[0]):
            self._steps = [Value(result.name, target=_run_conv1d, args=(*operands, None))]
            return
        for step in reader.steps:
            if step in self._steps:
                self._fuse(step)
        if not self.fusions:
            raise Unreadable("no Linear's result goes straight to an activation of ours, and only there")

    def steps(self) -> list[Value]:
        return self._steps

    def _as_conv1d(self, steps: list[Value], result: Any, input: Any) -> tuple[Any, ...] | None:
        """The weight, bias and input of `addmm(bias, x.view(-1, K), weight).view(*x.shape[:-1], N)`."""
        match _term(result):
            case ("view", Value(op="addmm") as product, ("add", ("getitem", ("size", x), leading), (width,))):
                pass
            case _:
                return None
        match _term(product):
            case ("addmm", Value() as bias, rows, Value() as weight) if not (bias.is_step or weight.is_step):
                is_flat = rows == ("view", x, -1, ("getitem", ("size", x), -1)) and leading == slice(None, -1)
                is_all = all(step is product or step.op in _RESHAPING for step in steps)
                is_number = type(example_of(width)) is int
                if x is input and is_flat and is_all and is_number:
                    return (weight, bias, x) if self.reader.ask(_fits_conv1d, weight, bias, width) else None
        return None

    def _fuse(self, step: Value) -> None:
        target: Any = _run_linear
        operands = (step.target, *step.args) if step.op == "projection" else None
        if step.body and len(step.args) == 1:
            target, operands = _run_conv1d, self._as_conv1d(step.body, step.result, step.args[0])
        name, activation = self._activation_after(step) if operands else (None, [])
        if operands is None or name is None:
            return
        parts = [step, *activation]
        gate = self._gate_after(parts[-1], step.args[0]) if step.op == "projection" else []
        up = gate[0].target if gate and self._are_adjacent(parts + gate) else None
        if up:
            parts, target, operands = parts + gate, _run_gate, (step.target, up, *step.args)
        if not self._are_adjacent(parts):
            return
        fused = Value(parts[-1].name, target=target, args=(*operands, name))
        start = min(map(self._steps.index, parts))
        self._steps[start : start + len(parts)] = self._with_dtype_of(parts, fused)
        module = next((each.target for each in activation if each.op == "module"), None)
        self.fusions.append(Fusion(step.target, name, module, up))

    def _with_dtype_of(self, parts: list[Value], fused: Value) -> list[Value]:
        """Under autocast, a power in the activation makes it float32. A Linear would only cast that back."""
        last = parts[-1]
        has_power = any(each.op == "pow" for part in parts for each in [part, *(part.body or [])])
        only_feeds_linears = sum(map(self._is_linear, self.reader.users_of(last))) == self._uses[last]
        if (
            not has_power
            or only_feeds_linears
            or self.reader.dtype_of(last) == self.reader.dtype_of(parts[0])
        ):
            return [fused]
        fused.name = self.reader.new_name()
        return [fused, Value(last.name, target="to()", args=(fused, self.reader.dtype_of(last)))]

    def _is_linear(self, step: Value) -> bool:
        is_conv1d = step.body and step.args and self._as_conv1d(step.body, step.result, step.args[0])
        return step.op == "projection" or bool(is_conv1d)

    def _are_adjacent(self, parts: list[Value]) -> bool:
        """Nothing runs between the parts, so nothing can change what they read."""
        positions = sorted(self._steps.index(part) for part in parts if part in self._steps)
        return len(positions) == len(parts) == positions[-1] - positions[0] + 1

    def _activation_after(self, projection: Value) -> tuple[str | None, list[Value]]:
        """The longest run of steps that activates the projection, and whose other values nobody sees."""
        forms = {projection: X}
        parts: list[tuple[Value, list[str]]] = []
        found: tuple[str | None, list[Value]] = (None, [])
        for step in self.reader.steps[self.reader.steps.index(projection) + 1 :]:
            tensors = [each for each in step.operands() if each.is_tensor]
            if not tensors or not all(each in forms for each in tensors):
                continue
            try:
                ops = self._evaluate(step, forms)
            except Unreadable:
                break
            parts.append((step, ops))
            steps, every_op = [part for part, _ in parts], [op for _, own in parts for op in own]
            inner_uses = Counter(each for part in steps for each in part.operands())
            is_private = all(inner_uses[each] == self._uses[each] for each in [projection, *steps[:-1]])
            name = ACTIVATION_FORMS.get(forms[step])
            has_writes = any(op.endswith("_") for op in every_op)
            is_simple = len(every_op) == 1 or not (name in _SAVES_ITS_RESULT or has_writes)
            if name and is_private and is_simple:
                found = name, steps
        return found

    def _evaluate(self, step: Value, forms: dict[Value, Polynomial]) -> list[str]:
        """Adds the step's form to `forms`. Returns its operations, with `_` after one in place."""
        if step.body is not None:
            ops = [op for each in step.body for op in self._evaluate(each, forms)]
            if type(step.result) is not Value or step.result not in forms:
                raise Unreadable("a child returns something else than a tensor")
            forms[step] = forms[step.result]
            return ops
        op = step.op or ""
        args, kwargs = substitute(
            (step.args, step.kwargs), lambda value: forms.get(value) or self.reader.pin(value)
        )
        forms[step] = elementwise(op.removesuffix("_"), args, kwargs)
        is_in_place = op in ("relu", "silu") and (kwargs.get("inplace") or args[1:] == (True,))
        return [op + "_" * bool(is_in_place)]

    def _gate_after(self, activated: Value, input: Any) -> list[Value]:
        """Another projection of the same input, and its product with the activation."""
        match self.reader.users_of(activated):
            case [Value(op="mul", args=(Value() as left, Value() as right)) as product]:
                up = right if left is activated else left
                is_private = self._uses[activated] == self._uses[up] == 1
                if is_private and up.op == "projection" and up.args[0] is input:
                    return [up, product]
        return []
