// What every GRU kernel shares: where a sequence's steps and gates lie, and the cell's arithmetic on the
// few neighbouring units of one thread.
#pragma once

#include "api/rnn.h"
#include "device/activation.cuh"
#include "device/pack.cuh"
#include "device/ptx.cuh"

namespace paddle_ops::rnn {

enum Gate { kReset, kUpdate, kCandidate, kRecurrent };

// Where each gate's H-wide block starts in a row of gates, a bias or the rows of a weight.
struct Gates {
  int hidden;
  bool update_first;

  __device__ int offset(int gate) const {
    return (gate < kCandidate && update_first ? 1 - gate : gate) * hidden;
  }
};

__device__ inline Gates gates_of(const Layer& layer) { return {layer.hidden, layer.cell.update_first}; }

// The rows of one sequence, in the order in which one direction takes them.
struct Walk {
  int length = 0;
  int64_t first_row = 0, row_step = 0;

  Walk() = default;

  __device__ Walk(const Layer& layer, int direction, int64_t sequence) {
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
  __device__ int64_t row(int step) const { return first_row + step * row_step; }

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

template <class T, int kWidth>
__device__ Values<T, kWidth> load_or_zero(const void* array, int64_t offset) {
  return array ? load_values<kWidth>(static_cast<const T*>(array) + offset) : Values<T, kWidth>{};
}

template <class T>
constexpr bool kMayHaveWideStates = std::is_same_v<T, bfloat16>;

template <class T>
__device__ bool has_wide_states(const Layer& layer) {
  return kMayHaveWideStates<T> && layer.wide_states;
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

template <class Real, size_t kWidth>
__device__ std::array<Real, kWidth> operator+(std::array<Real, kWidth> a, const std::array<Real, kWidth>& b) {
  for (int i = 0; i < kWidth; ++i) a[i] += b[i];
  return a;
}

template <class Real, size_t kWidth>
__device__ std::array<Real, kWidth> operator*(std::array<Real, kWidth> a, const std::array<Real, kWidth>& b) {
  for (int i = 0; i < kWidth; ++i) a[i] *= b[i];
  return a;
}

template <class Units>
__device__ Units zero_if(bool condition, Units units) {
  for (auto& unit : units) unit = condition ? 0 : unit;
  return units;
}

template <class Units>
__device__ Units choose(bool condition, Units if_true, const Units& if_false) {
  for (int i = 0; i < if_true.size(); ++i) if_true[i] = condition ? if_true[i] : if_false[i];
  return if_true;
}

// The biases, added up wherever the cell allows.
template <class T, int kWidth>
struct Biases {
  Values<T, kWidth> reset{}, update{}, candidate{}, recurrent{};

  Biases() = default;

  __device__ Biases(const Layer& layer, int direction, int unit) {
    const Parameters<const void*>& parameters = layer.parameters[direction];
    const auto of = [&](const void* bias, int gate) {
      return load_or_zero<T, kWidth>(bias, gates_of(layer).offset(gate) + unit);
    };
    reset = of(parameters.bias_ih, kReset) + of(parameters.bias_hh, kReset);
    update = of(parameters.bias_ih, kUpdate) + of(parameters.bias_hh, kUpdate);
    candidate = of(parameters.bias_ih, kCandidate);
    recurrent = of(parameters.bias_hh, kCandidate);
  }
};

// Both gates under one branch, so that their latencies overlap.
template <class Real, size_t kWidth>
__device__ void activate_gates(const Cell& cell, std::array<Real, kWidth>& reset,
                               std::array<Real, kWidth>& update) {
  const auto both = activate_simple(cell.gate_activation,
                                    bit_cast<std::array<Real, 2 * kWidth>>(std::array{reset, update}));
  for (int i = 0; i < kWidth; ++i) reset[i] = both[i], update[i] = both[kWidth + i];
}

template <class Units>
__device__ Units blend(const Cell& cell, const Units& update, const Units& candidate, Units state) {
  for (int i = 0; i < state.size(); ++i) {
    const auto at_zero = cell.update_keeps_state ? candidate[i] : state[i];
    const auto at_one = cell.update_keeps_state ? state[i] : candidate[i];
    state[i] = (1 - update[i]) * at_zero + update[i] * at_one;
  }
  return state;
}

template <class Units>
__device__ Units through_activation(Activation activation, Units grad, const Units& output) {
  for (int i = 0; i < grad.size(); ++i) grad[i] = backward_from_output(activation, grad[i], output[i]);
  return grad;
}

// From the gradient of `blend`: those of the old state, and of the sums under the two activations.
template <class Units>
struct BlendGradients {
  Units update, candidate, state;

  __device__ BlendGradients(const Cell& cell, const Units& grad, const Units& z, const Units& n,
                            const Units& h) {
    for (int i = 0; i < grad.size(); ++i) {
      const auto weighed = grad[i] * z[i], rest = grad[i] * (1 - z[i]);
      state[i] = cell.update_keeps_state ? weighed : rest;
      candidate[i] = cell.update_keeps_state ? rest : weighed;
      update[i] = grad[i] * (cell.update_keeps_state ? h[i] - n[i] : n[i] - h[i]);
    }
    update = through_activation(cell.gate_activation, update, z);
    candidate = through_activation(cell.activation, candidate, n);
  }
};

template <class T, class Units>
__device__ void store_values_if(bool condition, T* destination, const Units& values) {
  if constexpr (sizeof(T) <= 4) {
    store_if(condition, destination, narrow<T>(values));
  } else if (condition) {
    store_values(destination, values);
  }
}

// Stores one value for each Gate in a row of a [rows, D, kSavedGates, H] array.
template <class T, class Units>
__device__ void store_gates_if(bool condition, const Gates& gates, T* row,
                               const std::array<Units, kSavedGates>& values) {
#pragma unroll
  for (int gate = 0; gate < kSavedGates; ++gate)
    store_values_if(condition, row + gates.offset(gate), values[gate]);
}

}  // namespace paddle_ops::rnn
