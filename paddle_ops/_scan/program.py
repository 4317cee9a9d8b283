"""A whole scan, for one set of shapes: the kernels, and the operators that run once for all steps."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paddle_ops._interop.routing import formula_of
from paddle_ops._loading import extension
from paddle_ops._scan import loop
from paddle_ops._scan.cell import Arrangement, Cell, arrange
from paddle_ops._scan.lowering import Columns, Lowering, OtherWidth, Shape, Source
from paddle_ops._scan.recording import Recorder, Unfusable, Value, Varies, ancestors, replay
from paddle_ops._scan.source import generate, on_one_line
from paddle_ops._scan.terms import Term, evaluate, in_order

MOST_STATES = 8  # in blocks of units. Each takes a register, and a slot of each step

cells: dict[str, Cell] = {}  # by their source, on one line
observers: dict[object, list[str]] = {}  # each gets the source of every scan that runs


@formula_of("_scan_forward")
def _formula(source: str, *operands: Any) -> tuple[Tensor, Tensor, Tensor]:
    return cells[source].run(*operands)


class Recording(NamedTuple):
    recorder: Recorder
    captured: Sequence[Any]  # what the step closed over: values, and integers
    states: Sequence[Value]
    inputs: Sequence[Value]
    next_states: Sequence[Value]
    outputs: Sequence[Value]


def _lower(step: Recording) -> tuple[Lowering, list[Term]]:
    """The units are as many as they can be, while every tensor is whole blocks of them."""
    widths = [state.shape[-1] for state in step.states]
    units = math.gcd(*(width for width in widths if width > 1)) or 1
    refusal: Unfusable = Unfusable(f"has states of {' and '.join(map(str, widths))} values for each sequence")
    while sum(math.ceil(width / units) for width in widths) <= MOST_STATES:
        try:
            lowering = Lowering(step.recorder, step.states, units)
            return lowering, [block for state in step.next_states for block in lowering.blocks(state)]
        except OtherWidth as other:
            refusal = other
            if units == (units := math.gcd(units, other.width)):
                break
    raise refusal


class _Stage:
    """Operators that run before or after the kernels. Those that vary run on all steps at once."""

    def __init__(self, wanted: Sequence[Value], is_known: Callable[[Value], bool]) -> None:
        values = ancestors(wanted, is_known)
        missing = [value for value in values if not is_known(value)]
        self.constant = [value for value in missing if value.varies == Varies.NEVER]
        self.varying = [value for value in missing if value.varies != Varies.NEVER]
        self.given = [value for value in values if is_known(value) and value.varies != Varies.NEVER]
        self.results = [value for value in dict.fromkeys(wanted) if value in self.varying]

    def run(self, known: Mapping[Value, Tensor]) -> dict[Value, Tensor]:
        known = replay(self.constant, known)

        def one_step(*given: Tensor) -> list[Tensor]:
            found = replay(self.varying, known | dict(zip(self.given, given, strict=True)))
            return [found[value] for value in self.results]

        if self.results:
            known |= zip(
                self.results, torch.vmap(one_step)(*(known[value] for value in self.given)), strict=True
            )
        return known


class Program:
    def __init__(self, step: Recording, has_lengths: bool) -> None:
        self.step, self.batch = step, step.states[0].shape[:-1]
        if any(not state.shape or state.shape[:-1] != self.batch for state in step.states) or (
            has_lengths and not self.batch
        ):
            raise Unfusable("has states that are not [batch, units], with one batch")
        if any(
            not state.dtype.is_floating_point or state.device != step.states[0].device
            for state in step.states
        ):
            raise Unfusable("has a state that is not floating-point, or on another device")
        lowering, next_states = _lower(step)
        self.units, self.rows = lowering.units, lowering.rows

        # What only the outputs need runs afterwards, on what the kernels write of the rest.
        def is_written(value: Value) -> bool:
            return value in lowering.lowered and not value.shapes

        self.written = [value for value in ancestors(step.outputs, is_written) if is_written(value)]
        outputs = [block for value in self.written for block in lowering.blocks(value)]
        self.arranged: Arrangement = arrange(lowering.states, next_states, outputs)
        own = self.arranged
        self.operand_sources = [
            term for term in in_order(filter(None, [own.first_operand])) if term.kind == "source"
        ]
        sources = [*own.extra_inputs, *own.constants, *(each for gate in own.gates for each in gate.addends)]
        needed = [each.value for each in [*sources, *(term.data for term in self.operand_sources)]]
        weights = [columns.weight for columns in own.columns()]
        self.before = _Stage(needed + weights, lambda value: value.target is None)
        known = {*needed, *weights, *self.before.constant}
        self.after = _Stage(
            step.outputs, lambda value: value.target is None or value in known or is_written(value)
        )

        in_cell = [
            value
            for value in ancestors(step.next_states)
            if value.varies == Varies.WITH_STATE and not value.shapes
        ]
        dtypes = {value.dtype for value in [*step.states, *in_cell, *weights]}
        dtypes |= {
            value.dtype if value.shape else torch.float32 for value in needed if value.dtype.is_floating_point
        }
        if not dtypes <= {torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64}:
            raise Unfusable(f"computes in {' and '.join(sorted(map(str, dtypes)))}")
        if any(term.kind == "sum" for term in own.cell.terms):
            dtypes.add(torch.float32)  # the backward pass reads the sums from the slots
            if self.units > extension.max_reduced_units:
                raise Unfusable(f"has a norm over more than {extension.max_reduced_units} units")
        self.dtype = functools.reduce(torch.promote_types, dtypes)
        self.rounds_products = all(weight.dtype.itemsize == 2 for weight in weights)
        self.is_padded = self.units % extension.size_multiple(self.dtype.itemsize) != 0
        self.generated = generate(own.cell, self.is_padded)
        self.source = on_one_line(self.generated.source)
        cells[self.source] = own.cell

        # Neighbouring blocks of one tensor are handed over together.
        inputs = [[each for each in gate.addends if not _is_bias(each)] for gate in own.gates]
        biases = [
            [Source(each.value, (1,), (1,), each.block) for each in gate.addends if _is_bias(each)]
            for gate in own.gates
        ]
        self.input_runs = _runs(inputs + [[each] for each in own.extra_inputs], _all_moved)
        self.bias_runs = _runs(biases, _all_moved) if any(biases) else []
        self.weight_runs = _runs(own.columns(), Columns.moved)
        self.constant_runs = _runs(own.constants, Source.moved)
        self.spans = self._find_spans()

    def _find_spans(self) -> dict[tuple[Value, Shape], list[tuple[int, int]]]:
        """Each input's blocks, cut wherever a run starts or ends."""
        cuts: dict[tuple[Value, Shape], set[int]] = {}
        for first, count in self.input_runs:
            for each in first:
                held, _ = self.blocks_in(each.value, math.prod(each.own_batch))
                own = cuts.setdefault((each.value, each.own_batch), {0, held})
                own |= {each.block, each.block + count}
        return {key: list(itertools.pairwise(sorted(own))) for key, own in cuts.items()}

    def blocks_in(self, value: Value, rows: int) -> tuple[int, int]:
        """How many blocks each of its rows has, and their width: the units, or one value for all of them."""
        size = math.prod(value.shape) // rows
        width = 1 if size == 1 or value.shape[-1] == 1 else self.units
        return size // width, width

    def run(
        self,
        captured: Sequence[Any],
        init: Sequence[Tensor],
        xs: Sequence[Tensor],
        reverse: bool,
        lengths: Tensor | None,
    ) -> list[Tensor]:
        """The final states, and then the outputs."""
        for sources in list(observers.values()):
            sources.append(self.generated.source)
        step, own, steps = self.step, self.arranged, xs[0].shape[0]
        known = self.before.run(dict(zip([*step.captured, *step.inputs], [*captured, *xs], strict=True)))
        operands = _Operands(self, known, init[0], steps, reverse)
        of_rows = (
            lengths
            if lengths is None or len(self.batch) == 1
            else lengths.repeat_interleave(self.rows // self.batch[0])
        )
        first, finals, others = torch.ops.paddle_ops._scan_forward(
            self.source,
            self.generated.counts,
            operands.inputs(),
            operands.weight(),
            operands.bias(),
            operands.states(init, of_rows),
            of_rows,
            reverse,
            self.rounds_products,
            False,
        )[:3]

        in_order_of_step = sorted(
            zip(own.states, _apart(finals)[own.first_operand is not None :], strict=False)
        )
        results = self._assemble(step.states, [block for _, block in in_order_of_step], ())
        blocks = [first, *_apart(others)] if any(own.outputs) else [first]
        known |= zip(
            self.written,
            self._assemble(self.written, [blocks[at] for at in own.outputs], (steps,)),
            strict=True,
        )
        known = self.after.run(known)
        for value in step.outputs:
            y = _expanded(known[value], (steps, *value.shape))
            is_zero_past_lengths = lengths is None or (
                value in self.written and value.shape[:1] == self.batch[:1]
            )
            y = y if is_zero_past_lengths else loop.without_padding(y, lengths)  # type: ignore[arg-type]
            # Like the loop's, each result has memory of its own.
            is_own = (
                value in self.written
                and not any(y is each for each in results)
                and step.outputs.count(value) == 1
            )
            results.append(y.contiguous() if is_own else y.clone(memory_format=torch.contiguous_format))
        return results

    def _assemble(
        self, values: Sequence[Value], blocks: Sequence[Tensor], leading: tuple[int, ...]
    ) -> list[Tensor]:
        """From blocks `[*leading, rows, units]` back to tensors."""
        remaining, results = iter(blocks), []
        for value in values:
            count, width = self.blocks_in(value, self.rows)
            own = [
                block if width == self.units else block[..., :1]
                for block in itertools.islice(remaining, count)
            ]
            joined = own[0] if len(own) == 1 else torch.cat(own, -1)
            results.append(_cast(_reshaped(joined, (*leading, *value.shape)), value.dtype))
        return results


class _Operands:
    """Puts the kernels' operands together, with as few copies as it can."""

    def __init__(
        self, program: Program, known: Mapping[Value, Tensor], like: Tensor, steps: int, reverse: bool
    ) -> None:
        self.known, self.steps, self.reverse, self.own = known, steps, reverse, program.arranged
        self.program, self.rows, self.units = program, program.rows, program.units
        self.options: dict[str, Any] = {"dtype": program.dtype, "device": like.device}
        self.parts: dict[tuple[Value, Shape], Sequence[Tensor]] = {}

    def _part(self, blocks: Tensor, source: Source, count: int) -> Tensor:
        """Runs share one `split` where they can, since each `narrow` gets a gradient of the whole's size."""
        key, span = (source.value, source.own_batch), (source.block, source.block + count)
        spans = self.program.spans.get(key, [])
        if span not in spans:
            return blocks.narrow(-2, source.block, count)
        if key not in self.parts:
            self.parts[key] = blocks.split([end - start for start, end in spans], -2)
        return self.parts[key][spans.index(span)]

    def _blocks(self, source: Source, count: int = 1) -> Tensor:
        """Some neighbouring ones, as `[steps, rows, count, units]`. A constant lacks the steps."""
        tensor, is_constant = self.known[source.value], source.value.varies == Varies.NEVER
        leading = () if is_constant else (self.steps,)
        held, width = self.program.blocks_in(source.value, math.prod(source.own_batch))
        tensor = tensor.reshape(*leading, *source.own_batch, held, width)
        if count < held:
            tensor = self._part(tensor, source, count)
        if source.is_ahead:
            tensor = tensor.roll(1 if self.reverse else -1, 0)
        # A step may close over a scalar on the CPU.
        if not tensor.is_cuda or tensor.dtype != self.program.dtype:
            tensor = tensor.to(**self.options)
        tensor = _expanded(tensor, (*leading, *source.batch, count, self.units))
        return tensor if len(source.batch) == 1 else tensor.reshape(*leading, self.rows, count, self.units)

    def _sums(self, runs: Sequence[tuple[Sequence[Source], int]], shape: tuple[int, ...]) -> Tensor:
        """The blocks of each run's addends, added up, as `[*shape, blocks, units]`."""
        parts = []
        for first, count in runs:
            terms = [self._blocks(source, count) for source in first] or [torch.zeros((), **self.options)]
            parts.append(_expanded(sum(terms[1:], terms[0]), (*shape, count, self.units)))
        return parts[0] if len(parts) == 1 else torch.cat(parts, -2)

    def inputs(self) -> Tensor:
        return self._sums(self.program.input_runs, (self.steps, self.rows))

    def bias(self) -> Tensor | None:
        return self._sums(self.program.bias_runs, (1,)).flatten() if self.program.bias_runs else None

    def weight(self) -> Tensor:
        parts = []
        for (weight, index), count in self.program.weight_runs:
            rows = self.known[weight].t()
            if weight.shape[1] == 1:
                rows = rows.expand(self.units, -1)
            parts.append(
                rows
                if len(rows) == count * self.units
                else rows.narrow(0, index * self.units, count * self.units)
            )
        parts = parts or [torch.zeros(self.units, self.units, **self.options)]
        return _cast(parts[0] if len(parts) == 1 else torch.cat(parts), self.program.dtype)

    def states(self, init: Sequence[Tensor], lengths: Tensor | None) -> Tensor:
        blocks: list[Tensor] = []
        for state in init:
            state = _reshaped(_cast(state, self.program.dtype), (self.rows, state.shape[-1]))
            blocks += (
                state.split(self.units, 1)
                if state.shape[1] > self.units
                else [_expanded(state, (self.rows, self.units))]
            )
        ordered = [blocks[index] for index in self.own.states]
        if self.own.first_operand:
            leaves = {Term("state", data=index): block for index, block in enumerate(blocks)}
            leaves |= {term: self._at_first_step(term.data, lengths) for term in self.program.operand_sources}
            ordered = evaluate([self.own.first_operand], leaves, blocks[0]) + ordered
        for source, count in self.program.constant_runs:
            ordered += self._blocks(source, count).unbind(1)
        return torch.stack([*ordered, torch.ones_like(blocks[0])] if self.program.is_padded else ordered)

    def _at_first_step(self, source: Source, lengths: Tensor | None) -> Tensor:
        block = self._blocks(source)[..., 0, :]
        if source.value.varies == Varies.NEVER:
            return block
        if not self.reverse or lengths is None:
            return block[-1 if self.reverse else 0]
        return block[(lengths - 1).clamp(min=0), torch.arange(self.rows, device=block.device)]


# torch takes a microsecond or two to change nothing, and a view takes as long again in the backward pass.
def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape == shape else tensor.reshape(shape)


def _expanded(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape == shape else tensor.expand(shape)


def _apart(blocks: Tensor) -> Sequence[Tensor]:
    """Each is free to be written in place, which the results of `unbind` are not."""
    return blocks.unsafe_split(1) if len(blocks) > 1 else [blocks]


def _is_bias(source: Source) -> bool:
    return source.value.varies == Varies.NEVER and math.prod(source.own_batch) == 1


def _all_moved(sources: Sequence[Source], blocks: int) -> list[Source]:
    return [each.moved(blocks) for each in sources]


def _runs(items: Sequence[Any], moved: Callable[[Any, int], Any]) -> list[tuple[Any, int]]:
    """The first item and the length of each run, whose items are the first `moved` by their distance."""
    runs: list[tuple[Any, int]] = []
    for item in items:
        if runs and item == moved(*runs[-1]):
            runs[-1] = runs[-1][0], runs[-1][1] + 1
        else:
            runs.append((item, 1))
    return runs
