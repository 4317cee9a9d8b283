// The part of a layer that is sequential in time. H is a multiple of size_multiple here, but for a single
// step and where a layer `skips_padding`.
#pragma once

#include "ops/rnn/common/plan.h"

namespace paddle_ops::rnn {

// The steps of each sequence that one persistent launch takes. A window that is not the whole starts from the
// carry, or ends in it.
struct Window {
  int first = 0, end = ~0u >> 1;
  void* carry = nullptr;

  constexpr int steps_of(int length) const { return std::max(0, std::min(length, end) - first); }
  // Null at either end of the whole.
  constexpr void* carry_at_first() const { return first > 0 ? carry : nullptr; }
  constexpr void* carry_at_end(const Layer& layer) const {
    return end < layer.sequences.steps ? carry : nullptr;
  }
};

// Rows past a length are neither read nor written.
struct ForwardRecurrence : ForwardParams {
  // [rows, D, projection_blocks, H], without biases; may be `gates` itself. Null if the plan projects the
  // input.
  const void* input_projection;
  int projection_blocks;
  Window window;
};

struct BackwardRecurrence : BackwardParams {
  // [rows, D, slots, H]: the gradients of the sums, but see `CellShape::recurrent_gradient`. May be `gates`
  // itself.
  void* grad_gates;
  void* previous_states;  // [rows, D, H]: the output before each step; null if the cell has a spare slot
  float* bias_sums;       // [bias_rows, D, sums, H]: parts of the sum of `grad_gates` over all rows; or null
  int64_t bias_rows;
  Window window;
};

// The layers of one launch, in the order in which a step passes through them.
template <class Recurrence>
struct Pipeline {
  Recurrence stages[kMaxStackLayers];
  // Dropout: the mask on each stage's output or null, and the factor for what is kept. Forward, such a stage
  // writes the next one's input to `dropped`.
  const bool* kept[kMaxStackLayers];
  float kept_scale;
  void* dropped;
  unsigned* counters;  // which the launch provides
};

}  // namespace paddle_ops::rnn
