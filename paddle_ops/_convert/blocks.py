"""A projection with the activation or gate after it, and `Conv1D`, which is a Linear with a `[K, N]` weight."""

from collections import Counter
from typing import Any

from torch import Tensor
from torch.nn import Module

from paddle_ops._convert.algebra import ACTIVATION_FORMS, Polynomial, X, elementwise
from paddle_ops._convert.program import Unreadable, Value, substitute, values_in
from paddle_ops._convert.reader import Reader
from paddle_ops._interop.internals import weight_and_bias
from paddle_ops._ops.linear import fc, gated_linear, linear
from paddle_ops.nn._linear import Linear

# torch saves the result of these three, as our kernel does. A longer formula for one of them would not.
_SAVES_ITS_RESULT = ("relu", "sigmoid", "tanh")


def _run_linear(module: Module, input: Tensor, activation: str) -> Tensor:
    return linear(input, *weight_and_bias(module, Linear), activation)


def _run_gate(gate: Module, up: Module, input: Tensor, activation: str) -> Tensor:
    (gate_weight, gate_bias), (up_weight, up_bias) = weight_and_bias(gate, Linear), weight_and_bias(up, Linear)
    if gate_weight.shape != up_weight.shape:  # the product broadcasts
        return linear(input, gate_weight, gate_bias, activation) * linear(input, up_weight, up_bias)
    return gated_linear(input, gate_weight, up_weight, gate_bias, up_bias, activation)


def _run_conv1d(weight: Tensor, bias: Tensor, input: Tensor, activation: str | None) -> Tensor:
    if input.dim() < 2:
        return linear(input, weight.t(), bias, activation)
    return fc(input, weight, bias, activation, in_num_col_dims=input.dim() - 1)


def _fits_conv1d(weight: Tensor, bias: Tensor, width: int) -> bool:
    return weight.dim() == 2 and bias.shape == weight.shape[1:] == (width,)


def _term(value: Any) -> Any:
    """A computation as nested tuples, with one spelling for sizes and reshapes."""
    if type(value) in (tuple, list):
        return tuple(map(_term, value))
    if type(value) is not Value or value.kwargs or value.op not in ("size", "shape", "getitem", "add", "view", "reshape", "addmm"):
        return value
    if value.op in ("size", "shape"):
        return ("getitem", ("size", value.args[0]), value.args[1]) if value.args[1:] else ("size", value.args[0])
    if value.op in ("view", "reshape"):
        return "view", value.args[0], *_term(value.args[1:])
    return value.op, *_term(value.args)


class Block:
    """Raises Unreadable unless some of the steps that were read can run as one kernel."""

    def __init__(self, reader: Reader, result: Any) -> None:
        self.reader, self.result = reader, result
        self._ups: list[Value] = []
        self.descriptions: list[tuple[str, list[Value]]] = []
        self._uses = Counter(values_in(result) + [each for step in reader.steps for each in step.operands()])
        self._steps = list(reader.steps)
        if operands := self._as_conv1d(reader.steps, result, reader.args[0]):
            self._steps = [Value(result.name, target=_run_conv1d, args=(*operands, None))]
            return
        for step in reader.steps:
            if step in self._steps:
                self._fuse(step)
        if not self.descriptions:
            raise Unreadable("no Linear's result goes straight to an activation of ours, and only there")

    def is_gate(self, parts):
        return len(parts) > 1 and parts[-1] in self._ups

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
                is_flat = x is input and rows == ("view", x, -1, ("getitem", ("size", x), -1)) and leading == slice(None, -1)
                has_more = any(step.op not in ("size", "shape", "getitem", "add", "view", "reshape") for step in steps if step is not product)
                if is_flat and not has_more and type(width) is not tuple and not values_in(width)[:1] == [x] and self.reader.ask(_fits_conv1d, weight, bias, width):
                    return weight, bias, x
        return None

    def _fuse(self, step: Value) -> None:
        if step.op == "projection":
            target, operands = _run_linear, (step.target, *step.args)
        elif step.body and len(step.args) == 1 and (found := self._as_conv1d(step.body, step.result, step.args[0])):
            target, operands = _run_conv1d, found  # type: ignore[assignment]
        else:
            return
        name, parts = self._activation_after(step)
        if name is None:
            return
        parts = [step, *parts]
        if step.op == "projection" and (gate := self._gate_after(parts[-1], step.args[0])) and self._are_adjacent(parts + gate):
            parts += gate
            self._ups.append(gate[0].target)
            target, operands = _run_gate, (step.target, gate[0].target, *step.args)  # type: ignore[assignment]
        if not self._are_adjacent(parts):
            return

        last = parts[-1]
        fused = [Value(last.name, target=target, args=(*operands, name))]
        # Under autocast, a power in the activation makes it float32. A Linear would only cast that back.
        has_power = any(each.op == "pow" for part in parts for each in [part, *(part.body or [])])
        if has_power and any(each.op != "projection" for each in self._users(last) + [self.result] * (last in values_in(self.result)) if type(each) is Value) | (last in values_in(self.result)):
            if (dtype := self.reader.dtype_of(last)) != self.reader.dtype_of(step):
                fused.append(Value(last.name, target="to()", args=(fused[0], dtype)))
                fused[0].name = self.reader.new_name()
        start = min(map(self._steps.index, parts))
        self._steps[start : start + len(parts)] = fused
        self.descriptions.append((name, [part.target for part in parts if part.op in ("projection", "module")]))

    def _users(self, value: Value) -> list[Value]:
        return [step for step in self.reader.steps if value in step.operands()]

    def _are_adjacent(self, parts: list[Value]) -> bool:
        """Nothing runs between the parts, so nothing can change what they read."""
        positions = sorted(self._steps.index(part) for part in parts if part in self._steps)
        return len(positions) == len(parts) == positions[-1] - positions[0] + 1

    def _activation_after(self, projection: Value) -> tuple[str | None, list[Value]]:
        """The longest run of steps that is an activation of the projection, and whose other values nobody sees."""
        forms, parts = {projection: X}, []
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
            is_simple = len(every_op) == 1 or not (name in _SAVES_ITS_RESULT or any(op.endswith("_") for op in every_op))
            if name and is_private and is_simple:
                found = name, steps
        return found

    def _evaluate(self, step: Value, forms: dict[Value, Polynomial]) -> list[str]:
        """Adds the step's form to `forms`. Returns the operations that it runs, with `_` after one in place."""
        if step.body is not None:
            ops = [op for each in step.body for op in self._evaluate(each, forms)]
            if type(step.result) is not Value or step.result not in forms:
                raise Unreadable("a child returns something else than a tensor")
            forms[step] = forms[step.result]
            return ops
        op = step.op or ""
        args, kwargs = substitute((step.args, step.kwargs), lambda value: forms.get(value) or self.reader.pin(value))
        forms[step] = elementwise(op.removesuffix("_"), args, kwargs)
        is_in_place = op in ("relu", "silu") and (kwargs.get("inplace") or args[1:] == (True,))
        return [op + "_" * bool(is_in_place)]

    def _gate_after(self, activated: Value, input: Any) -> list[Value]:
        """Another projection of the same input, and its product with the activation."""
        match self._users(activated):
            case [Value(op="mul", args=(Value() as left, Value() as right)) as product] if self._uses[activated] == 1:
                up = right if left is activated else left
                if up.op == "projection" and up.args[0] is input and self._uses[up] == 1:
                    return [up, product]
        return []
