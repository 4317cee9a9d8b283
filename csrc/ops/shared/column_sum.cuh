// A thread owns one pack of columns and walks down the rows of its group. One barrier at the end lets the
// block add its threads' sums into one partial row.
#pragma once

#include "device/pack.cuh"
#include "device/ptx.cuh"
#include "ops/shared/column_sum.h"
#include "runtime/launch.cuh"

namespace paddle_ops {

// `Source` supplies the addends in two parts, so that several loads are in flight before any is used:
// `load(offset)` reads a pack, and `addends(offset, loaded)` turns it into values.
template <class Source, class Real, int kWidth>
__global__ void __launch_bounds__(kColumnSumThreads)
    column_sums(Source source, int64_t rows, int64_t columns, ColumnSumPlan plan, Real* partials) {
  constexpr int kInFlight = 4;
  const int down = kColumnSumThreads / plan.across, x = threadIdx.x % plan.across,
            y = threadIdx.x / plan.across;
  const int64_t group = blockIdx.x / plan.column_tiles,
                first_pack = blockIdx.x % plan.column_tiles * plan.across;
  const int64_t column = (first_pack + x) * kWidth, step = int64_t(plan.row_groups) * down;
  await_previous_kernel();

  std::array<Real, kWidth> sums{};
  if (y < down && column < columns) {
    for (int64_t row = group * down + y; row < rows; row += kInFlight * step) {
      decltype(source.load(0)) loaded[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (row + i * step < rows) loaded[i] = source.load((row + i * step) * columns + column);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (row + i * step >= rows) break;
        const auto addends = source.addends((row + i * step) * columns + column, loaded[i]);
        for (int e = 0; e < kWidth; ++e) sums[e] += addends[e];
      }
    }
  }
  if (!partials) return;

  __shared__ Real staged[kColumnSumThreads * kWidth];
  for (int e = 0; e < kWidth; ++e) staged[threadIdx.x * kWidth + e] = sums[e];
  __syncthreads();
  const int tile_columns = plan.across * kWidth;
  const int64_t own_column = first_pack * kWidth + threadIdx.x;
  if (threadIdx.x >= tile_columns || own_column >= columns) return;
  Real total = 0;
  for (int i = 0; i < down; ++i) total += staged[i * tile_columns + threadIdx.x];
  partials[group * columns + own_column] = total;
}

// Runs Source<T, width>{arguments...} over the matrix. Without `keep_sums` only its side effects remain.
template <template <class, int> class Source, class... Arguments>
PartialRows launch_column_sums(Context& context, const char* name, int64_t rows, int64_t columns, DType dtype,
                               bool keep_sums, const Arguments&... arguments) {
  const ColumnSumPlan plan = plan_column_sums(rows, columns, dtype, context.device);
  void* partials =
      keep_sums ? context.scratch(plan.row_groups * columns * size_of(accumulator_of(dtype))) : nullptr;
  with_float_type(dtype, [&]<class T>() {
    with_constant<1, kPackWidth<T>>(plan.width, [&]<int kWidth>() {
      launch(context, name, column_sums<Source<T, kWidth>, Accumulator<T>, kWidth>, plan.shape,
             {arguments...}, rows, columns, plan, static_cast<Accumulator<T>*>(partials));
    });
  });
  return {partials, plan.row_groups, columns};
}

}  // namespace paddle_ops
