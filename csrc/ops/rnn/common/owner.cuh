// A thread's place in its team's job: one tile of the batch, in one direction, through one window. Steps
// count from the window's first.
#pragma once

#include "ops/rnn/common/layout.cuh"
#include "ops/rnn/common/recurrence.h"

namespace paddle_ops::rnn {

struct Owner {
  Gates gates;
  int direction, unit;
  int64_t sequence;
  bool is_active;  // false for the threads that own nothing
  int length, tile_steps;
  int first_row, row_step;  // as in SequenceRows

  __device__ Owner(const Layer& layer, const Window& window, Gates gates, const Plan& plan, unsigned job,
                   int column, int own_unit)
      : gates(gates), direction(job % layer.directions), unit(pin(own_unit)) {
    const int64_t first = int64_t(job / layer.directions) * plan.columns;
    sequence = first + column;
    is_active = column < plan.columns && sequence < layer.sequences.batch && unit < layer.hidden;
    const SequenceRows sequence_rows = is_active ? SequenceRows(layer, direction, sequence) : SequenceRows();
    length = window.steps_of(sequence_rows.length);
    first_row = sequence_rows.first_row + window.first * sequence_rows.row_step,
    row_step = sequence_rows.row_step;

    // Every warp of the team finds the same count by itself.
    tile_steps = 0;
#pragma unroll 1
    for (int other = threadIdx.x % kWarpSize; other < plan.columns; other += kWarpSize) {
      tile_steps = max(tile_steps, window.steps_of(SequenceRows(layer, direction, first + other).length));
    }
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      tile_steps = max(tile_steps, __shfl_xor_sync(kAllLanes, tile_steps, distance));
    }
  }

  __device__ bool has(int step) const { return unsigned(step) < unsigned(length); }

  // `step_starts` is the layer's. It is read only for a step that `exists`, in the window or before it.
  __device__ int row(int step, const int64_t* step_starts, bool exists) const {
    const int at = first_row + step * row_step;
    return step_starts ? int(__ldg(step_starts + (exists ? at : 0))) + int(sequence) : at;
  }
  __device__ int row(int step, const int64_t* step_starts) const { return row(step, step_starts, has(step)); }

  // The thread's units in one row of a [rows, D, blocks, H] array. One 32 by 32-bit product finds the row.
  template <class T, class Void>
  __device__ T* in_row(Void* array, const Layer& layer, int row, int blocks) const {
    const unsigned index = row * layer.directions + direction;
    return static_cast<T*>(array) + unit + uint64_t(index) * unsigned(blocks * layer.hidden);
  }

  // The same in the output or its gradient, whose rows may lack the padding.
  template <class T, class Void>
  __device__ T* in_output(Void* array, const Layer& layer, int row) const {
    const unsigned index = row * layer.directions + direction;
    return static_cast<T*>(array) + unit + uint64_t(index) * unsigned(layer.output_width());
  }

  // From one step's row of a padded array to the next's, unless the sequences are packed.
  __device__ int64_t step_stride(const Layer& layer, int blocks) const {
    return int64_t(row_step) * layer.directions * blocks * layer.hidden;
  }

  __device__ int64_t in_states(const Layer& layer) const {
    return state_offset(layer, direction, sequence, unit);
  }

  // The thread's states or their gradients: from the carry unless that is null, or else from the arrays.
  template <class T, class Cell, int kWidth>
  __device__ States<Cell, Values<T, kWidth>> load_states(const Layer& layer, void* carry,
                                                         const StateArrays<const void*>& arrays) const {
    return array_of<0, Cell::shape().states>([&](int state) {
      return carry ? load_values<kWidth>(in_carry<T>(layer, carry, state, in_states(layer)))
                   : load_state<T, kWidth>(layer, arrays, state, in_states(layer));
    });
  }

  template <class T, class Units, size_t kStates>
  __device__ void store_states(const Layer& layer, void* carry, const StateArrays<void*>& arrays,
                               const std::array<Units, kStates>& states) const {
#pragma unroll
    for (int state = 0; state < kStates; ++state) {
      if (carry) {
        store_values(in_carry<T>(layer, carry, state, in_states(layer)), states[state]);
      } else {
        store_state<T>(layer, arrays, state, in_states(layer), states[state]);
      }
    }
  }
};

}  // namespace paddle_ops::rnn
