// Kernels for a pass that only reduces each row, or only writes it, under `plan_streams`. Neither holds a
// row, so no block waits for another, at any length.
//
// A reducing Pass names its Params and a Summary, and has a `Thread` that is built from the params and a row.
// `thread.add(summary, slice)` takes in a slice. `thread.finish(summary, team, leads)` is then called once by
// every thread of the block, with its own summary. A writing Pass has just `write(params, slice)`.
#pragma once

#include "device/reduce.cuh"
#include "rows/slice.cuh"
#include "runtime/launch.cuh"

namespace paddle_ops {

// A team takes its row's slices in turn. With too few rows to fill the card, several blocks share them, and
// leave their summaries to `finish_split_rows`.
template <class Pass, class Slice, class Summary = typename Pass::Summary>
__global__ void __launch_bounds__(kStreamThreads, kMaxRowThreads / kStreamThreads)
    reduce_rows(PADDLE_OPS_GRID_CONSTANT typename Pass::Params params, StreamPlan plan, Summary* of_blocks) {
  const unsigned team = plan.by_splits.divide(blockIdx.x), split = blockIdx.x - team * plan.splits;
  const int64_t rows_before = int64_t(team) * plan.rows.rows_per_block;
  Slice slice(plan.rows);
  slice.move_to(rows_before, split);
  if (blockIdx.x < plan.rows.first_wave) slice.prefetch(Pass::input(params));
  await_previous_kernel();

  typename Pass::Thread thread(params, slice.exists() ? slice.row : 0);
  Summary own = Summary::empty();
#pragma unroll 1
  for (int index = split; index < plan.rows.slices; index += plan.splits) {
    slice.move_to(rows_before, index);
    thread.add(own, slice);
  }
  ThreadGroup group(plan.rows.lanes, slice.row_in_block);
  if (plan.splits == 1) return thread.finish(own, group, slice.exists() && slice.lane == 0);
  own = Summary::combine(own, group);
  if (threadIdx.x == 0) of_blocks[blockIdx.x] = own;
}

template <class Pass, class Summary = typename Pass::Summary>
__global__ void __launch_bounds__(kStreamThreads)
    finish_split_rows(PADDLE_OPS_GRID_CONSTANT typename Pass::Params params, int splits,
                      const Summary* of_blocks) {
  await_previous_kernel();
  ThreadGroup block(blockDim.x);
  const Summary own = threadIdx.x < splits ? of_blocks[blockIdx.x * splits + threadIdx.x] : Summary::empty();
  typename Pass::Thread(params, blockIdx.x).finish(own, block, threadIdx.x == 0);
}

template <class Pass, class Slice>
__global__ void __launch_bounds__(kStreamThreads, kMaxRowThreads / kStreamThreads)
    write_rows(PADDLE_OPS_GRID_CONSTANT typename Pass::Params params, RowPlan plan) {
  const Slice slice(plan);
  await_previous_kernel();
  if (slice.exists()) Pass::write(params, slice);
}

// Calls `body.operator()<Slice>()` with the plan's, for a tensor of T.
template <class T, class Body>
void with_stream_slice(const RowPlan& plan, Body&& body) {
  if (plan.matrix.width == 1) return body.template operator()<RowSlice<1, kStreamPacks, false>>();
  with_constant<false, true>(plan.matrix.is_ragged(), [&]<bool kRagged>() {
    body.template operator()<RowSlice<kPackWidth<T>, kStreamPacks, kRagged>>();
  });
}

// `finish` runs in `plan.rows.teams()` blocks.
template <class Pass>
void run_reducing_pass(Context& context, const char* name, const StreamPlan& plan,
                       const typename Pass::Params& params) {
  using Summary = typename Pass::Summary;
  const LaunchShape shape{plan.rows.teams() * plan.splits, plan.rows.shape.block};
  auto* of_blocks =
      plan.splits > 1 ? static_cast<Summary*>(context.scratch(shape.grid * sizeof(Summary))) : nullptr;
  with_stream_slice<typename Pass::Input>(plan.rows, [&]<class Slice>() {
    launch(context, name, reduce_rows<Pass, Slice>, shape, params, plan, of_blocks);
  });
  if (plan.splits == 1) return;
  launch(context, "finish_split_rows", finish_split_rows<Pass>,
         {plan.rows.teams(), round_up(plan.splits, kWarpSize)}, params, plan.splits, of_blocks);
}

template <class Pass>
void run_writing_pass(Context& context, const char* name, const RowPlan& plan,
                      const typename Pass::Params& params) {
  with_stream_slice<typename Pass::Input>(
      plan, [&]<class Slice>() { launch(context, name, write_rows<Pass, Slice>, plan.shape, params, plan); });
}

}  // namespace paddle_ops
