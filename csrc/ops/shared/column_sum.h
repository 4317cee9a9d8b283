// Sums over the rows of a tall matrix, as parameter gradients need them. Blocks write partial rows, and
// `fold` adds those in a fixed order, so equal inputs give equal bits.
#pragma once

#include <span>

#include "api/context.h"
#include "api/dtype.h"

namespace paddle_ops {

// Rows in the accumulator's type whose sum is wanted.
struct PartialRows {
  const void* data;
  int64_t count;
  int64_t stride;
};

struct FoldJob {
  PartialRows partials;
  int64_t columns;
  void* result;  // null skips the job
};

constexpr int kMaxFoldJobs = 16;

// Takes a launch for each kMaxFoldJobs jobs. Results have type `dtype`.
void fold(Context& context, DType dtype, std::span<const FoldJob> jobs);

struct ColumnSumPlan {
  int64_t rows, columns;
  DType dtype;
  int width;   // elements to an access
  int across;  // threads side by side; the rest of a block takes other rows
  int64_t column_tiles;
  int row_groups;  // and so, partial rows
  LaunchShape shape;

  size_t partial_bytes() const { return row_groups * columns * size_of(accumulator_of(dtype)); }
};

constexpr int kColumnSumThreads = 256;

// Sums the columns, down to a few partial rows, of a contiguous, 16-byte aligned matrix with at least one
// column.
ColumnSumPlan plan_column_sums(int64_t rows, int64_t columns, DType dtype, const DeviceLimits& device);
PartialRows sum_columns(Context& context, const void* matrix, int64_t rows, int64_t columns, DType dtype);
// Sums the columns down to one row of `dtype`, with a fold if that is needed.
void sum_columns_into(Context& context, const void* matrix, int64_t rows, int64_t columns, DType dtype,
                      void* result);

}  // namespace paddle_ops
