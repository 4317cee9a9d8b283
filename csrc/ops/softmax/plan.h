// Which kernel runs a softmax, and in what shape.
#pragma once

#include "api/softmax.h"
#include "rows/plan.h"

namespace paddle_ops::softmax {

// ---- The axis is a row: the last, or a short one before a short inner axis.

// The backward pass keeps two packs as they were loaded, which is eight registers at most.
constexpr int kBackwardValuesPerPack = 8;

bool suits_rows(const Problem& problem, bool backward);
RowPlan plan_rows(const Problem& problem, bool backward, const DeviceLimits& device);
void run_rows(Context& context, const ForwardParams& params, const RowPlan& plan);
void run_rows(Context& context, const BackwardParams& params, const RowPlan& plan);

// ---- Otherwise the axis is a column, and neighbouring threads take neighbouring columns.

constexpr int kColumnThreads = 256;
constexpr int kColumnPackWidth = 4;
// Steps along the axis that a thread holds at once.
constexpr int kShortColumnDepth = 4;
constexpr int column_depth(int width) { return width == 1 ? 16 : 8; }

struct ColumnPlan {
  int width;  // columns of a thread: kColumnPackWidth or 1
  int depth;
  int across, along;  // threads of a block, over columns and over the axis
  int64_t tiles;      // blocks over the columns
  int slices;         // blocks over the axis; a cluster, or else two passes
  int64_t slice_length;
  LaunchShape shape;
  Divisor by_across, by_slices, by_inner;
};

ColumnPlan plan_columns(const Problem& problem, const DeviceLimits& device);
void run_columns(Context& context, const ForwardParams& params, const ColumnPlan& plan);
void run_columns(Context& context, const BackwardParams& params, const ColumnPlan& plan);

}  // namespace paddle_ops::softmax
