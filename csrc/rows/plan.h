// The one geometry under softmax, the norms and the loss: how threads share the rows of a contiguous matrix.
//
// A row's aligned packs are cut into `slices`, one to a block. In a slice, `lanes` threads take `packs` packs
// each, interleaved. A ragged row also has a few elements before and after those packs: its edges. Short rows
// would be mostly edge, so they pass through shared memory as flat tiles, where a pack is one element.
#pragma once

#include <algorithm>

#include "api/context.h"
#include "device/divisor.h"

namespace paddle_ops {

enum class RowStrategy {
  Tile,     // a row is held by one warp or part of one, out of a tile in shared memory
  Warp,     // the same, straight from global memory
  Block,    // by several warps of one block
  Cluster,  // by the blocks of a cluster
  Grid,     // by blocks of a cooperative grid, which then walk on to later rows
  TwoPass,  // by unrelated blocks: one launch measures the slices, and a later one applies the totals
};

struct RowShape {
  int64_t rows, columns;
  int width;      // elements to a pack
  int inner = 1;  // rows interleaved element by element, as in [rows / inner, columns, inner]; only for tiles
  bool misaligned = false;       // a tensor that is read does not start on a pack
  bool batch_invariant = false;  // the order of a row's sums must not depend on `rows`, or on which row it is

  // The kernels for ragged rows also take the misaligned tensors.
  constexpr bool is_ragged() const { return columns % width != 0 || misaligned; }
};

struct RowPlan {
  RowShape matrix;
  RowStrategy strategy;
  int packs;
  int lanes;  // a power of two up to a warp, or whole warps
  int slices;
  int slice_packs, last_slice_packs;
  int rows_per_block;  // at once
  int tile_rows;       // all the rows that a block takes, under RowStrategy::Tile
  LaunchShape shape;
  Divisor by_slices, by_lanes, by_inner;
  // The blocks that fill the card once. They may start while the kernel before still runs, and then ask L2
  // for their rows: 5% off 8,192 rows of 768, and 20% off 2,048.
  int first_wave;
  // Starts from the last row. What the previous kernel touched last is still in L2.
  bool reversed = false;

  constexpr int64_t teams() const { return shape.grid / slices; }
};

// What one pass of an op needs for an element.
struct RowLoad {
  int values_per_pack;        // that a thread keeps in registers
  int element_bytes;          // one element of each of its tensors, together
  int row_bytes = 0;          // the statistics that a tile holds for a row
  int staged_tensors = 0;     // how many tensors a persistent team reads
  bool stays_packed = false;  // a thread holds two 16-bit values to a register, and so has room for kOddPacks
};

// A thread keeps at most 32 values, so that it needs 64 registers and an SM holds 1,024 threads. With 64
// values in half as many threads, 16-bit rows were 10 to 25% slower.
constexpr int kMaxRowThreads = 1024;
constexpr int max_row_packs(int values_per_pack) { return std::min(8, 32 / values_per_pack); }
// Widths such as 1,152 and 1,280 leave over a third of four packs empty, and then take 15% longer.
constexpr int kOddPacks = 5;

constexpr int kTileThreads = 128;
constexpr int kTileValueStep = 4, kMaxTileValues = 12;  // the values that a thread holds

// Whether the planners below can take these rows well. If not, they are the columns of column_plan.h.
bool suits_rows(const RowShape& matrix, const RowLoad& load, const DeviceLimits& device);

// A team for every row, or for every few.
RowPlan plan_rows(const RowShape& matrix, const RowLoad& load, const DeviceLimits& device);

// The plan of a pass that holds no row, and so has no use for clusters or tiles: see streams.cuh.
struct StreamPlan {
  RowPlan rows;  // its shape has a block for every slice
  int splits;    // blocks that share a row's slices, if the pass reduces
  Divisor by_splits;
};

constexpr int kStreamThreads = 256, kStreamPacks = 4;

StreamPlan plan_streams(RowShape matrix, const DeviceLimits& device);

// A block for each run of `group_rows` rows of whole packs. Its teams take their rows' slices in turn.
RowPlan plan_row_groups(const RowShape& matrix, int64_t group_rows, int threads, const DeviceLimits& device);

// A thread of a persistent team keeps two sums and two values for each of its columns. Each of a few stages
// of shared memory has its packs and edges of two or three tensors, and the statistics.
struct PersistentThread {
  int width, packs;
  bool ragged;

  // The most that fit the registers, and the only choice for ragged rows and for RowStrategy::Grid.
  static constexpr int usual_packs(int width) { return width == 8 ? 3 : 4; }

  constexpr int per_sm() const { return width * packs > 16 || ragged ? 384 : packs == 1 ? 768 : 512; }
  constexpr int scalar_bytes() const { return width == 2 ? 8 : 4; }
  constexpr int statistics_bytes() const { return 2 * scalar_bytes(); }
  constexpr int tensor_bytes() const { return packs * 16 + (ragged ? 2 * scalar_bytes() : 0); }
  constexpr int stage_bytes(int tensors) const { return statistics_bytes() + tensors * tensor_bytes(); }
};

// What a plan leaves free for its kernel's static shared memory. test_instantiations.py holds each kernel to
// it.
constexpr int kRowStaticSharedBytes = 2 << 10;

// Rows in flight for a persistent team. With more, the SMs nearest to memory run ahead, and the others finish
// alone: up to 10% slower. A Grid team measures one row ahead of the row that it finishes.
constexpr int kRowStages = 2, kGridRowStages = kRowStages + 1;
constexpr int kPersistentTilesPerSm = 6;

// A grid that fills the card once, whose teams walk down the rows and keep their columns.
RowPlan plan_persistent_rows(const RowShape& matrix, const RowLoad& load, const DeviceLimits& device);

}  // namespace paddle_ops
