// How threads share the middle axis of a contiguous [outer, length, inner], where a row is one of its
// columns.
#pragma once

#include "api/context.h"
#include "device/divisor.h"

namespace paddle_ops {

struct ColumnShape {
  int64_t outer, length, inner;
  bool misaligned = false;       // a tensor that is read does not start on a pack
  bool batch_invariant = false;  // the order of a column's sums must not depend on `outer`

  constexpr int64_t columns() const { return outer * inner; }
};

constexpr int kColumnThreads = 256;
// A float64 thread with several columns spills, and its exponentials are one long chain.
constexpr int column_pack_width(int element_bytes) { return element_bytes < 8 ? 4 : 1; }
// Steps along the axis that a thread holds at once.
constexpr int kShortColumnDepth = 4;
constexpr int column_depth(int width) { return width == 1 ? 16 : 8; }

// What a pass does with a column.
enum class ColumnWork { Reduces, Writes, Both };

struct ColumnPlan {
  ColumnShape tensor;
  int width;  // columns of a thread: `column_pack_width` or 1
  int depth;
  int across, along;  // threads of a block, over columns and over the axis: a power of two, and whole warps
  int64_t tiles;      // blocks over the columns
  int slices;         // blocks over the axis; a cluster, or else two launches
  int64_t slice_length;
  int64_t step_stride;  // between a thread's elements
  int merging_lanes;    // to a column, when a block merges its threads' summaries
  LaunchShape shape;
  Divisor by_across, by_slices, by_inner;
};

// `blocks_per_sm` counts blocks of kColumnThreads.
ColumnPlan plan_columns(const ColumnShape& tensor, int element_bytes, ColumnWork work,
                        const DeviceLimits& device, int blocks_per_sm = 4);

}  // namespace paddle_ops
