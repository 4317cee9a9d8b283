// What the one-step kernels share: from the products of the input and the state to a step's results.
//
// Without an initial state they multiply zeros, so that a NaN among the weights shows as it does in torch.
#pragma once

#include "ops/rnn/cells/built_in.cuh"
#include "ops/rnn/layers/strategies.h"
#include "ops/rnn/step/plan.h"
#include "runtime/launch.cuh"

namespace paddle_ops::rnn {

// A cell with two exchanges takes two launches: the first forms the operand, which the second multiplies.
enum class Pass { Operand, Results };

struct StepParams : ForwardParams {
  Pass pass;
  int padded_hidden;  // the width of the saved gates, whose padding must be zero
  void* operands;     // [D, batch, H]
  void* carry;        // between the steps of a cell with more states than its output
  int time = 0;
  int previous_time = -1;  // whose output is the state, or -1 for the initial state
  bool is_last = true;
};

inline StepParams first_step(const ForwardParams& params) {
  return {params, Pass::Results, round_up(params.layer.hidden, size_multiple(params.layer.dtype))};
}

// Calls `run(step)` for each launch of a layer's only step.
template <class Run>
void for_each_pass(Context& context, const ForwardParams& params, Run run) {
  const Layer& layer = params.layer;
  StepParams step = first_step(params);
  if (layer.cell_shape.exchanges() == 2) {
    step.operands =
        context.scratch(layer.directions * layer.sequences.batch * layer.hidden * size_of(layer.dtype));
    step.pass = Pass::Operand;
    run(step);
    step.pass = Pass::Results;
  }
  run(step);
}

// Whether a sequence has this step, and whether its state is zeroed first. Only a lone step has lengths.
struct StepFlags {
  bool live, reset;

  StepFlags() = default;

  __device__ StepFlags(const StepParams& step, int64_t sequence) {
    const Sequences& all = step.layer.sequences;
    live = sequence < all.batch && (!all.lengths || all.lengths[sequence] > 0);
    reset = live && all.resets && all.resets[sequence * all.batch_rows + step.time * all.step_rows];
  }
};

// A few neighbouring units in one direction, for any sequence.
template <class T, class Cell, int kWidth>
class StepUnits {
 public:
  using Units = Values<T, kWidth>;
  using Sums = Slots<Cell, Units>;  // without the biases

  struct Before {
    Pack<T, kWidth> output;
    States<Cell, Units> states;  // the first stands in for the output if the layer's states are wide
    StepFlags flags;
  };

  __device__ StepUnits(const StepParams& step, int direction, int unit)
      : step_(step), unit_(unit), exists_(unit < step.layer.hidden) {
    const Layer& layer = step.layer;
    if (exists_) biases_ = load_biases<Cell, T, kWidth>(layer, direction, unit);
    first_block_ = step.time * layer.sequences.step_rows * layer.directions + direction;
    blocks_apart_ = layer.sequences.batch_rows * layer.directions;
    first_state_ = state_offset(layer, direction, 0, unit);
  }

  // Issues the loads that `finish` needs.
  __device__ Before load(int64_t sequence) const {
    const Layer& layer = step_.layer;
    const int64_t back = (step_.previous_time - step_.time) * layer.sequences.step_rows * layer.directions;
    const bool is_first = step_.previous_time < 0;
    const T* output =
        is_first ? in_states(static_cast<const T*>(layer.initial_operand), sequence)
                 : static_cast<const T*>(step_.output) + (block(sequence) + back) * layer.hidden + unit_;
    Before before{{}, {}, {step_, sequence}};
    if (!exists_ || sequence >= layer.sequences.batch || (is_first && !layer.initial_operand)) return before;
    if (has_wide_states<T>(layer)) {
      const void* states = is_first ? layer.initial_states[0] : step_.final_states[0];
      before.states[0] = load_values<kWidth>(in_states(static_cast<const Accumulator<T>*>(states), sequence));
    } else {
      before.output = load_pack<kWidth>(output);
    }
#pragma unroll
    for (int state = 1; state < kStates; ++state) {
      before.states[state] =
          is_first ? load_state<T, kWidth>(layer, layer.initial_states[state], state_at(sequence))
                   : load_values<kWidth>(in_carry<T>(layer, step_.carry, state, state_at(sequence)));
    }
    return before;
  }

  // Where the state is reset, the sums must not hold its products. `options` are the layer's.
  __device__ void finish(const CellOptions& options, int64_t sequence, Sums slots,
                         const Before& before) const {
    const Layer& layer = step_.layer;
    const bool in_batch = sequence < layer.sequences.batch, writes = in_batch && exists_;
    const bool wide = has_wide_states<T>(layer);
    States<Cell, Units> states = before.states;
    states[0] = choose(wide, states[0], widen(before.output));
    states = zero_if(before.flags.reset, states);
#pragma unroll
    for (int sum = 0; sum < Cell::shape().sums(); ++sum) slots[sum] = slots[sum] + biases_[sum];
    Cell::open(options, slots);
    if constexpr (Cell::shape().exchanges() == 2) {
      if (step_.pass == Pass::Operand)
        return store_values_if(writes, in_states(static_cast<T*>(step_.operands), sequence),
                               Cell::operand(options, slots, states));
    }

    const auto next = Cell::close(options, slots, states);
    store_values_if(writes, static_cast<T*>(step_.output) + block(sequence) * layer.hidden + unit_,
                    zero_if(!before.flags.live, next[0]));
    const auto carried = choose(before.flags.live, next, states);
#pragma unroll
    for (int state = 0; state < kStates; ++state) {
      // A wide final state also carries the first state from step to step, which the output would round.
      void* final_state = step_.final_states[state];
      if constexpr (kMayHaveWideStates<T>)
        store_values_if(writes && wide && (state == 0 || step_.is_last),
                        in_states(static_cast<float*>(final_state), sequence), carried[state]);
      store_values_if(writes && !wide && step_.is_last, in_states(static_cast<T*>(final_state), sequence),
                      carried[state]);
      if (state > 0)
        store_values_if(writes && !step_.is_last, in_carry<T>(layer, step_.carry, state, state_at(sequence)),
                        carried[state]);
    }
    if (!step_.gates) return;
    for (Units& slot : slots) slot = zero_if(!exists_, slot);
    store_slots_if(
        in_batch && unit_ < step_.padded_hidden, {step_.padded_hidden, Cell::swaps_gates(options)},
        static_cast<T*>(step_.gates) + block(sequence) * Cell::shape().slots * step_.padded_hidden + unit_,
        slots);
  }

 private:
  static constexpr int kStates = Cell::shape().states;

  // Among the [rows, D] blocks of the output or of the gates.
  __device__ int64_t block(int64_t sequence) const { return first_block_ + sequence * blocks_apart_; }

  __device__ int64_t state_at(int64_t sequence) const { return first_state_ + sequence * step_.layer.hidden; }

  template <class Element>
  __device__ Element* in_states(Element* states, int64_t sequence) const {
    return states + state_at(sequence);
  }

  const StepParams& step_;
  int unit_;
  bool exists_;
  int64_t first_block_, blocks_apart_, first_state_;
  Sums biases_{};
};

// Finishes a tile whose sums wait in shared memory, as [kParts, sums, kSequences, sums_stride]. A
// thread keeps its units, and takes a few sequences at once. With one exchange the usual activations get a
// copy of that loop with no branches.
template <class T, class Cell, int kWidth, int kSequences, int kUnits, int kParts, int kThreads>
__device__ void finish_tile(const StepParams& step, const Accumulator<T>* tile, int direction,
                            int64_t first_sequence, int first_unit) {
  constexpr int kAcross = kUnits / kWidth, kDown = kThreads / kAcross,
                kAtOnce = kSequences % kDown ? 1 : std::min(kWidth > 1 ? 2 : 4, kSequences / kDown);
  constexpr int kSums = Cell::shape().sums();
  static_assert(kThreads % kAcross == 0 && (kAtOnce == 1 || kSequences % (kAtOnce * kDown) == 0),
                "no thread reads past the tile");
  using Units = StepUnits<T, Cell, kWidth>;
  const int unit = threadIdx.x % kAcross * kWidth;
  const Units units(step, direction, first_unit + unit);
  const auto finish = [&](const CellOptions& options, int row, const typename Units::Before& before) {
    typename Units::Sums sums{};
#pragma unroll
    for (int i = 0; i < kParts * kSums; ++i) {
      sums[i % kSums] =
          sums[i % kSums] + load_values<kWidth>(tile + (i * kSequences + row) * sums_stride(kUnits) + unit);
    }
    units.finish(options, first_sequence + row, sums, before);
  };

  const CellOptions& options = step.layer.cell;
  const int rows = min(int64_t(kSequences), step.layer.sequences.batch - first_sequence);
  if (Cell::shape().exchanges() == 1 && options.has_usual_activations()) {
#pragma unroll 1
    for (int first = threadIdx.x / kAcross; first < rows; first += kAtOnce * kDown) {
      typename Units::Before before[kAtOnce];
      for (int i = 0; i < kAtOnce; ++i) before[i] = units.load(first_sequence + first + i * kDown);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        finish(options.with_usual_activations(), first + i * kDown, before[i]);
    }
    return;
  }
#pragma unroll 1
  for (int row = threadIdx.x / kAcross; row < rows; row += kDown)
    finish(options, row, units.load(first_sequence + row));
}

}  // namespace paddle_ops::rnn
