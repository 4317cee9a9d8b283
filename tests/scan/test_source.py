"""The generated arithmetic, compiled for the CPU, gives the values and gradients of its cell's formula."""

import ctypes
import subprocess

import pytest
import torch

import paddle_ops as po
from paddle_ops._scan.program import cells
from paddle_ops._scan.source import on_one_line

from support.steps import STEPS, fused, random_step, results_of

UNITS = 8
# One thread has all units of one sequence. Arrays of units lie one after another.
PROGRAM = """
#include <math.h>
#define __device__
struct Units { double e[8]; constexpr int size() const { return 8; }
  double& operator[](int i) { return e[i]; } double operator[](int i) const { return e[i]; } };
struct CellShape { long counts[8]; };
constexpr CellShape own_shape(auto... counts) { return {counts...}; }
template <class> using RealOf = double;
constexpr double kInfinity = INFINITY, kNan = NAN;
double sigmoid(double x) { return 1 / (1 + exp(-x)); }
double rsqrt(double x) { return 1 / sqrt(x); }
double maximum(double a, double b) { return a < b ? b : a; }
double minimum(double a, double b) { return b < a ? b : a; }
struct { void sum(Units& all) {
  double total = 0;
  for (double x : all.e) total += x;
  for (double& x : all.e) x = total;
} } team;
%s
extern "C" void shape(CellShape* shape) { *shape = Arithmetic::shape(); }
extern "C" void operand(Units* slots, Units* states, Units* result) {
  Arithmetic::operand(team, slots, states, *result);
}
extern "C" void forward(Units* slots, Units* states, Units* saved, Units* next) {
  Arithmetic::forward<Units>(team, slots, states, saved, next);
}
extern "C" void backward(Units* saved, Units* states, Units* grads, Units* of_operand,
                         Units* of_slots, Units* of_states) {
  Arithmetic::backward(team, saved, *states, grads, *of_operand, of_slots, of_states);
}
"""


@pytest.mark.parametrize("cell", [*STEPS, *map(random_step, range(100, 116))])
def test_one_step(cell, tmp_path):
    [source] = po.debug.scan_sources(results_of, fused, cell, (3, 2, UNITS), "meta", torch.float64)
    command = ["c++", "-std=c++20", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "cell.so"]
    subprocess.run(command, input=PROGRAM % source, text=True, check=True)
    library = ctypes.CDLL(tmp_path / "cell.so")

    def call(name, *arrays):
        getattr(library, name)(*(ctypes.c_void_p(each.data_ptr()) for each in arrays))

    def draw(*shape):
        return torch.randn(*shape, UNITS, dtype=torch.float64)

    call("shape", counts := torch.zeros(8, dtype=torch.int64))
    gates, direct, extra_inputs, state_count, constants, slot_count, outputs, _ = counts.tolist()
    inputs, weight, states = leaves = draw(gates + extra_inputs), draw(gates * UNITS) / 3, draw(state_count)
    seeds = draw(state_count), draw(outputs)

    def formula(inputs, weight, states):
        _, finals, others = cells[on_one_line(source)].run(
            inputs[None, None], weight, None, states[:, None], None, False
        )
        return finals[:, 0], others[:, 0, 0]

    want, pull_back = torch.func.vjp(formula, *leaves)

    # What a kernel does around the arithmetic.
    first, second = weight[: direct * UNITS], weight[direct * UNITS :]
    slots, saved, operand = draw(slot_count), draw(slot_count + constants), draw()
    slots[: len(inputs)] = inputs
    slots[:direct] += (first @ states[0]).view(-1, UNITS)
    call("operand", slots, states, operand)
    slots[len(inputs) :][: gates - direct] = (second @ operand).view(-1, UNITS)
    call("forward", slots, states, saved, finals := states.clone())
    torch.testing.assert_close((finals, saved[slot_count - outputs : slot_count]), want)

    saved[slot_count - outputs :] = torch.cat([seeds[1], states[state_count - constants :]])
    of_states = draw(state_count)
    call("backward", saved, states, seeds[0], 0 * operand, slots, of_states)
    call("backward", saved, states, seeds[0], slots[direct:gates].flatten() @ second, slots, of_states)
    of_states[0] += slots[:direct].flatten() @ first
    operands = [states[0] if gate < direct else slots[len(inputs)] for gate in range(gates)]
    of_weight = torch.cat([torch.outer(slots[gate], operands[gate]) for gate in range(gates)])
    torch.testing.assert_close((slots[: len(inputs)], of_weight, of_states), pull_back(seeds))
