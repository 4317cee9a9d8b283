// fc in 16 bits on Hopper, for an output of too few tiles to fill the card. The blocks of a cluster own one
// tile, and each runs a TilePipeline over its part of K. Their sums pass through the pipeline's memory to
// SplitSums. Any sizes.
#include "ops/fc/kernels.h"
#include "ops/fc/split_sums.cuh"
#include "ops/fc/tile_operands.cuh"

namespace paddle_ops::fc {
namespace {

template <class T, int kGroups, int kBoxes, bool kDepthMajor>
__global__ void __launch_bounds__((kGroups + 1) * kWarpgroupThreads)
    split_tiles(PADDLE_OPS_GRID_CONSTANT ForwardParams params, PADDLE_OPS_GRID_CONSTANT TileOperands operands,
                PADDLE_OPS_GRID_CONSTANT Plan plan) {
  using Pipeline = TilePipeline<T, kGroups, kBoxes, kDepthMajor>;
  constexpr int kRows = kGroups * kBoxRows, kColumns = kBoxes * kBoxRows, kStride = sums_stride(kColumns);
  const Problem& problem = params.problem;
  const auto [row_tile, column_tile, split] = BlockPlace(plan);
  const int row = operands.first_row(problem, row_tile * kRows), column = column_tile * kColumns;
  const int rows = min(kRows, int(problem.rows()) - row),
            columns = min(kColumns, int(problem.columns()) - column);
  const int first_step = split * plan.steps;
  const int steps = min(plan.steps, ceil_div(int(problem.depth()), Pipeline::kDepth) - first_step);
  SplitSums<T> split_sums(params, plan, {row, column, rows, columns});
  Pipeline pipeline(plan.stages);
  if (pipeline.is_producer()) {
    prefetch_map(operands.input);
    prefetch_map(operands.weight);
    for (int i = 0; i < min(steps, plan.stages) * kBoxes && plan.prefetches && row == 0; ++i) {
      operands
          .weight_box<kDepthMajor>((first_step + i / kBoxes) * Pipeline::kDepth,
                                   column + i % kBoxes * kBoxRows)
          .prefetch();
    }
  }
  await_previous_kernel();

  split_sums.load_bias();
  float* staged = reinterpret_cast<float*>(pipeline.memory());
  if (pipeline.is_producer()) operands.feed(pipeline, row, column, first_step, steps);
  typename Pipeline::Sums sums = {};
  if (pipeline.is_consumer()) pipeline.multiply(sums, steps);
  __syncthreads();
  if (pipeline.is_consumer()) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own_row = pipeline.first_row() + 8 * half;
      for (int i = 0; i < kColumns / 8 && own_row < rows; ++i) {
        store_values(staged + own_row * kStride + 8 * i + pipeline.first_column(),
                     std::array{sums[i][2 * half], sums[i][2 * half + 1]});
      }
    }
  }
  __syncthreads();
  split_sums.finish(staged, 1, pipeline.memory() + plan.inbox_at);
}

}  // namespace

void run_split_tiles(Context& context, const ForwardParams& params, const Plan& plan) {
  with_tile_types(params.problem, [&]<class T, bool kDepthMajor>() {
    with_constant<1, 2>(plan.tile_rows / kBoxRows, [&]<int kGroups>() {
      with_constant<1, 2>(plan.tile_columns / kBoxRows, [&]<int kBoxes>() {
        launch(context, "fc_split_tiles", split_tiles<T, kGroups, kBoxes, kDepthMajor>, plan.shape, params,
               {params.problem, plan}, plan);
      });
    });
  });
}

}  // namespace paddle_ops::fc
