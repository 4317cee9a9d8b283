// The one geometry under softmax and layer_norm: how threads share the rows of a contiguous matrix.
//
// A row is read as the aligned packs that overlap it, so odd widths stay vectorised. Those packs are cut
// into `slices`, one to a block. In a slice, `lanes` threads take `packs` packs each, interleaved.
#pragma once

#include <algorithm>

#include "common/context.h"
#include "common/divisor.h"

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

  constexpr bool is_ragged() const { return columns % width != 0; }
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
  Divisor by_slices, by_lanes;
};

// A thread keeps at most 32 values, so that it needs 64 registers and an SM holds 1,024 threads. With 64
// values in half as many threads, 16-bit rows were 10 to 25% slower.
constexpr int kMaxRowThreads = 1024;
constexpr int max_row_packs(int values_per_pack) { return std::min(8, 32 / values_per_pack); }

// A grid with a team for every row. Threads keep `values_per_pack` widened values for each of their packs.
RowPlan plan_rows(const RowShape& matrix, int values_per_pack, const DeviceLimits& device);

constexpr int kMaxPersistentRowThreads = 512;
constexpr int kPersistentPacks = 2;  // with 4 the column sums spill, at half the speed
constexpr int kRowStages = 3;        // rows of a persistent team that are in shared memory, or on their way

// A grid that fills the card once, whose teams walk down the rows and keep their columns. Two tensors
// are staged in shared memory.
RowPlan plan_persistent_rows(const RowShape& matrix, const DeviceLimits& device);

}  // namespace paddle_ops
