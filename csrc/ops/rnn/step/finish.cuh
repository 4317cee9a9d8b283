// What the one-step kernels share: from the products of the input and the state to a step's results.
#pragma once

#include "ops/rnn/cells/gru.cuh"
#include "ops/rnn/recurrence.h"
#include "runtime/launch.cuh"

namespace paddle_ops::rnn {

// A reset-before cell takes two launches: the first forms r * h, by which the second multiplies.
enum class Pass { ResetAfter, ResetState, ResetBefore };

struct Step : ForwardParams {
  Pass pass;
  int padded_hidden;   // of the saved gates, whose padding must be zero
  void* reset_states;  // [D, batch, H]: r * h, or null without an initial state
  int time = 0;
  int previous_time = -1;  // whose output is the state, or -1 for the initial state
  bool is_last = true;
};

inline Step first_step(const ForwardParams& params) {
  return {params, Pass::ResetAfter, round_up(params.layer.hidden, size_multiple(params.layer.dtype))};
}

// Calls `run(step)` for each launch of a layer's only step.
template <class Run>
void for_each_pass(Context& context, const ForwardParams& params, Run run) {
  const Layer& layer = params.layer;
  Step step = first_step(params);
  if (layer.cell.reset_after) return run(step);
  if (layer.initial_state) {
    step.reset_states =
        context.scratch(layer.directions * layer.sequences.batch * layer.hidden * size_of(layer.dtype));
    step.pass = Pass::ResetState;
    run(step);
  }
  step.pass = Pass::ResetBefore;
  run(step);
}

// Whether a sequence has this step, and whether its state is zeroed first. Only a lone step has lengths.
struct StepFlags {
  bool live, reset;

  StepFlags() = default;

  __device__ StepFlags(const Step& step, int64_t sequence) {
    const Sequences& all = step.layer.sequences;
    live = sequence < all.batch && (!all.lengths || all.lengths[sequence] > 0);
    reset = live && all.resets && all.resets[sequence * all.batch_rows + step.time * all.step_rows];
  }
};

// A few neighbouring units in one direction, for any sequence.
template <class T, int kWidth>
class StepUnits {
 public:
  using Units = Values<T, kWidth>;
  // By Gate. The candidate's sum has the input's product, the recurrent one the state's, and the gates' both.
  using Sums = std::array<Units, kSavedGates>;

  struct Before {
    Pack<T, kWidth> state;
    Units wide_state;  // in its place, if the layer's states are wide
    StepFlags flags;
  };

  __device__ StepUnits(const Step& step, int direction, int unit)
      : step_(step), unit_(unit), exists_(unit < step.layer.hidden) {
    const Layer& layer = step.layer;
    if (exists_) biases_ = {layer, direction, unit};
    first_block_ = step.time * layer.sequences.step_rows * layer.directions + direction;
    blocks_apart_ = layer.sequences.batch_rows * layer.directions;
    first_state_ = state_offset(layer, direction, 0, unit);
  }

  // Issues the loads that `finish` needs.
  __device__ Before load(int64_t sequence) const {
    const Layer& layer = step_.layer;
    const int64_t back = (step_.previous_time - step_.time) * layer.sequences.step_rows * layer.directions;
    const T* state = step_.previous_time < 0 ? in_states(static_cast<const T*>(layer.initial_state), sequence)
                                             : static_cast<const T*>(step_.output) +
                                                   (block(sequence) + back) * layer.hidden + unit_;
    Before before{{}, {}, {step_, sequence}};
    if (!exists_ || sequence >= layer.sequences.batch || (step_.previous_time < 0 && !layer.initial_state))
      return before;
    if (has_wide_states<T>(layer)) {
      const void* states = step_.previous_time < 0 ? layer.initial_state : step_.final_state;
      before.wide_state =
          load_values<kWidth>(in_states(static_cast<const Accumulator<T>*>(states), sequence));
    } else {
      before.state = load_pack<kWidth>(state);
    }
    return before;
  }

  // Where the state is reset, the sums must not hold its products. `cell` is the layer's.
  __device__ void finish(const Cell& cell, int64_t sequence, const Sums& sums, const Before& before) const {
    const Layer& layer = step_.layer;
    const bool in_batch = sequence < layer.sequences.batch, writes = in_batch && exists_;
    const bool wide = has_wide_states<T>(layer);
    const Units state = zero_if(before.flags.reset, choose(wide, before.wide_state, widen(before.state)));
    Units reset = sums[kReset] + biases_.reset, update = sums[kUpdate] + biases_.update;
    activate_gates(cell, reset, update);
    if (!cell.reset_after && step_.pass == Pass::ResetState) {
      return store_values_if(writes, in_states(static_cast<T*>(step_.reset_states), sequence), reset * state);
    }

    const Units recurrent = sums[kRecurrent] + biases_.recurrent;
    const Units candidate =
        activate_simple(cell.activation, sums[kCandidate] + biases_.candidate +
                                             (cell.reset_after ? reset * recurrent : recurrent));
    const Units next = blend(cell, update, candidate, state);
    store_values_if(writes, static_cast<T*>(step_.output) + block(sequence) * layer.hidden + unit_,
                    zero_if(!before.flags.live, next));
    // A wide final state also carries the state from step to step, which the output would round.
    const Units carried = choose(before.flags.live, next, state);
    if constexpr (kMayHaveWideStates<T>)
      store_values_if(writes && wide, in_states(static_cast<float*>(step_.final_state), sequence), carried);
    store_values_if(writes && !wide && step_.is_last, in_states(static_cast<T*>(step_.final_state), sequence),
                    carried);
    if (!step_.gates) return;
    store_gates_if(in_batch && unit_ < step_.padded_hidden, {step_.padded_hidden, cell.update_first},
                   static_cast<T*>(step_.gates) + block(sequence) * kSavedGates * step_.padded_hidden + unit_,
                   std::array{zero_if(!exists_, reset), zero_if(!exists_, update),
                              zero_if(!exists_, candidate), zero_if(!exists_, recurrent)});
  }

 private:
  // Among the [rows, D] blocks of the output or of the gates.
  __device__ int64_t block(int64_t sequence) const { return first_block_ + sequence * blocks_apart_; }

  template <class Element>
  __device__ Element* in_states(Element* states, int64_t sequence) const {
    return states + first_state_ + sequence * step_.layer.hidden;
  }

  const Step& step_;
  int unit_;
  bool exists_;
  int64_t first_block_, blocks_apart_, first_state_;
  Biases<T, kWidth> biases_;
};

// Finishes a tile whose sums wait in shared memory, as [kParts, kSavedGates, kSequences, sums_stride]. A
// thread keeps its units, and takes a few sequences at once. The usual cell gets a copy of that loop with no
// branches.
template <class T, int kWidth, int kSequences, int kUnits, int kParts, int kThreads>
__device__ void finish_tile(const Step& step, const Accumulator<T>* tile, int direction,
                            int64_t first_sequence, int first_unit) {
  constexpr int kAcross = kUnits / kWidth, kDown = kThreads / kAcross,
                kAtOnce = std::min(kWidth > 1 ? 2 : 4, kSequences / kDown);
  using Units = StepUnits<T, kWidth>;
  const int unit = threadIdx.x % kAcross * kWidth;
  const Units units(step, direction, first_unit + unit);
  const auto finish = [&](const Cell& cell, int row, const typename Units::Before& before) {
    typename Units::Sums sums{};
#pragma unroll
    for (int i = 0; i < kParts * kSavedGates; ++i) {
      sums[i % kSavedGates] = sums[i % kSavedGates] +
                              load_values<kWidth>(tile + (i * kSequences + row) * sums_stride(kUnits) + unit);
    }
    units.finish(cell, first_sequence + row, sums, before);
  };

  const Cell& cell = step.layer.cell;
  const int rows = min(int64_t(kSequences), step.layer.sequences.batch - first_sequence);
  if (cell.reset_after && cell.has_usual_activations()) {
#pragma unroll 1
    for (int first = threadIdx.x / kAcross; first < rows; first += kAtOnce * kDown) {
      typename Units::Before before[kAtOnce];
      for (int i = 0; i < kAtOnce; ++i) before[i] = units.load(first_sequence + first + i * kDown);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        finish({true, false, cell.update_keeps_state, Activation::Tanh, Activation::Sigmoid},
               first + i * kDown, before[i]);
    }
    return;
  }
#pragma unroll 1
  for (int row = threadIdx.x / kAcross; row < rows; row += kDown)
    finish(cell, row, units.load(first_sequence + row));
}

}  // namespace paddle_ops::rnn
