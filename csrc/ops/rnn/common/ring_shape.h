#pragma once

#include "api/rnn.h"

namespace paddle_ops::rnn {

// A thread's inputs in shared memory: a stage for each step ahead, of `values` slots and one for a flag.
struct RingShape {
  int stages, values, slot_bytes;

  // An odd count of slots keeps neighbouring threads in different banks.
  constexpr int thread_bytes() const { return (stages * (values + 1) | 1) * slot_bytes; }
};

// Enough steps to cover a read from DRAM. The backward pass also reads the previous state and the output's
// gradient.
constexpr RingShape ring_shape(const CellShape& cell, bool warp, int width, int element_size, bool backward) {
  const int stages = warp ? 8 : width < 4 ? 4 : backward ? 2 : 3;
  return {stages, backward ? cell.slots + 2 : cell.inputs(), std::max(4, width * element_size)};
}

}  // namespace paddle_ops::rnn
