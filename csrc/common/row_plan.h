// The one geometry under softmax and layer_norm: how threads share the rows of a contiguous matrix.
//
// A row is read as the aligned packs that overlap it, so odd widths stay vectorised. Those packs are cut
// into `slices`, one to a block. In a slice, `lanes` threads take `packs` packs each, interleaved.
#pragma once

#include "common/context.h"

namespace paddle_ops {

enum class RowStrategy {
  Warp,     // a row is held by one warp, or by part of one
  Block,    // by several warps of one block
  Cluster,  // by the blocks of a cluster
  TwoPass,  // by unrelated blocks: one launch measures the slices, and a later one applies the totals
};

struct RowShape {
  int64_t rows, columns;
  int width;  // elements to a pack
};

struct RowPlan {
  RowShape matrix;
  RowStrategy strategy;
  int packs;
  int lanes;  // a power of two up to a warp, or whole warps
  int slices;
  int slice_packs;
  int rows_per_block;
  LaunchShape shape;

  // How many rows the grid holds at once.
  constexpr int64_t rows_in_flight() const { return shape.grid / slices * rows_per_block; }
};

// The most threads that a kernel keeping this many 32-bit values in each may have.
constexpr int max_row_threads(int values) { return values > 32 ? 256 : 1024; }

// A grid with a team for every row. Threads keep `tensors` tensors in registers, widened.
RowPlan plan_rows(const RowShape& matrix, int tensors, const DeviceLimits& device);

constexpr int kMaxPersistentRowThreads = 512;
constexpr int kRowStages = 3;  // rows of a persistent team that are in shared memory, or on their way

// A grid that fills the card once, whose teams walk down the rows and keep their columns. Two tensors
// are staged in shared memory.
RowPlan plan_persistent_rows(const RowShape& matrix, const DeviceLimits& device);

}  // namespace paddle_ops
