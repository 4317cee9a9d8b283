// The recurrence as a cuBLAS GEMM and a gate kernel a step, or two of each for a cell with two exchanges. A
// thread owns a few units of one sequence, and only launches synchronise. Two directions run side by side.
// Any size, type and card.
#include <optional>
#include <vector>

#include "device/ptx.cuh"
#include "ops/cast/plan.h"
#include "ops/rnn/cells/built_in.cuh"
#include "ops/rnn/layers/layer.h"
#include "runtime/gemm.h"
#include "runtime/launch.cuh"
#include "runtime/side_streams.h"

namespace paddle_ops::rnn {
namespace {

constexpr int kThreads = 128;
// A pack, but for float64: the exponentials of four units make a step take 5 us instead of 2.
constexpr int units_per_thread(int element_size) { return element_size == 8 ? 1 : kPackBytes / element_size; }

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
struct Owner {
  int64_t sequence;
  int unit;
  SequenceRows sequence_rows;
  T *state, *sums, *operand;

  __device__ Owner(const Layer& layer, const GateJob& job) {
    const int64_t at = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * kWidth;
    sequence = at / layer.hidden;
    unit = at - sequence * layer.hidden;
    sequence_rows = SequenceRows(layer, job.direction, sequence);
    state = static_cast<T*>(job.state) + at;
    sums = static_cast<T*>(job.sums) + sequence * Cell::shape().gates * layer.hidden + unit;
    operand = static_cast<T*>(job.operand) + at;
  }
};

template <class T, class Cell, int kWidth = units_per_thread(sizeof(T))>
__global__ void __launch_bounds__(kThreads)
    forward_gates(PADDLE_OPS_GRID_CONSTANT ForwardRecurrence params, GateJob job) {
  constexpr CellShape kShape = Cell::shape();
  const Layer& layer = params.layer;
  await_previous_kernel();
  const Owner<T, Cell, kWidth> own(layer, job);
  if (own.sequence >= layer.sequences.batch) return;
  // The first final state carries that state from step to step. If it is wide, the GEMM reads a rounded copy.
  const int64_t in_states = state_offset(layer, job.direction, own.sequence, own.unit);
  const auto carry = [&](int next_step, const States<Cell, Values<T, kWidth>>& states) {
    const auto carried = zero_if(own.sequence_rows.resets_before(layer, next_step), states);
    store_values(own.state, carried[0]);
    if (has_wide_states<T>(layer)) store_state<T>(layer, params.final_states[0], in_states, carried[0]);
#pragma unroll
    for (int state = 1; state < kShape.states; ++state) {
      store_values(in_carry<T>(layer, job.carry, state, in_states), carried[state]);
      if (!own.sequence_rows.has(next_step))
        store_state<T>(layer, params.final_states[state], in_states, carried[state]);
    }
  };
  if (job.phase == Phase::Start) {
    return carry(0, array_of<0, kShape.states>([&](int state) {
                   return load_state<T, kWidth>(layer, layer.initial_states[state], in_states);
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
  const auto states = array_of<0, kShape.states>([&](int state) {
    return state == 0 ? load_state<T, kWidth>(layer, params.final_states[0], in_states)
                      : load_values<kWidth>(in_carry<T>(layer, job.carry, state, in_states));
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
template <class T, class Cell, int kWidth>
__global__ void __launch_bounds__(kThreads)
    backward_gates(PADDLE_OPS_GRID_CONSTANT BackwardRecurrence params, GateJob job) {
  using Units = Values<T, kWidth>;
  constexpr CellShape kShape = Cell::shape();
  const Layer& layer = params.layer;
  await_previous_kernel();
  const Owner<T, Cell, kWidth> own(layer, job);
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
    for (int gate = 0; gate < kShape.gates && !own.sequence_rows.has(job.index); ++gate) pass_on(gate, {});
    carry(own.sequence_rows.length - 1, array_of<0, kShape.states>([&](int state) {
            return load_state<T, kWidth>(layer, params.grad_final_states[state], in_states);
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
  Slots<Cell, Units> saved{};
#pragma unroll
  for (int slot = 0; slot < Cell::kSlotsReadBack; ++slot)
    saved[slot] = load_values<kWidth>(saved_row + saved_gates.offset(slot));
  const bool was_reset = own.sequence_rows.resets_before(layer, job.index);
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
    if (job.phase != Phase::Second) {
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

// Where sequences lie end to end and the host does not know their lengths, `steps` is the count of all their
// rows. Launching that many would take `batch` times too long, which is worse than waiting for the lengths.
int steps_to_launch(Context& context, const Sequences& all) {
  if (!all.starts || all.steps < all.rows || all.batch == 1 || is_capturing(context.stream)) return all.steps;
  std::vector<int64_t> lengths(all.batch);
  check(cudaMemcpyAsync(lengths.data(), all.lengths, all.batch * sizeof(int64_t), cudaMemcpyDeviceToHost,
                        context.stream),
        "copy of the lengths");
  check(cudaStreamSynchronize(context.stream), "wait for the lengths");
  return std::clamp<int64_t>(std::ranges::max(lengths), 0, all.steps);
}

// Whether each direction gets a stream. One step would not repay the events.
bool forks(const Layer& layer) { return layer.directions > 1 && layer.sequences.steps > 1; }

// What the steps of one direction reuse, as GEMM operands of `sequences` rows.
class Direction {
 public:
  Direction(Context& context, const Layer& layer, int number, void* states, void* carry)
      : layer_(layer),
        number_(number),
        state_(advance(states, layer.dtype, number * layer.sequences.batch * hidden())),
        sums_(allocate(context, layer, layer.cell_shape.gates)),
        operand_(layer.cell_shape.exchanges() == 1 ? nullptr : allocate(context, layer, 1)),
        carry_(carry) {
    // Side streams must take no scratch of their own.
    constexpr size_t kWorkspaceBytes = 4 << 20;
    if (forks(layer)) workspace_ = {static_cast<char*>(context.scratch(kWorkspaceBytes)), kWorkspaceBytes};
  }

  // A [blocks, batch, H] array.
  static void* allocate(Context& context, const Layer& layer, int blocks) {
    return context.scratch(layer.sequences.batch * blocks * layer.hidden * size_of(layer.dtype));
  }

  MatrixView state(int64_t sequences) const { return {state_, sequences, hidden(), hidden()}; }
  MatrixView operand(int64_t sequences) const { return {operand_, sequences, hidden(), hidden()}; }
  MatrixView sums(int first, int count, int64_t sequences) const {
    return {advance(sums_, layer_.dtype, first * hidden()), sequences, count * hidden(),
            layer_.cell_shape.gates * hidden()};
  }
  MatrixView weight(int first, int count) const {
    const void* rows =
        advance(layer_.parameters[number_].weight_hh, layer_.dtype, first * hidden() * hidden());
    return {rows, count * hidden(), hidden(), hidden()};
  }

  GemmOptions options(bool accumulate = false) const {
    return {.dtype = layer_.dtype,
            .allow_tf32 = layer_.allow_tf32,
            .accumulate = accumulate,
            .workspace = workspace_};
  }
  GateJob job(int index, Phase phase) const {
    return {number_, index, phase, state_, sums_, operand_, carry_};
  }

 private:
  int64_t hidden() const { return layer_.hidden; }

  const Layer& layer_;
  int number_;
  void *state_, *sums_, *operand_, *carry_;
  std::span<char> workspace_;
};

// `states` is [D, batch, H].
std::vector<Direction> directions_of(Context& context, const Layer& layer, void* states) {
  void* carry = layer.cell_shape.states == 1 ? nullptr : allocate_carry(context, layer);
  std::vector<Direction> directions;
  for (int d = 0; d < layer.directions; ++d) directions.emplace_back(context, layer, d, states, carry);
  return directions;
}

template <class Run>
void for_each_direction(Context& context, const Layer& layer, Run run) {
  std::optional<SideStreams> streams;
  if (forks(layer)) streams.emplace(context, layer.directions);
  for (int d = 0; d < layer.directions; ++d) {
    if (streams) streams->switch_to(d);
    run(d);
  }
}

LaunchShape gate_shape(const Layer& layer, int64_t sequences, int width) {
  return {ceil_div(sequences * layer.hidden, kThreads * width), kThreads};
}

}  // namespace

void run_stepwise(Context& context, const ForwardRecurrence& params) {
  const Layer& layer = params.layer;
  const Sequences& all = layer.sequences;
  const std::string name = kernel_name(layer, "stepwise");
  const int direct = layer.cell_shape.direct_gates, others = layer.cell_shape.gates - direct;
  const int steps = steps_to_launch(context, all);
  void* states =
      layer.wide_states ? Direction::allocate(context, layer, layer.directions) : params.final_states[0];
  const std::vector<Direction> directions = directions_of(context, layer, states);
  for_each_direction(context, layer, [&](int d) {
    const Direction& own = directions[d];
    const auto gates = [&](int index, Phase phase, int64_t sequences) {
      with_type_and_cell(layer, [&]<class T, class Cell>() {
        launch(context, name.c_str(), forward_gates<T, Cell>,
               gate_shape(layer, sequences, units_per_thread(sizeof(T))), params, own.job(index, phase));
      });
    };

    gates(0, Phase::Start, all.batch);
    for (int index = 0; index < steps;) {
      const int64_t sequences = sequences_at(all, index);
      const ScratchScope workspaces(context);
      const Gemm first(context, own.state(sequences), own.weight(0, direct).t(),
                       own.sums(0, direct, sequences), own.options());
      std::optional<Gemm> second;
      if (others > 0)
        second.emplace(context, own.operand(sequences), own.weight(direct, others).t(),
                       own.sums(direct, others, sequences), own.options());
      for (; index < steps && sequences_at(all, index) == sequences; ++index) {
        first.run();
        gates(index, Phase::First, sequences);
        if (!second) continue;
        second->run();
        gates(index, Phase::Second, sequences);
      }
    }
  });
}

void run_stepwise(Context& context, const BackwardRecurrence& params) {
  const Layer& layer = params.layer;
  const Sequences& all = layer.sequences;
  const std::string name = kernel_name(layer, "grad_stepwise");
  const int direct = layer.cell_shape.direct_gates, others = layer.cell_shape.gates - direct;
  const int steps = steps_to_launch(context, all);
  // The GEMMs add to the first state's gradient, so it has their type until the end.
  void* const wanted = params.grad_initial_states[0];
  const bool in_place = wanted && !layer.wide_states;
  void* grads = in_place ? wanted : Direction::allocate(context, layer, layer.directions);
  const std::vector<Direction> directions = directions_of(context, layer, grads);
  std::vector<MatrixView> weights;
  for (const Direction& own : directions)
    weights.push_back(as_right_operand(context, layer, own.weight(0, direct)));

  for_each_direction(context, layer, [&](int d) {
    const Direction& own = directions[d];
    const auto gates = [&](int index, Phase phase, int64_t sequences) {
      with_type_and_cell(layer, [&]<class T, class Cell>() {
        constexpr int kWidest = units_per_thread(sizeof(T));
        with_constant<1, kWidest>(layer.hidden % kWidest == 0 ? kWidest : 1, [&]<int kWidth>() {
          launch(context, name.c_str(), backward_gates<T, Cell, kWidth>, gate_shape(layer, sequences, kWidth),
                 params, own.job(index, phase));
        });
      });
    };

    gates(steps - 1, Phase::Start, all.batch);
    for (int index = steps - 1; index >= 0;) {
      const int64_t sequences = sequences_at(all, index);
      const ScratchScope workspaces(context);
      const Gemm last(context, own.sums(0, direct, sequences), weights[d], own.state(sequences),
                      own.options(true));
      std::optional<Gemm> middle;
      if (others > 0)
        middle.emplace(context, own.sums(direct, others, sequences), own.weight(direct, others),
                       own.operand(sequences), own.options());
      for (; index >= 0 && sequences_at(all, index) == sequences; --index) {
        if (index < steps - 1) gates(index, Phase::First, sequences);
        if (middle) {
          middle->run();
          gates(index, Phase::Second, sequences);
        }
        if (index > 0 || wanted) last.run();
      }
    }
  });
  if (in_place || !wanted) return;
  cast::run_flat(context,
                 {grads, wanted, layer.dtype, DType::Float32, layer.directions * all.batch * layer.hidden});
}

}  // namespace paddle_ops::rnn
