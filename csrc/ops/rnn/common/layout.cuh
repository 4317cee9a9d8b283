// Where a layer's steps, gates, states and biases lie, for the kernels of any cell.
#pragma once

#include "api/rnn.h"
#include "ops/rnn/common/units.cuh"

namespace paddle_ops::rnn {

// Where each gate's H-wide block starts in a bias or among the rows of a weight, and each slot's in a row.
struct Gates {
  int hidden;
  bool swapped;  // the first two lie in each other's place

  __device__ int offset(int gate) const { return (gate < 2 && swapped ? 1 - gate : gate) * hidden; }
};

template <class Cell>
__device__ Gates gates_of(const Layer& layer) {
  return {layer.hidden, Cell::swaps_gates(layer.cell)};
}

// The rows of one sequence, in the order in which one direction takes them.
struct SequenceRows {
  int length = 0;
  int64_t first_row = 0, row_step = 0;  // in a packed batch they count steps, not rows
  const int64_t* step_starts = nullptr;
  int64_t sequence = 0;

  SequenceRows() = default;

  __device__ SequenceRows(const Layer& layer, int direction, int64_t sequence)
      : step_starts(layer.sequences.step_starts), sequence(sequence) {
    const Sequences& all = layer.sequences;
    if (sequence >= all.batch) return;
    int64_t most = all.steps;
    first_row = sequence * all.batch_rows;
    if (all.starts) {
      first_row = max(int64_t(0), min(all.starts[sequence], all.rows));
      most = min(most, all.rows - first_row);
    }
    length = all.lengths ? max(int64_t(0), min(all.lengths[sequence], most)) : most;
    row_step = all.step_rows;
    if (direction == 1 || layer.reverse) {
      first_row += (length - 1) * row_step;
      row_step = -row_step;
    }
  }

  __device__ bool has(int step) const { return unsigned(step) < unsigned(length); }
  __device__ int64_t row(int step) const {
    const int64_t at = first_row + step * row_step;
    return step_starts ? step_starts[at] + sequence : at;
  }

  __device__ bool resets_before(const Layer& layer, int step) const {
    return layer.sequences.resets && has(step) && layer.sequences.resets[row(step)];
  }
};

// The offset of a unit in a [rows, D, blocks, H] array.
__device__ inline int64_t row_offset(const Layer& layer, int64_t row, int direction, int blocks, int unit) {
  return row * (layer.directions * blocks * layer.hidden) + (direction * blocks * layer.hidden + unit);
}

// The offset of a unit in a [D, batch, H] array.
__device__ inline int64_t state_offset(const Layer& layer, int direction, int64_t sequence, int unit) {
  return (direction * layer.sequences.batch + sequence) * layer.hidden + unit;
}

template <class T>
constexpr bool kMayHaveWideStates = std::is_same_v<T, bfloat16>;

template <class T>
__device__ bool has_wide_states(const Layer& layer) {
  return kMayHaveWideStates<T> && layer.wide_states;
}

// The offset of a unit in a [states, D, batch, H] array.
__device__ inline int64_t in_stacked(const Layer& layer, int state, int64_t offset) {
  return state_offset(layer, state * layer.directions, 0, 0) + offset;
}

// From the initial or the final state, or the gradient of either. Null gives zeros.
template <class T, int kWidth>
__device__ Values<T, kWidth> load_state(const Layer& layer, const void* states, int64_t offset) {
  return has_wide_states<T>(layer) ? load_or_zero<Accumulator<T>, kWidth>(states, offset)
                                   : load_or_zero<T, kWidth>(states, offset);
}

template <class T, class Units>
__device__ void store_state(const Layer& layer, void* states, int64_t offset, const Units& state) {
  if (has_wide_states<T>(layer)) return store_values(static_cast<Accumulator<T>*>(states) + offset, state);
  store_values(static_cast<T*>(states) + offset, state);
}

// The same for one of a cell's states. A null array is not stored to.
template <class T, int kWidth>
__device__ Values<T, kWidth> load_state(const Layer& layer, const StateArrays<const void*>& arrays, int state,
                                        int64_t offset) {
  return load_state<T, kWidth>(layer, arrays[state > 0], in_stacked(layer, max(state - 1, 0), offset));
}

template <class T, class Units>
__device__ void store_state(const Layer& layer, const StateArrays<void*>& arrays, int state, int64_t offset,
                            const Units& units) {
  if (void* array = arrays[state > 0])
    store_state<T>(layer, array, in_stacked(layer, max(state - 1, 0), offset), units);
}

template <class Cell, class Units>
using Slots = std::array<Units, Cell::shape().slots>;
template <class Cell, class Units>
using States = std::array<Units, Cell::shape().states>;
template <class Cell, class Units>
using Constants = std::array<Units, Cell::shape().constants>;
template <class Cell, class Units>
using Saved = std::array<Units, Cell::shape().slots + Cell::shape().constants>;

template <class Cell, class T, int kWidth>
__device__ Constants<Cell, Values<T, kWidth>> load_constants(const Layer& layer, int64_t offset) {
  return array_of<Cell::shape().states - Cell::shape().constants, Cell::shape().states>(
      [&](int state) { return load_state<T, kWidth>(layer, layer.initial_states, state, offset); });
}

// What a step's backward pass reads. `read(slot)` gives a saved slot.
template <class Cell, class Units, class Read>
__device__ Saved<Cell, Units> read_saved(const Constants<Cell, Units>& constants, Read read) {
  Saved<Cell, Units> saved{};
#pragma unroll
  for (int slot = 0; slot < Cell::kSlotsReadBack; ++slot) saved[slot] = read(slot);
  for (int i = 0; i < Cell::shape().constants; ++i) saved[Cell::shape().slots + i] = constants[i];
  return saved;
}

// A carry holds the states between launches, or their gradients, as [states, D, batch, H] accumulators.
template <class T>
__device__ Accumulator<T>* in_carry(const Layer& layer, void* carry, int state, int64_t offset) {
  return static_cast<Accumulator<T>*>(carry) + in_stacked(layer, state, offset);
}

// The bias of each of the cell's sums.
template <class Cell, class T, int kWidth>
__device__ Slots<Cell, Values<T, kWidth>> load_biases(const Layer& layer, int direction, int unit) {
  constexpr CellShape kShape = Cell::shape();
  const Parameters<const void*>& parameters = layer.parameters[direction];
  Slots<Cell, Values<T, kWidth>> biases{};
#pragma unroll
  for (int gate = 0; gate < kShape.gates; ++gate) {
    const int offset = gates_of<Cell>(layer).offset(gate) + unit;
    biases[gate] = load_or_zero<T, kWidth>(parameters.bias_ih, offset);
    const auto of_state = load_or_zero<T, kWidth>(parameters.bias_hh, offset);
    biases[kShape.recurrent_sum(gate)] = gate < kShape.joint_gates ? biases[gate] + of_state : of_state;
  }
  return biases;
}

// Into one row of a [rows, D, slots, H] array.
template <class T, class Units, size_t kSlots>
__device__ void store_slots_if(bool condition, const Gates& gates, T* row,
                               const std::array<Units, kSlots>& slots) {
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) store_values_if(condition, row + gates.offset(slot), slots[slot]);
}

}  // namespace paddle_ops::rnn
