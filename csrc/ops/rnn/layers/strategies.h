// The host's way into each strategy.
#pragma once

#include <functional>

#include "api/context.h"
#include "ops/rnn/common/recurrence.h"
#include "ops/rnn/planner/planner.h"
#include "runtime/gemm.h"

namespace paddle_ops::rnn {

inline void* allocate_carry(Context& context, const Layer& layer) {
  const int64_t count = layer.cell_shape.states * layer.directions * layer.sequences.batch * layer.hidden;
  return context.scratch(count * size_of(accumulator_of(layer.dtype)));
}

// A layer of one step, of any sizes.
void run_dot_step(Context& context, const ForwardParams& params);
void run_tiled_step(Context& context, const ForwardParams& params, bool large);
void run_gemm_step(Context& context, const ForwardParams& params);
// Every step of a layer, in a launch each.
void run_wgmma_steps(Context& context, const ForwardParams& params);

// Fills the first G blocks of a [rows, D, blocks, H] array.
void run_narrow_projection(Context& context, const Layer& layer, void* input_projection, int blocks);

// Runs the steps from `first` to before `end`, and calls `await_input` before the first launch that reads
// what they are fed. Windows come in the order of the pass. Where the recurrence has a carry they take no
// scratch, and so can run on a side stream.
using RunWindow = std::function<void(int first, int end, const std::function<void()>& await_input)>;

// The result refers to both arguments.
RunWindow prepare_stepwise(Context& context, const ForwardRecurrence& params);
RunWindow prepare_stepwise(Context& context, const BackwardRecurrence& params);

// A lone block or cluster that starts while the kernel before it still runs takes no SM that it needs. In a
// stack it would take another layer's.
inline LaunchShape launch_shape_of(const Plan& plan, const Window& window) {
  LaunchShape shape = plan.shape;
  shape.starts_early = shape.grid == shape.cluster && !window.carry;
  return shape;
}

template <class Recurrence>
void run_mma(Context& context, Pipeline<Recurrence> pipeline, const Plan& plan);
template <class Recurrence>
void run_mma_grid(Context& context, const Recurrence& params, const Plan& plan);

void run_mma_wide(Context& context, const ForwardRecurrence& params, const Plan& plan);

// Instantiated in a file for each pass and type, to compile side by side.
template <DType kType, class Recurrence>
void run_sliced(Context& context, const Recurrence& params, const Plan& plan);

// What `run_persistent` takes. Backward, the sliced strategies want each gate's weights transposed.
inline ForwardRecurrence for_persistent(Context&, const ForwardRecurrence& params, const Plan&) {
  return params;
}
BackwardRecurrence for_persistent(Context& context, BackwardRecurrence params, const Plan& plan);

template <class Recurrence>
void run_persistent(Context& context, const Recurrence& params, const Plan& plan);

// Any plan but a fused one. Returns false if the card refused it, so that the recurrence ran stepwise.
template <class Recurrence>
bool run_recurrence(Context& context, const Recurrence& params, const Plan& plan);

}  // namespace paddle_ops::rnn
