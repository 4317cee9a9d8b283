// A thread owns one pack of columns and walks down the rows of its group. One barrier at the end lets the
// block add its threads' sums into one partial row, or into the result if there is one group.
#pragma once

#include "device/pack.cuh"
#include "device/ptx.cuh"
#include "ops/shared/column_sum.h"
#include "runtime/launch.cuh"

namespace paddle_ops {

// `Source` supplies the addends in two parts, so that several loads are in flight before any is used:
// `load(offset)` reads a pack, and `addends(offset, loaded)` turns it into values.
template <class Source, class T, int kWidth, class Real = Accumulator<T>>
__global__ void __launch_bounds__(kColumnSumThreads)
    column_sums(Source source, ColumnSumPlan plan, Real* partials, T* result) {
  constexpr int kInFlight = kWidth > 1 ? 4 : 8;
  const int64_t rows = plan.rows, columns = plan.columns;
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
  if (!partials && !result) return;

  __shared__ Real staged[kColumnSumThreads * kWidth];
  for (int e = 0; e < kWidth; ++e) staged[threadIdx.x * kWidth + e] = sums[e];
  __syncthreads();
  const int tile_columns = plan.across * kWidth;
  const int64_t first_column = first_pack * kWidth;
  for (int own = threadIdx.x; own < tile_columns && first_column + own < columns; own += kColumnSumThreads) {
    Real total = 0;
    for (int i = 0; i < down; ++i) total += staged[i * tile_columns + own];
    if (result) {
      result[first_column + own] = narrow<T>(total);
    } else {
      partials[group * columns + first_column + own] = total;
    }
  }
}

// Runs Source<T, width>{arguments...} over the matrix. With nowhere to put the sums, only its side effects
// remain.
template <template <class, int> class Source, class... Arguments>
void launch_column_sums(Context& context, const char* name, const ColumnSumPlan& plan, void* partials,
                        void* result, const Arguments&... arguments) {
  with_float_type(plan.dtype, [&]<class T>() {
    with_constant<1, kPackWidth<T>>(plan.width, [&]<int kWidth>() {
      launch(context, name, column_sums<Source<T, kWidth>, T, kWidth>, plan.shape, {arguments...}, plan,
             static_cast<Accumulator<T>*>(partials), static_cast<T*>(result));
    });
  });
}

// Sums the source's columns down to a `result` of the matrix's type, which may be null.
template <template <class, int> class Source, class... Arguments>
void total_columns(Context& context, const char* name, const ColumnSumPlan& plan, void* result,
                   const Arguments&... arguments) {
  if (!result || plan.row_groups == 1)
    return launch_column_sums<Source>(context, name, plan, nullptr, result, arguments...);
  void* partials = context.scratch(plan.partial_bytes());
  launch_column_sums<Source>(context, name, plan, partials, nullptr, arguments...);
  const FoldJob job{{partials, plan.row_groups, plan.columns}, plan.columns, result};
  fold(context, plan.dtype, {&job, 1});
}

}  // namespace paddle_ops
