// The recurrence as a cuBLAS GEMM and a gate kernel a step, or two of each for a cell with two exchanges. A
// thread owns one pack of units of one sequence, and only launches synchronise. Any size, type and card.
#include <optional>

#include "device/ptx.cuh"
#include "ops/cast/plan.h"
#include "ops/rnn/cells/cells.cuh"
#include "ops/rnn/layer.h"
#include "runtime/gemm.h"
#include "runtime/launch.cuh"

namespace paddle_ops::rnn {
namespace {

constexpr int kThreads = 128;
template <class T>
constexpr int kUnitsPerThread = sizeof(T) == 2 ? 8 : 4;

enum class Phase {
  Start,   // before the first step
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

template <class T, class Cell>
struct Owner {
  int64_t sequence;
  int unit;
  Walk walk;
  T *state, *sums, *operand;

  __device__ Owner(const Layer& layer, const GateJob& job) {
    const int64_t at = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * kUnitsPerThread<T>;
    sequence = at / layer.hidden;
    unit = at - sequence * layer.hidden;
    walk = Walk(layer, job.direction, sequence);
    state = static_cast<T*>(job.state) + at;
    sums = static_cast<T*>(job.sums) + sequence * Cell::shape().gates * layer.hidden + unit;
    operand = static_cast<T*>(job.operand) + at;
  }
};

template <class T, class Cell, int kWidth = kUnitsPerThread<T>>
__global__ void __launch_bounds__(kThreads)
    forward_gates(PADDLE_OPS_GRID_CONSTANT ForwardRecurrence params, GateJob job) {
  constexpr CellShape kShape = Cell::shape();
  const Layer& layer = params.layer;
  await_previous_kernel();
  const Owner<T, Cell> own(layer, job);
  if (own.sequence >= layer.sequences.batch) return;
  // The first final state carries that state from step to step. If it is wide, the GEMM reads a rounded copy.
  const int64_t in_states = state_offset(layer, job.direction, own.sequence, own.unit);
  const auto carry = [&](int next_step, const States<Cell, Values<T, kWidth>>& states) {
    const auto carried = zero_if(own.walk.resets_before(layer, next_step), states);
    store_values(own.state, carried[0]);
    if (has_wide_states<T>(layer)) store_state<T>(layer, params.final_states[0], in_states, carried[0]);
#pragma unroll
    for (int state = 1; state < kShape.states; ++state) {
      store_values(in_carry<T>(layer, job.carry, state, in_states), carried[state]);
      if (!own.walk.has(next_step))
        store_state<T>(layer, params.final_states[state], in_states, carried[state]);
    }
  };
  if (job.phase == Phase::Start) {
    return carry(0, array_of<0, kShape.states>([&](int state) {
                   return load_state<T, kWidth>(layer, layer.initial_states[state], in_states);
                 }));
  }
  if (!own.walk.has(job.index)) return;

  const auto in_row = [&](int blocks) {
    return row_offset(layer, own.walk.row(job.index), job.direction, blocks, own.unit);
  };
  const T* projected = static_cast<const T*>(params.projected) + in_row(params.projected_gates);
  const auto gate_of = [&](const T* row, int gate) {
    return load_values<kWidth>(row + gates_of<Cell>(layer).offset(gate));
  };
  auto slots = load_biases<Cell, T, kWidth>(layer, job.direction, own.unit);
  const auto states = array_of<0, kShape.states>([&](int state) {
    return state == 0 ? load_state<T, kWidth>(layer, params.final_states[0], in_states)
                      : load_values<kWidth>(in_carry<T>(layer, job.carry, state, in_states));
  });
  const auto add_products = [&](int first_gate, int end_gate) {
#pragma unroll
    for (int gate = first_gate; gate < end_gate; ++gate) {
      const int recurrent = Cell::shape().recurrent_sum(gate);
      slots[gate] = slots[gate] + gate_of(projected, gate);
      slots[recurrent] = slots[recurrent] + gate_of(own.sums, gate);
    }
  };
  if constexpr (kShape.exchanges() == 2) {
    if (job.phase == Phase::First) {
      add_products(0, kShape.operand_gates);
      Cell::open(layer.cell, slots);
      return store_values(own.operand, Cell::operand(slots, states[0]));
    }
  }

  add_products(0, kShape.gates);
  Cell::open(layer.cell, slots);
  const auto next = Cell::close(layer.cell, slots, states);
  store_values(static_cast<T*>(params.output) + in_row(1), next[0]);
  carry(job.index + 1, next);
  store_slots_if(params.gates, gates_of<Cell>(layer), static_cast<T*>(params.gates) + in_row(kShape.slots),
                 slots);
}

// The GEMM after this kernel adds to the state's gradient, so whatever must not reach it is zeroed here.
template <class T, class Cell, int kWidth = kUnitsPerThread<T>>
__global__ void __launch_bounds__(kThreads)
    backward_gates(PADDLE_OPS_GRID_CONSTANT BackwardRecurrence params, GateJob job) {
  using Units = Values<T, kWidth>;
  constexpr CellShape kShape = Cell::shape();
  const Layer& layer = params.layer;
  await_previous_kernel();
  const Owner<T, Cell> own(layer, job);
  if (own.sequence >= layer.sequences.batch) return;
  const int64_t in_states = state_offset(layer, job.direction, own.sequence, own.unit);
  const auto pass_on = [&](int gate, const Units& grad) {
    store_values(own.sums + gates_of<Cell>(layer).offset(gate), grad);
  };
  const auto carry = [&](int next_step, const States<Cell, Units>& grads) {
    store_values(own.state, grads[0]);
#pragma unroll
    for (int state = 1; state < kShape.states; ++state) {
      store_values(in_carry<T>(layer, job.carry, state, in_states), grads[state]);
      if (next_step < 0 && params.grad_initial_states[state])
        store_state<T>(layer, params.grad_initial_states[state], in_states, grads[state]);
    }
  };
  if (job.phase == Phase::Start) {
    for (int gate = 0; gate < kShape.gates; ++gate) pass_on(gate, {});
    return carry(own.walk.length - 1, array_of<0, kShape.states>([&](int state) {
                   return load_state<T, kWidth>(layer, params.grad_final_states[state], in_states);
                 }));
  }
  if (!own.walk.has(job.index)) return;

  const auto in_row = [&](int index, int blocks) {
    return row_offset(layer, own.walk.row(index), job.direction, blocks, own.unit);
  };
  Slots<Cell, Units> saved{};
#pragma unroll
  for (int slot = 0; slot < Cell::kSlotsReadBack; ++slot) {
    saved[slot] = load_values<kWidth>(static_cast<const T*>(params.gates) + in_row(job.index, kShape.slots) +
                                      gates_of<Cell>(layer).offset(slot));
  }
  const bool was_reset = own.walk.resets_before(layer, job.index);
  const Units previous =
      zero_if(was_reset, job.index > 0 ? load_or_zero<T, kWidth>(params.output, in_row(job.index - 1, 1))
                                       : load_or_zero<T, kWidth>(layer.initial_operand, in_states));
  const auto incoming = array_of<0, kShape.states>([&](int state) {
    return state == 0 ? load_values<kWidth>(own.state) +
                            load_or_zero<T, kWidth>(params.grad_output, in_row(job.index, 1))
                      : load_values<kWidth>(in_carry<T>(layer, job.carry, state, in_states));
  });
  typename Cell::template Gradients<Units> grads(layer.cell, incoming, saved, previous);
  if constexpr (kShape.exchanges() == 2) {
    if (job.phase == Phase::First) {
      for (int gate = kShape.direct_gates; gate < kShape.gates; ++gate) pass_on(gate, grads.slots[gate]);
      return;
    }
    grads.add_operand(layer.cell, load_values<kWidth>(own.operand), saved, previous);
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

// The sequences that a step's launches cover. In a packed batch they are the first few, rounded up by at most
// an eighth, since cuBLAS chooses a kernel anew for each count.
int64_t sequences_at(const Sequences& all, int index) {
  if (!all.batch_sizes) return all.batch;
  const int64_t live = all.batch_sizes[index];
  return std::min(all.batch, round_up(live, std::max<int64_t>(8, next_power_of_two(live) / 16)));
}

// The buffers that all steps reuse, as GEMM operands of `sequences` rows.
class Buffers {
 public:
  Buffers(Context& context, const Layer& layer)
      : layer_(layer),
        sums_(allocate(context, layer.cell.shape().gates)),
        operand_(layer.cell.shape().exchanges() == 1 ? nullptr : allocate(context, 1)),
        carry_(layer.cell.shape().states == 1 ? nullptr : allocate_carry(context, layer)) {}

  void* allocate(Context& context, int blocks) const {
    return context.scratch(layer_.sequences.batch * blocks * hidden() * size_of(layer_.dtype));
  }
  void* of_direction(void* states, int direction) const {
    return advance(states, layer_.dtype, direction * layer_.sequences.batch * hidden());
  }

  Matrix states(const void* data, int64_t sequences) const { return {data, sequences, hidden(), hidden()}; }
  Matrix operand(int64_t sequences) const { return states(operand_, sequences); }
  Matrix sums(int first, int count, int64_t sequences) const {
    return {advance(sums_, layer_.dtype, first * hidden()), sequences, count * hidden(),
            layer_.cell.shape().gates * hidden()};
  }
  Matrix weight(int direction, int first, int count) const {
    const void* rows =
        advance(layer_.parameters[direction].weight_hh, layer_.dtype, first * hidden() * hidden());
    return {rows, count * hidden(), hidden(), hidden()};
  }

  GateJob job(int direction, int index, Phase phase, void* state) const {
    return {direction, index, phase, state, sums_, operand_, carry_};
  }
  LaunchShape shape(int64_t sequences) const {
    return {ceil_div(sequences * hidden(), kThreads * size_multiple(layer_.dtype)), kThreads};
  }

 private:
  int64_t hidden() const { return layer_.hidden; }

  const Layer& layer_;
  void *sums_, *operand_, *carry_;
};

}  // namespace

void run_stepwise(Context& context, const ForwardRecurrence& params) {
  const Layer& layer = params.layer;
  const Sequences& all = layer.sequences;
  const Buffers buffers(context, layer);
  const GemmOptions options{layer.dtype, layer.allow_tf32};
  const std::string name = kernel_name(layer, "stepwise");
  const int direct = layer.cell.shape().direct_gates, others = layer.cell.shape().gates - direct;
  void* states = layer.wide_states ? buffers.allocate(context, layer.directions) : params.final_states[0];
  for (int d = 0; d < layer.directions; ++d) {
    void* state = buffers.of_direction(states, d);
    const auto gates = [&](int index, Phase phase, int64_t sequences) {
      with_type_and_cell(layer, [&]<class T, class Cell>() {
        launch(context, name.c_str(), forward_gates<T, Cell>, buffers.shape(sequences), params,
               buffers.job(d, index, phase, state));
      });
    };

    gates(0, Phase::Start, all.batch);
    for (int index = 0; index < all.steps;) {
      const int64_t sequences = sequences_at(all, index);
      const ScratchScope workspaces(context);
      const Gemm first(context, buffers.states(state, sequences), buffers.weight(d, 0, direct).t(),
                       buffers.sums(0, direct, sequences), options);
      std::optional<Gemm> second;
      if (others > 0)
        second.emplace(context, buffers.operand(sequences), buffers.weight(d, direct, others).t(),
                       buffers.sums(direct, others, sequences), options);
      for (; index < all.steps && sequences_at(all, index) == sequences; ++index) {
        first.run();
        gates(index, Phase::First, sequences);
        if (!second) continue;
        second->run();
        gates(index, Phase::Second, sequences);
      }
    }
  }
}

void run_stepwise(Context& context, const BackwardRecurrence& params) {
  const Layer& layer = params.layer;
  const Sequences& all = layer.sequences;
  const Buffers buffers(context, layer);
  const GemmOptions options{layer.dtype, layer.allow_tf32};
  const GemmOptions adding{.dtype = layer.dtype, .allow_tf32 = layer.allow_tf32, .accumulate = true};
  const std::string name = kernel_name(layer, "grad_stepwise");
  const int direct = layer.cell.shape().direct_gates, others = layer.cell.shape().gates - direct;
  // The GEMMs add to the first state's gradient, so it has their type until the end.
  void* const wanted = params.grad_initial_states[0];
  const bool in_place = wanted && !layer.wide_states;
  void* grads = in_place ? wanted : buffers.allocate(context, layer.directions);
  for (int d = 0; d < layer.directions; ++d) {
    void* grad = buffers.of_direction(grads, d);
    const auto gates = [&](int index, Phase phase, int64_t sequences) {
      with_type_and_cell(layer, [&]<class T, class Cell>() {
        launch(context, name.c_str(), backward_gates<T, Cell>, buffers.shape(sequences), params,
               buffers.job(d, index, phase, grad));
      });
    };
    const Matrix weight = as_right_operand(context, layer, buffers.weight(d, 0, direct));

    gates(0, Phase::Start, all.batch);
    for (int index = all.steps - 1; index >= 0;) {
      const int64_t sequences = sequences_at(all, index);
      const ScratchScope workspaces(context);
      const Gemm last(context, buffers.sums(0, direct, sequences), weight, buffers.states(grad, sequences),
                      adding);
      std::optional<Gemm> middle;
      if (others > 0)
        middle.emplace(context, buffers.sums(direct, others, sequences), buffers.weight(d, direct, others),
                       buffers.operand(sequences), options);
      for (; index >= 0 && sequences_at(all, index) == sequences; --index) {
        gates(index, Phase::First, sequences);
        if (middle) {
          middle->run();
          gates(index, Phase::Second, sequences);
        }
        if (index > 0 || wanted) last.run();
      }
    }
  }
  if (in_place || !wanted) return;
  cast::run_flat(context,
                 {grads, wanted, layer.dtype, DType::Float32, layer.directions * all.batch * layer.hidden});
}

}  // namespace paddle_ops::rnn
