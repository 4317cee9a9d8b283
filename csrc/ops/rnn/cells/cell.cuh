// A Cell is the arithmetic of one step on one thread's units, and its counts. The persistent, one-step and
// stepwise kernels do the rest: the products, the exchanges, and every load and store.
//
// Forward, a kernel fills an array of slots with the sums that CellShape lists, biases included, and calls
//   open(options, slots)           which activates the joint gates, in place;
//   operand(options, slots, states)  for the gates that are not direct, if any. Of the gates it reads only
//                                  the first `operand_gates`, so the other sums can come after it;
//   close(options, slots, states)  which returns the next states. The slots then hold what is saved.
// `open<true>` and `close<true>` may approximate tanh. In place of the options, a cell that reduces gets an
// object whose `sum(units)` replaces each unit's value by the total over its sequence.
//
// Backward, it reads the first kSlotsReadBack of the saved slots, appends the constants, and makes
//   Gradients(options, the states' gradients, saved, previous output)
// whose `slots` are the gradients of the sums, and the previous output in a spare slot. Its `states` are the
// parts of the previous states' gradients that pass through no weight. With two exchanges they are complete
// only after `add_operand`.
#pragma once

#include "ops/rnn/common/layout.cuh"

namespace paddle_ops::rnn {

// What the kernels take for granted.
constexpr bool is_supported(const CellShape& shape) {
  return shape.gates <= kMaxGates && shape.sums() <= shape.slots &&
         (shape.direct_gates == shape.gates || shape.direct_gates == shape.joint_gates);
}

// What a Cell is called with: the options, or a `Sums` made from the arguments.
template <class Cell, class Sums, class... Arguments>
__device__ auto options_or_sums(const CellOptions& options, const Arguments&... arguments) {
  if constexpr (Cell::shape().reduces) {
    return Sums(arguments...);
  } else {
    return options;
  }
}

}  // namespace paddle_ops::rnn
