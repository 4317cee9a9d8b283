"""A step's terms, arranged as the kernels' Cell: see CellShape in csrc/api/rnn.h."""

import collections
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from paddle_ops._loading import extension
from paddle_ops._scan.lowering import Columns, Source
from paddle_ops._scan.recording import Unfusable, Varies
from paddle_ops._scan.terms import Term, evaluate, in_order, number, substitute


class Counts(NamedTuple):
    gates: int
    direct_gates: int  # the first ones, which multiply the first state
    extra_inputs: int
    states: int
    constants: int  # the last states, which stay as they are


@dataclass(frozen=True)
class Cell:
    """Its terms have three kinds of leaf: "gate", "input" and "state". A gate is a product plus its input."""

    counts: Counts
    operand: Term | None  # of the gates that are not direct
    next_states: tuple[Term, ...]  # but for the constants
    outputs: tuple[Term, ...]  # beside the first state, which the kernels always write

    @functools.cached_property
    def terms(self) -> list[Term]:
        return in_order([*filter(None, [self.operand]), *self.next_states, *self.outputs])

    def run(
        self,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        states: Tensor,
        lengths: Tensor | None,
        reverse: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The formula of `_scan_forward`, which serves the higher derivatives."""
        gates, direct = self.counts.gates, self.counts.direct_gates
        weights, biases = weight.chunk(gates), [None] * gates if bias is None else bias.chunk(gates)
        current, results = list(states.unbind()), []
        for time, blocks in list(enumerate(inputs.unbind()))[:: -1 if reverse else 1]:
            leaves = {Term("state", data=index): state for index, state in enumerate(current)}
            leaves |= {Term("input", data=index): x for index, x in enumerate(blocks[:, gates:].unbind(1))}
            operand = current[0]
            for gate in range(gates):
                if gate == direct and self.operand:
                    [operand] = evaluate([self.operand], leaves, operand)
                product = torch.nn.functional.linear(operand, weights[gate], biases[gate])
                leaves[Term("gate", data=gate)] = blocks[:, gate] + product
            values = evaluate([*self.next_states, *self.outputs], leaves, operand)
            is_live = states.new_ones((), dtype=torch.bool) if lengths is None else time < lengths[:, None]
            results.append(torch.stack([values[0], *values[len(self.next_states) :]]).where(is_live, 0))
            for index in range(len(self.next_states)):
                current[index] = values[index].where(is_live, current[index])
        written = torch.stack(results[::-1] if reverse else results, 1)
        return written[0], torch.stack(current), written[1:]


@dataclass
class Gate:
    product: Term | None  # a step without products has one gate of zeros
    addends: list[Source]


@dataclass
class Arrangement:
    """A cell, and what its kernels' operands are made of."""

    cell: Cell
    gates: list[Gate]
    extra_inputs: list[Source]
    # Where the first products are not of a state, the kernels carry their operand as a further, first state.
    first_operand: Term | None
    states: list[int]  # the step's, in the kernels' order
    constants: list[Source]
    outputs: list[int]  # of each that was asked for: 0 for the first state, or 1 + its place in the cell's

    def columns(self) -> list[Columns]:
        return [gate.product.data for gate in self.gates if gate.product]


def _find_rounds(roots: Sequence[Term]) -> list[list[Term]]:
    """The products of each operand, in an order in which they can be formed."""
    rounds: dict[Term, list[Term]] = {}
    for term in in_order(roots):
        if term.kind == "product":
            rounds.setdefault(term.operands[0], []).append(term)
    if len(rounds) > 2:
        raise Unfusable(f"has {len(rounds)} rounds of products, where two is the most")
    if (count := sum(map(len, rounds.values()))) > extension.max_gates:
        raise Unfusable(f"has products for {count} gates, where {extension.max_gates} is the most")
    # In the weights' own order, those need no copy.
    weights = [product.data.weight for products in rounds.values() for product in products]
    return [
        sorted(own, key=lambda each: (weights.index(each.data.weight), each.data.block))
        for own in rounds.values()
    ]


def _absorb_addends(roots: Sequence[Term], products: Sequence[Term]) -> dict[Term, Gate]:
    """Each product with what is added to it before anything else reads it, by the term of that sum."""
    terms = in_order(roots)
    uses = collections.Counter([*roots, *(operand for term in terms for operand in term.operands)])
    gates = {product: Gate(product, []) for product in products}
    sums = {product: product for product in products}
    for term in terms:
        for inner, addend in (term.operands, term.operands[::-1]) if term.kind == "add" else ():
            if inner in sums and uses[inner] == 1 and addend.kind == "source":
                sums[term] = sums.pop(inner)
                gates[sums[term]].addends.append(addend.data)
    by_product = {product: total for total, product in sums.items()}
    return {by_product[product]: gate for product, gate in gates.items()}


def arrange(states: Sequence[Term], next_states: Sequence[Term], outputs: Sequence[Term]) -> Arrangement:
    rounds = _find_rounds([*next_states, *outputs])
    first = rounds[0][0].operands[0] if rounds else number(0)
    order, first_operand = list(range(len(states))), None
    if first in states:
        order.insert(0, order.pop(states.index(first)))
        old, new = [states[index] for index in order], [next_states[index] for index in order]
    else:
        # Each step ends by forming the next one's operand, from that step's inputs.
        ahead = {
            term: Term("source", data=term.data._replace(is_ahead=True))
            for term in in_order([first])
            if term.kind == "source" and term.data.value.varies == Varies.WITH_INPUT
        }
        first_operand = first
        old = [Term("operand"), *states]
        new = [*substitute([first], ahead | dict(zip(states, next_states, strict=True))), *next_states]

    extra_outputs = [output for output in dict.fromkeys(outputs) if output is not new[0]]
    roots = [*(products[0].operands[0] for products in rounds[1:]), *new, *extra_outputs]
    gates = _absorb_addends(roots, [product for products in rounds for product in products])
    leaves = {total: Term("gate", data=index) for index, total in enumerate(gates)}
    sources = [term for term in in_order(substitute(roots, leaves)) if term.kind == "source"]
    inputs = [term for term in sources if term.data.value.varies == Varies.WITH_INPUT]
    constants = [term for term in sources if term not in inputs]
    # The blocks of one tensor stay side by side, so that they are handed over together.
    tensors = [term.data.value for term in sources]
    for own in (inputs, constants):
        own.sort(key=lambda term: (tensors.index(term.data.value), term.data.block))
    leaves |= {term: Term("input", data=index) for index, term in enumerate(inputs)}
    leaves |= {term: Term("state", data=index) for index, term in enumerate(old + constants)}

    roots = substitute(roots, leaves)
    operand = roots.pop(0) if len(rounds) == 2 else None
    direct = len(rounds[0]) if rounds else 1
    counts = Counts(max(1, len(gates)), direct, len(inputs), len(old + constants), len(constants))
    return Arrangement(
        Cell(counts, operand, tuple(roots[: len(new)]), tuple(roots[len(new) :])),
        list(gates.values()) or [Gate(None, [])],
        [term.data for term in inputs],
        first_operand,
        order,
        [term.data for term in constants],
        [0 if output is new[0] else 1 + extra_outputs.index(output) for output in outputs],
    )
