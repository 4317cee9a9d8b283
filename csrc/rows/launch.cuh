// The launches that a RowPlan stands for.
#pragma once

#include "rows/team.cuh"
#include "runtime/launch.cuh"

namespace paddle_ops {

// Between two passes: one block a row. Thread 0 carries the running total through each round.
template <class Summary>
__global__ void combine_slices(const Summary* of_slices, int slices, Summary* of_rows) {
  await_previous_kernel();
  ThreadGroup block(blockDim.x);
  const Summary* parts = of_slices + int64_t(blockIdx.x) * slices;
  Summary total = Summary::empty();
  for (int first = 0; first < slices; first += blockDim.x - 1) {
    const int slice = first + int(threadIdx.x) - 1;
    total = Summary::combine(threadIdx.x == 0 ? total
                             : slice < slices ? parts[slice]
                                              : Summary::empty(),
                             block);
  }
  if (threadIdx.x == 0) of_rows[blockIdx.x] = total;
}

// A kernel's name under each RowStrategy.
using RowKernelNames = std::array<const char*, 6>;

#define PADDLE_OPS_ROW_NAMES(op) \
  (RowKernelNames{op "_tile", op "_warp", op "_block", op "_cluster", op "_grid", op "_two_pass"})

template <class Params, class Summary>
using RowKernel = void (*)(Params, RowPlan, Summaries<Summary>);

// `kernel` runs any strategy but Grid, whose plans fall back to it if the card cannot hold their blocks.
template <class Params, class Summary>
void launch_rows(Context& context, const RowKernelNames& names, RowKernel<Params, Summary> kernel,
                 RowPlan plan, const Params& params,
                 std::type_identity_t<RowKernel<Params, Summary>> grid_kernel = nullptr) {
  if (plan.strategy == RowStrategy::Grid) {
    const size_t bytes = plan.shape.grid * RowBoard<Summary>::kBytesPerBlock;
    auto* board = static_cast<uint64_t*>(context.scratch(bytes));
    fill_bytes(context, board, bytes, 0);
    try {
      return launch(context, names[int(plan.strategy)], grid_kernel, plan.shape, params, plan,
                    {.board = board});
    } catch (const NotResident&) {
      plan.strategy = RowStrategy::TwoPass;
      plan.shape.cooperative = false;
    }
  }
  const auto run = [&](const Summaries<Summary>& summaries) {
    launch(context, names[int(plan.strategy)], kernel, plan.shape, params, plan, summaries);
  };
  if (plan.strategy != RowStrategy::TwoPass) return run({});

  const int64_t rows = plan.matrix.rows;
  auto* of_rows = static_cast<Summary*>(context.scratch(rows * (1 + plan.slices) * sizeof(Summary)));
  Summary* of_slices = of_rows + rows;
  run({.of_slices = of_slices, .measuring = true});
  plan.reversed = !plan.reversed;
  if (plan.slices <= plan.lanes) return run({.of_slices = of_slices});
  const int threads = std::min(1024, round_up(plan.slices + 1, kWarpSize));
  launch(context, "combine_slices", combine_slices<Summary>, {rows, threads}, of_slices, plan.slices,
         of_rows);
  run({.of_rows = of_rows});
}

}  // namespace paddle_ops
