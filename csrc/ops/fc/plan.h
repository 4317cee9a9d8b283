// Which kernel computes fc's forward pass, and in what shape.
#pragma once

#include <optional>
#include <vector>

#include "api/fc.h"
#include "device/divisor.h"
#include "device/tile_shape.h"

namespace paddle_ops::fc {

enum class Strategy {
  Dots,             // one row or one column of the output: a few threads to each of its sums
  FewRows,          // the weight streams through registers, past a few rows of the input
  FewColumns,       // the mirror image: the input streams past a few columns of the weight
  SplitTiles,       // wgmma: a cluster to each tile of the output, which splits K
  PersistentTiles,  // wgmma: each block takes tile after tile
  Gemm,             // cuBLAS, then a pass for the activation
};

// What a plan leaves free for a wgmma kernel's static shared memory. test_instantiations.py holds each kernel
// to it.
constexpr int kStaticSharedBytes = 256;

struct Plan {
  Strategy strategy;
  // A block's part of the output. The skinny strategies count the streaming side as the columns.
  int tile_rows, tile_columns;
  int64_t row_tiles, column_tiles;
  int splits = 1;   // blocks along K
  int steps;        // along K, of one block
  int depth_warps;  // skinny: warps along K; the others take further columns
  int lanes;        // Dots: threads to a sum
  int stages;       // wgmma: of the pipeline
  int inbox_at;     // in shared memory, where the sums of a split arrive
  int owned_rows;   // the rows of a tile that each block of a split finishes
  bool prefetches;  // a block fetches its first weights to L2 while the kernel before still runs
  Divisor by_splits, by_row_tiles, by_owned_rows;
  Divisor by_column_tiles, by_last_band;  // PersistentTiles
  LaunchShape shape;
  float microseconds;  // estimated
};

// A thread of the dot kernel takes this many packs in a step, or single elements if rows are not whole packs.
// Left to aim for more blocks, the compiler saves registers by waiting for each load in turn.
constexpr int kDotThreads = 256, kDotBlocksPerSm = 4;
constexpr int dot_loads(int width) { return width > 1 ? 4 : 8; }

// Both [count, K]: the matrix that is read once, and the vector that each of its rows meets.
struct DotOperands {
  MatrixView tall, vector;
  int width;  // the elements in one load

  explicit DotOperands(const Problem& problem);
  bool lie_along_depth() const { return !tall.transposed && !vector.transposed; }
};

// A warp of a skinny kernel takes 8 packs of the streaming side by 4 packs of K in a step.
constexpr int kSkinnyWarps = 8, kSkinnyTileRows = 8;
constexpr int skinny_warp_columns(int width) { return 8 * width; }
constexpr int skinny_step_depth(int width) { return 4 * width; }

// Two warpgroups multiply, one warp fetches, and the others finish the tile before. The widest tile's sums
// leave registers for only three of those.
constexpr int kPersistentRows = 2 * kBoxRows;
constexpr int persistent_threads(int boxes) { return (boxes == 4 ? 3 : 4) * kWarpgroupThreads; }

constexpr int kBandRows = 16;  // in tiles

// Every plan that can run the problem, in no order. Gemm is always among them.
std::vector<Plan> list_plans(const Problem& problem, const DeviceLimits& device);
// The fastest of them, or the one of this rank.
Plan plan_forward(const Problem& problem, const DeviceLimits& device, int rank);

// Plans the gated form as one launch, if it has few rows and suitable weights: a FewRows plan for twice the
// columns, which the gate and the up projection take in turn.
std::optional<Plan> plan_gated(const GatedParams& params, const DeviceLimits& device, int rank);

// The sizes of a @ b on copies whose rows are whole packs.
struct Padding {
  int64_t rows, depth, columns;
  bool copies_result;
  float copied_bytes;
};

// Nothing unless cuBLAS gains more from those than they cost.
std::optional<Padding> plan_padding(const MatrixView& a, const MatrixView& b, DType dtype, bool allow_tf32,
                                    const DeviceLimits& device);

}  // namespace paddle_ops::fc
