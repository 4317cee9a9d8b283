// The stepwise strategy's kernels, which apply the Cell between two GEMMs. A thread owns a few units of one
// sequence, and only launches synchronise.
#pragma once

#include "ops/rnn/cells/cell.cuh"
#include "ops/rnn/common/recurrence.h"

namespace paddle_ops::rnn {

constexpr int kGateThreads = 128;
// Where the cell reduces, a block is one sequence, and has a thread for each unit.
template <class Cell>
constexpr int kMostGateThreads = Cell::shape().reduces ? kMaxReducedUnits : kGateThreads;

struct BlockSums {
  template <class Real>
  __device__ void sum(std::array<Real, 1>& unit) const {
    __shared__ Real parts[kMaxReducedUnits];
    parts[threadIdx.x] = unit[0];
    for (int half = kMaxReducedUnits / 2; half > 0; half /= 2) {
      __syncthreads();
      if (threadIdx.x < half && threadIdx.x + half < blockDim.x)
        parts[threadIdx.x] += parts[threadIdx.x + half];
    }
    __syncthreads();
    unit[0] = parts[0];
    __syncthreads();
  }
};

enum class Phase {
  Start,   // before the first step. Backward, that step follows in the same launch
  First,   // a step; with two exchanges, the part before its second GEMM
  Second,  // the part after it
};

// What one launch of a gate kernel does.
struct GateJob {
  int direction, index;
  Phase phase;
  void* state;    // [batch, H]: the state, or its gradient
  void* sums;     // [batch, G H]: the recurrent sums, or their gradients
  void* operand;  // [batch, H]: the second exchange's operand, or its gradient
  void* carry;    // for the states after the first, or their gradients
};

template <class T, class Cell, int kWidth>
struct GateOwner {
  int64_t sequence, in_states;
  int unit;
  SequenceRows sequence_rows;
  T *state, *sums, *operand;

  __device__ GateOwner(const Layer& layer, const GateJob& job) {
    const int64_t at =
        (int64_t(blockIdx.x) * (Cell::shape().reduces ? blockDim.x : kGateThreads) + threadIdx.x) * kWidth;
    sequence = at / layer.hidden;
    unit = at - sequence * layer.hidden;
    in_states = state_offset(layer, job.direction, sequence, unit);
    sequence_rows = SequenceRows(layer, job.direction, sequence);
    state = static_cast<T*>(job.state) + at;
    sums = static_cast<T*>(job.sums) + sequence * Cell::shape().gates * layer.hidden + unit;
    operand = static_cast<T*>(job.operand) + at;
  }
};

template <class T, class Cell, int kWidth>
__global__ void __launch_bounds__(kMostGateThreads<Cell>)
    forward_gates(PADDLE_OPS_GRID_CONSTANT ForwardRecurrence params, GateJob job) {
  constexpr CellShape kShape = Cell::shape();
  const Layer& layer = params.layer;
  await_previous_kernel();
  const GateOwner<T, Cell, kWidth> own(layer, job);
  if (own.sequence >= layer.sequences.batch) return;
  // The first final state carries that state from step to step. If it is wide, the GEMM reads a rounded copy.
  const auto carry = [&](int next_step, const States<Cell, Values<T, kWidth>>& states) {
    const auto carried = zero_if(own.sequence_rows.resets_before(layer, next_step), states);
    store_values(own.state, carried[0]);
    if (has_wide_states<T>(layer)) store_state<T>(layer, params.final_states[0], own.in_states, carried[0]);
#pragma unroll
    for (int state = 1; state < kShape.states; ++state) {
      store_values(in_carry<T>(layer, job.carry, state, own.in_states), carried[state]);
      if (!own.sequence_rows.has(next_step))
        store_state<T>(layer, params.final_states, state, own.in_states, carried[state]);
    }
  };
  if (job.phase == Phase::Start) {
    return carry(0, array_of<0, kShape.states>([&](int state) {
                   return load_state<T, kWidth>(layer, layer.initial_states, state, own.in_states);
                 }));
  }
  if (!own.sequence_rows.has(job.index)) return;

  const auto in_row = [&](int blocks) {
    return row_offset(layer, own.sequence_rows.row(job.index), job.direction, blocks, own.unit);
  };
  const T* input_projection =
      static_cast<const T*>(params.input_projection) + in_row(params.projection_blocks);
  const auto gate_of = [&](const T* row, int gate) {
    return load_values<kWidth>(row + gates_of<Cell>(layer).offset(gate));
  };
  auto slots = load_biases<Cell, T, kWidth>(layer, job.direction, own.unit);
  for (int input = kShape.gates; input < kShape.inputs(); ++input)
    slots[input] = gate_of(input_projection, input);
  const auto options = options_or_sums<Cell, BlockSums>(layer.cell);
  const auto states = array_of<0, kShape.states>([&](int state) {
    return state == 0 ? load_state<T, kWidth>(layer, params.final_states[0], own.in_states)
                      : load_values<kWidth>(in_carry<T>(layer, job.carry, state, own.in_states));
  });
  const auto add_products = [&](int first_gate, int end_gate) {
#pragma unroll
    for (int gate = first_gate; gate < end_gate; ++gate) {
      const int recurrent = Cell::shape().recurrent_sum(gate);
      slots[gate] = slots[gate] + gate_of(input_projection, gate);
      slots[recurrent] = slots[recurrent] + gate_of(own.sums, gate);
    }
  };
  if constexpr (kShape.exchanges() == 2) {
    if (job.phase == Phase::First) {
      add_products(0, kShape.operand_gates);
      Cell::open(options, slots);
      return store_values(own.operand, Cell::operand(options, slots, states));
    }
  }

  add_products(0, kShape.gates);
  Cell::open(options, slots);
  const auto next = Cell::close(options, slots, states);
  store_values(static_cast<T*>(params.output) + in_row(1), next[0]);
  carry(job.index + 1, next);
  store_slots_if(params.gates, gates_of<Cell>(layer), static_cast<T*>(params.gates) + in_row(kShape.slots),
                 slots);
}

// The GEMM after this kernel adds to the state's gradient, so whatever must not reach it is zeroed here.
template <class T, class Cell, int kWidth>
__global__ void __launch_bounds__(kMostGateThreads<Cell>)
    backward_gates(PADDLE_OPS_GRID_CONSTANT BackwardRecurrence params, GateJob job) {
  using Units = Values<T, kWidth>;
  constexpr CellShape kShape = Cell::shape();
  const Layer& layer = params.layer;
  await_previous_kernel();
  const GateOwner<T, Cell, kWidth> own(layer, job);
  if (own.sequence >= layer.sequences.batch) return;
  const auto pass_on = [&](int gate, const Units& grad) {
    store_values(own.sums + gates_of<Cell>(layer).offset(gate), grad);
  };
  const auto carry = [&](int next_step, const States<Cell, Units>& grads) {
    store_values(own.state, grads[0]);
#pragma unroll
    for (int state = 1; state < kShape.states; ++state) {
      store_values(in_carry<T>(layer, job.carry, state, own.in_states), grads[state]);
      if (next_step < 0)
        store_state<T>(layer, params.grad_initial_states, state, own.in_states, grads[state]);
    }
  };
  if (job.phase == Phase::Start) {
    for (int gate = 0; gate < kShape.gates && !own.sequence_rows.has(job.index); ++gate) pass_on(gate, {});
    carry(own.sequence_rows.length - 1, array_of<0, kShape.states>([&](int state) {
            return load_state<T, kWidth>(layer, params.grad_final_states, state, own.in_states);
          }));
  }
  if (!own.sequence_rows.has(job.index)) return;

  const auto in_row = [&](int index, int blocks) {
    return row_offset(layer, own.sequence_rows.row(index), job.direction, blocks, own.unit);
  };
  // A single step's saved gates are padded even where the layer is not.
  const Gates saved_gates{round_up(layer.hidden, layer.sequences.steps == 1 ? size_multiple(sizeof(T)) : 1),
                          Cell::swaps_gates(layer.cell)};
  const T* saved_row = static_cast<const T*>(params.gates) + own.unit +
                       (own.sequence_rows.row(job.index) * layer.directions + job.direction) * kShape.slots *
                           saved_gates.hidden;
  const auto saved = read_saved<Cell, Units>(
      load_constants<Cell, T, kWidth>(layer, own.in_states),
      [&](int slot) { return load_values<kWidth>(saved_row + saved_gates.offset(slot)); });
  const bool was_reset = own.sequence_rows.resets_before(layer, job.index);
  const Units previous =
      zero_if(was_reset, job.index > 0 ? load_or_zero<T, kWidth>(params.output, in_row(job.index - 1, 1))
                                       : load_or_zero<T, kWidth>(layer.initial_operand, own.in_states));
  const auto incoming = array_of<0, kShape.states>([&](int state) {
    return state == 0 ? load_values<kWidth>(own.state) +
                            load_or_zero<T, kWidth>(params.grad_output, in_row(job.index, 1))
                      : load_values<kWidth>(in_carry<T>(layer, job.carry, state, own.in_states));
  });
  const auto options = options_or_sums<Cell, BlockSums>(layer.cell);
  typename Cell::template Gradients<Units> grads(options, incoming, saved, previous);
  if constexpr (kShape.exchanges() == 2) {
    if (job.phase != Phase::Second) {
      for (int gate = kShape.direct_gates; gate < kShape.gates; ++gate) pass_on(gate, grads.slots[gate]);
      return;
    }
    grads.add_operand(options, load_values<kWidth>(own.operand), saved, previous);
  }
#pragma unroll
  for (int gate = 0; gate < kShape.direct_gates; ++gate)
    pass_on(gate, zero_if(was_reset, grads.slots[kShape.recurrent_gradient(gate)]));
  carry(job.index - 1, zero_if(was_reset, grads.states));
  if constexpr (!kShape.has_spare_slot())
    store_values(static_cast<T*>(params.previous_states) + in_row(job.index, 1), previous);
  store_slots_if(true, gates_of<Cell>(layer),
                 static_cast<T*>(params.grad_gates) + in_row(job.index, kShape.slots), grads.slots);
}

}  // namespace paddle_ops::rnn
