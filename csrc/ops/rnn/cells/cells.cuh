// A Cell is the arithmetic of one step on one thread's units, and its counts. The persistent, one-step and
// stepwise kernels do the rest: the products, the exchanges, and every load and store.
//
// Forward, a kernel fills an array of slots with the sums that CellShape lists, biases included, and calls
//   open(options, slots)          which activates the joint gates, in place;
//   operand(slots, state)         for the gates that are not direct, if any. It reads only the first
//                                 kOperandGates slots, so those gates' sums can come after it;
//   close(options, slots, state)  which returns the next state. The slots then hold what is saved.
//
// Backward, it reads the first kSlotsReadBack of the saved slots, and makes
//   Gradients(options, grad, saved, previous state)
// whose `slots` are the gradients of the sums, and whose `state` is the part of the previous state's gradient
// that passes through no weight. With two exchanges they are complete only after `add_operand`.
#pragma once

#include "ops/rnn/cells/gru.cuh"
#include "ops/rnn/layout.cuh"

namespace paddle_ops::rnn {

// What the kernels take for granted.
constexpr bool is_supported(const CellShape& shape) {
  return shape.states == 1 && shape.sums() <= shape.slots &&
         (shape.direct_gates == shape.gates || shape.direct_gates == shape.joint_gates);
}

// Calls `body.operator()<Cell>()` with the Cell that the options name.
template <class Body>
void with_cell(const CellOptions& options, Body&& body) {
  with_constant<false, true>(options.reset_after, [&]<bool kResetAfter>() {
    static_assert(is_supported(Gru<kResetAfter>::shape()));
    body.template operator()<Gru<kResetAfter>>();
  });
}

// Calls `body.operator()<T, Cell>()` with the layer's.
template <class Body>
void with_type_and_cell(const Layer& layer, Body&& body) {
  with_float_type(layer.dtype, [&]<class T>() {
    with_cell(layer.cell, [&]<class Cell>() { body.template operator()<T, Cell>(); });
  });
}

}  // namespace paddle_ops::rnn
