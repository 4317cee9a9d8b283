"""A cell's arithmetic as CUDA source, for `OwnCell` in csrc/ops/rnn/cells/own.cuh.

The source is made of counts, numbers and the primitives' own text, so no name or string of the user's enters
it. The backward pass computes the step again, from its gates and inputs and what else it needs of the slots.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from paddle_ops._scan.cell import Cell
from paddle_ops._scan.terms import PRIMITIVES, Term, differentiate, in_order, number, substitute, where

_TEMPLATE = """\
struct Arithmetic {{
  static constexpr CellShape shape() {{ return own_shape({counts}); }}

  template <class Units>
  __device__ static void operand(auto& team, const auto& slots, const auto& states, Units& operand) {{
{operand}
  }}

  template <class Units>
  __device__ static void forward(auto& team, const auto& slots, const auto& states, auto& saved,
                                 auto& next) {{
{forward}
  }}

  template <class Units>
  __device__ static void backward(auto& team, const auto& saved, const Units& previous, const auto& grads,
                                  const Units& grad_operand, auto& grad_slots, auto& grad_states) {{
{backward}
  }}
}};
"""


class Generated(NamedTuple):
    source: str
    counts: list[int]  # the arguments of `own_shape`


def _read(place: str) -> Term:
    return Term("read", data=place)


def _statements(results: Mapping[str, Term]) -> str:
    """Each run of terms up to a sum is one loop over the thread's units."""
    terms = [term for term in in_order(results.values()) if term.operands]
    names = {term: f"v{index}" for index, term in enumerate(terms)}

    def text(term: Term) -> str:
        if term.kind == "number":
            return f"Real({term.data.replace('inf', 'kInfinity').replace('nan', 'kNan')})"
        return f"{names.get(term, term.data)}[e]"

    def loop(body: Sequence[str]) -> Iterator[str]:
        if body:
            yield from ["for (int e = 0; e < Units().size(); ++e) {", *(f"  {line}" for line in body), "}"]

    lines = ["using Real = RealOf<Units>;", f"Units {', '.join(names.values())};"] if results else []
    lines = lines[: 2 if terms else 1]
    body: list[str] = []
    for term in terms:
        if term.kind == "sum":
            lines += [
                *loop([*body, f"{text(term)} = {text(term.operands[0])};"]),
                f"team.sum({names[term]});",
            ]
            body = []
        else:
            body.append(f"{text(term)} = {PRIMITIVES[term.kind].source.format(*map(text, term.operands))};")
    lines += loop([*body, *(f"{place}[e] = {text(term)};" for place, term in results.items())])
    return "\n".join(f"    {line}" for line in lines)


class _Writer:
    def __init__(self, cell: Cell, is_padded: bool) -> None:
        self.cell, counts = cell, cell.counts
        self.gates = [Term("gate", data=index) for index in range(counts.gates)]
        self.inputs = [Term("input", data=index) for index in range(counts.extra_inputs)]
        self.states = [Term("state", data=index) for index in range(counts.states + is_padded)]
        self.constants = self.states[len(cell.next_states) :]
        # The core pads with zeros, so one more constant of ones tells the real units from the others.
        self.is_real = self.states[-1] if is_padded else None
        # The slots of the gates that are not direct are followed by those of their products.
        self.first_product = counts.gates + counts.extra_inputs - counts.direct_gates

        self.seeds = [
            (term, _read(f"grads[{index}]"))
            for index, term in enumerate([*cell.next_states, *self.constants])
        ]
        self.seeds += [(term, Term("output", data=index)) for index, term in enumerate(cell.outputs)]
        self.seeds += [(cell.operand, _read("grad_operand"))] if cell.operand else []
        self.sums = {term: Term("saved", data=term) for term in cell.terms if term.kind == "sum"}
        self.gradients = self._gradients()
        kept = {*self.states[1 : len(cell.next_states)], *self.sums.values()}
        self.saved = (
            self.gates + self.inputs + [term for term in in_order(self.gradients.values()) if term in kept]
        )
        self.first_output = max(len(self.saved), self.first_product + counts.gates)
        self.slots = self.first_output + len(cell.outputs)

    def counts(self) -> list[int]:
        gates, direct, extra_inputs = self.cell.counts[:3]
        sizes = [
            len(self.states),
            len(self.constants),
            self.slots,
            len(self.cell.outputs),
            int(bool(self.sums)),
        ]
        return [gates, direct, extra_inputs, *sizes]

    def _masked(self, term: Term) -> Term:
        """Padded units may compute anything, so long as none of it reaches a product or a sum."""
        return where(self.is_real, term, 0) if self.is_real else term

    def _finished(self, results: Mapping[str, Term], places: Mapping[Term, Term]) -> str:
        masked: dict[Term, Term] = {}
        for term in in_order(results.values()):
            if term.kind == "sum":
                masked[term] = Term("sum", self._masked(*substitute(term.operands, masked)))
        roots = substitute(substitute(list(results.values()), masked), places)
        return _statements(dict(zip(results, roots, strict=True)))

    def _forward_places(self) -> dict[Term, Term]:
        places = {term: _read(f"slots[{index}]") for index, term in enumerate(self.gates + self.inputs)}
        for index in range(self.cell.counts.direct_gates, len(self.gates)):
            places[self.gates[index]] += _read(f"slots[{self.first_product + index}]")
        return places | {term: _read(f"states[{index}]") for index, term in enumerate(self.states)}

    def operand(self) -> str:
        results = {"operand": self._masked(self.cell.operand)} if self.cell.operand else {}
        return self._finished(results, self._forward_places())

    def forward(self) -> str:
        results = {
            f"saved[{index}]": term.data if term.kind == "saved" else term
            for index, term in enumerate(self.saved)
        }
        results |= {
            f"saved[{self.first_output + index}]": term for index, term in enumerate(self.cell.outputs)
        }
        results |= {f"next[{index}]": term for index, term in enumerate(self.cell.next_states)}
        results["next[0]"] = self._masked(results["next[0]"])
        return self._finished(results, self._forward_places())

    def _gradients(self) -> dict[str, Term]:
        found = differentiate(self.seeds)
        results = {
            f"grad_slots[{index}]": self._masked(found.get(term, number(0)))
            for index, term in enumerate(self.gates + self.inputs)
        }
        results |= {
            f"grad_states[{index}]": found.get(term, number(0)) for index, term in enumerate(self.states)
        }
        if self.cell.operand:
            results[f"grad_slots[{self.first_product + self.cell.counts.direct_gates}]"] = self._masked(
                self.cell.operand
            )
        return dict(zip(results, substitute(list(results.values()), self.sums), strict=True))

    def backward(self) -> str:
        # The outputs' gradients are put in the outputs' slots, and the constants follow the slots.
        indices = {term: index for index, term in enumerate(self.saved)}
        indices |= {
            Term("output", data=index): self.first_output + index for index in range(len(self.cell.outputs))
        }
        indices |= {term: self.slots + index for index, term in enumerate(self.constants)}
        places = {term: _read(f"saved[{index}]") for term, index in indices.items()}
        return self._finished(self.gradients, places | {self.states[0]: _read("previous")})


def generate(cell: Cell, is_padded: bool) -> Generated:
    writer = _Writer(cell, is_padded)
    parts = {"operand": writer.operand(), "forward": writer.forward(), "backward": writer.backward()}
    return Generated(_TEMPLATE.format(counts=", ".join(map(str, writer.counts())), **parts), writer.counts())


def on_one_line(source: str) -> str:
    """As the operators take it. Inductor quotes their arguments in a comment, which a newline would end."""
    return " ".join(source.split())
