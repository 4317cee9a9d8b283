"""Has Dynamo turn one step of `scan` into a graph.

Dynamo lifts all that the step closed over into the graph's arguments, guards the rest, and refuses a side
effect inside a higher-order operator. The step's graph lies between two markers in such an operator, which
hands it to `_scan_of` when it runs. So eager calls and torch.compile take the same way.
"""

import functools
import re
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.compiler import is_dynamo_compiling

from paddle_ops._interop.internals import flatten, unflatten
from paddle_ops._loading import extension
from paddle_ops._scan import fusion, loop
from paddle_ops._scan.terms import post_order

Step = Callable[[Any, Any], Any]

# ---- The markers. They run only on Dynamo's fake tensors, and no stored program holds them.

_library = torch.library.Library("paddle_ops", "FRAGMENT")
_library.define("_scan_enter(Tensor[] init, Tensor[] xs) -> Tensor[]")
_library.define(
    "_scan_leave(Tensor[] states, Tensor[] outputs, Tensor[] init, Tensor[] xs, bool reverse, "
    "Tensor? lengths) -> Tensor[]"
)


@torch.library.impl(_library, "_scan_enter", "CompositeImplicitAutograd")
def _enter(init: list[Tensor], xs: list[Tensor]) -> list[Tensor]:
    # A later state may need a gradient though the first does not. Dynamo would drop a custom backward then.
    states = [each + each.new_zeros((), requires_grad=each.is_floating_point()) for each in init]
    return [each.clone(memory_format=torch.contiguous_format) for each in (*states, *(x[0] for x in xs))]


@torch.library.impl(_library, "_scan_leave", "CompositeImplicitAutograd")
def _leave(states: list[Tensor], outputs: list[Tensor], _: Any, xs: list[Tensor], *__: Any) -> list[Tensor]:
    ys = [y.expand(xs[0].shape[0], *y.shape) for y in outputs]
    return [each.clone(memory_format=torch.contiguous_format) for each in (*states, *ys)]


_ENTER, _LEAVE = torch.ops.paddle_ops._scan_enter.default, torch.ops.paddle_ops._scan_leave.default

# ---- What Dynamo traces.


def _is_constant(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True
    return function


@_is_constant
def is_for_kernels(device: torch.device) -> bool:
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        return device.type == "cuda" or extension.suits_kernels(torch.empty(0, device=device))


@_is_constant
def _count_random_calls() -> int:
    """Dynamo would draw from Python's `random` once, before the graph runs."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return len(InstructionTranslator.current_tx().output.random_calls)


@functools.cache
def _give_gru_cell_fake_kernels() -> torch.library.Library:
    """torch has only the LSTM's, and without these Dynamo cannot trace an `nn.GRUCell` on a GPU."""

    def forward(of_input: Tensor, of_state: Tensor, h: Tensor, *_: Any) -> Any:
        return h.new_empty(h.shape), h.new_empty(h.shape[0], 5 * h.shape[1])

    def backward(grad: Tensor, saved: Tensor, has_bias: bool) -> Any:
        batch, gates = grad.shape[0], 3 * grad.shape[1]
        of_biases = [grad.new_empty(gates) if has_bias else None for _ in range(2)]
        return (
            grad.new_empty(batch, gates),
            grad.new_empty(batch, gates),
            grad.new_empty(grad.shape),
            *of_biases,
        )

    library = torch.library.Library("aten", "IMPL")
    for name, kernel in {"_thnn_fused_gru_cell": forward, "_thnn_fused_gru_cell_backward": backward}.items():
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "Meta"):
            library.impl(name, kernel, "Meta")
    return library


@_is_constant
def _prepare_tracing() -> None:
    _give_gru_cell_fake_kernels()


def _between_markers(step: Step, init: Any, xs: Any, reverse: bool, lengths: Tensor | None) -> Any:
    """Gives back nothing but one input if the step changes its state's shape or dtype."""
    (states, of_states), (inputs, of_inputs) = flatten(init), flatten(xs)
    first, draws = _ENTER(states, inputs), _count_random_calls()
    after, y = loop.call(
        step, unflatten(first[: len(states)], of_states), unflatten(first[len(states) :], of_inputs)
    )
    if _count_random_calls() != draws:
        torch._dynamo.graph_break("it calls Python's random")
    next_states, (outputs, of_outputs) = flatten(after)[0], flatten(y)
    if any(
        new.shape != old.shape or new.dtype != old.dtype for new, old in zip(next_states, states, strict=True)
    ):
        return [states[0].clone()]
    results = _LEAVE(
        next_states, [each for each in outputs if each is not None], states, inputs, reverse, lengths
    )
    ys = iter(results[len(states) :])
    return unflatten(results[: len(states)], of_states), unflatten(
        [None if each is None else next(ys) for each in outputs], of_outputs
    )


def _try_scan(step: Step, init: Any, xs: Any, reverse: bool, lengths: Tensor | None) -> Any:
    from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper

    results = dynamo_bypassing_wrapper(_scan_of, lambda: _between_markers(step, init, xs, reverse, lengths))
    return results if isinstance(results, tuple) else None


def _traced(step: Step, init: Any, xs: Any, reverse: bool, lengths: Tensor | None) -> Any:
    if not is_dynamo_compiling():  # it has been switched off
        return None
    _prepare_tracing()
    results = _try_scan(step, init, xs, reverse, lengths)
    if results is not None:
        return results

    # Autocast or broadcasting changes the state in the first step, so that one runs apart.
    inputs, of_inputs = flatten(xs)
    steps = inputs[0].shape[0]
    state, y = loop.advance(step, init, xs, steps - 1 if reverse else 0, lengths)
    rest = unflatten([x[:-1] if reverse else x[1:] for x in inputs], of_inputs)
    left = (
        None if lengths is None else (lengths.clamp(max=steps - 1) if reverse else (lengths - 1).clamp(min=0))
    )
    results = _try_scan(step, state, rest, reverse, left)
    if results is None:
        torch._dynamo.graph_break("its state's shape or dtype keeps changing")
    outputs, of_outputs = flatten(y)
    ys = []
    for first, others in zip(outputs, flatten(results[1])[0], strict=True):
        joined = (
            None if first is None else torch.cat([others, first[None]] if reverse else [first[None], others])
        )
        ys.append(joined if joined is None or lengths is None else loop.without_padding(joined, lengths))
    return results[0], unflatten(ys, of_outputs)


# ---- From Dynamo's graph to a scan.


def _extract(
    module: fx.GraphModule, inputs: Sequence[fx.Node], output: Any, also: Iterable[fx.Node] = ()
) -> Any:
    """The function from some nodes to others, which runs `also` for their effects."""
    roots = [*also]
    fx.map_arg(output, roots.append)
    needed = {*post_order(roots, lambda node: [] if node in inputs else node.all_input_nodes)} - {*inputs}
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in module.graph.nodes:
        if node in needed:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg(output, copies.__getitem__))
    forward = fx.GraphModule(module, graph).forward
    return lambda *given: forward(*given)  # a graph cannot call a bound method


def _find_refusal(nodes: Iterable[fx.Node]) -> str | None:
    """What decides gradients above the dispatcher, where no recording would see it."""
    for node in nodes:
        name = getattr(node.target, "__name__", node.target)
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            return (
                "calls a custom autograd function" if name == "autograd_function_apply" else f"calls {name}"
            )
        if name in (
            "_set_grad_enabled",
            "_enter_inference_mode",
            "_get_data_attr",
            "register_hook",
            "requires_grad_",
        ):
            return "changes what autograd records"
    return None


def _scan_of(module: Any) -> Callable[..., Any]:
    """The function that stands in for the graph of `_between_markers`."""
    if not isinstance(module, fx.GraphModule):  # Dynamo has refused the step, and runs the operator as it is
        return lambda: None
    if "paddle_ops" not in module.meta:
        module.meta["paddle_ops"] = _build_scan(module)
    return module.meta["paddle_ops"]


def _build_scan(module: fx.GraphModule) -> Callable[..., Any]:
    nodes = list(module.graph.nodes)
    arguments = [node for node in nodes if node.op == "placeholder"]
    markers = {node.target: node for node in nodes if node.target in (_ENTER, _LEAVE)}
    if _LEAVE not in markers:
        return _extract(module, arguments, nodes[-1].args[0])
    enter, leave = markers[_ENTER], markers[_LEAVE]
    region = nodes[nodes.index(enter) + 1 : nodes.index(leave)]
    # The count of steps stays out, or each would need a program of its own.
    captured = [
        node
        for node in arguments
        if any(user in region for user in node.users) or node in (*leave.args[0], *leave.args[1])
    ]
    forward = _extract(module, [*captured, enter], leave.args[:2], region)
    step = fusion.CapturedStep(
        _name_of_step(region), lambda own, states, x: forward(*own, [*states, *x]), _find_refusal(region)
    )
    operands = _extract(module, arguments, (captured, *leave.args[2:]))
    finish = _extract(module, [*arguments, leave], nodes[-1].args[0])

    def scan(*given: Any) -> Any:
        own, init, xs, reverse, lengths = operands(*given)
        return finish(*given, step.scan(own, list(init), list(xs), reverse, lengths))

    return scan


def _name_of_step(nodes: Iterable[fx.Node]) -> str:
    """By the frame that `loop.call` enters."""
    traces = "".join(node.meta.get("stack_trace") or "" for node in nodes)
    frame = re.search(r'loop\.py", line \d+, in call\n.*?File "([^"]*)", line (\d+), in (\S+)', traces, re.S)
    return "{2} ({0}:{1})".format(*frame.groups()) if frame else "a step"


# ---- Eager calls.


def _backend(module: fx.GraphModule, _: Any) -> Any:
    """Runs the graph as it is, but without the operator's own 20 us."""
    for node in module.graph.nodes:
        if node.target is torch.ops.higher_order.dynamo_bypassing_wrapper:
            node.target, node.args = _scan_of(getattr(module, node.args[1].target)), node.args[2:]
    module.recompile()
    return module.forward


class _Compiled:
    """`_traced` for the steps that share some code. It has its own code, which is what Dynamo caches on."""

    def __init__(self) -> None:
        copy = types.FunctionType(_traced.__code__.replace(), globals())
        self.run: Any = torch.compile(copy, backend=_backend, fullgraph=True)
        # By default a hook that is added later goes unnoticed, and a float that changes becomes a tensor.
        self.configure = torch._dynamo.config._make_closure_patcher(
            skip_nnmodule_hook_guards=False, specialize_float=True, recompile_limit=64, suppress_errors=False
        )


@functools.cache
def _compiled_for(code: Any) -> _Compiled:
    return _Compiled()


def _code_of(step: Any) -> Any:
    while isinstance(step, functools.partial):
        step = step.func
    return getattr(step, "__code__", type(step))


def run(step: Step, init: Any, xs: Any, reverse: bool, lengths: Tensor | None) -> Any:
    """The results of `scan`, or None if it is left to the loop."""
    if is_dynamo_compiling():
        return _traced(step, init, xs, reverse, lengths)
    code = _code_of(step)
    compiled = _compiled_for(code)
    if compiled.run is None:
        return None
    restore = compiled.configure()
    try:
        return compiled.run(step, init, xs, reverse, lengths)
    except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
        reason = str(error.__cause__ or error).strip()
    finally:
        restore()
    # If the step is at fault, the loop says so in torch's usual words, and a mended one is tried again.
    results = loop.run(step, init, xs, reverse, lengths)
    compiled.run = None
    fusion.warn_once(getattr(code, "co_name", str(code)), f"cannot be traced: {reason}")
    return results
