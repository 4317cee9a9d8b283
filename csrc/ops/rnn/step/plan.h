// Which kernel takes a layer of one step, input projection included.
#pragma once

#include "ops/rnn/planner/planner.h"

namespace paddle_ops::rnn {

enum class StepKernel { Dots, SmallTiles, LargeTiles, Wgmma, Gemms };

constexpr int kDotRows = 4;  // sequences that share a block's read of the weights

// A warp takes 32 sequences by 16 units.
struct StepTile {
  int warps_down, warps_across, warps_deep;
  int warp_bytes;  // how much of the depth one warp takes in one stage

  static constexpr int kStages = 3;

  constexpr int sequences() const { return 32 * warps_down; }
  constexpr int units() const { return 16 * warps_across; }
  constexpr int threads() const { return warps_down * warps_across * warps_deep * kWarpSize; }
  constexpr int row_bytes() const { return warps_deep * warp_bytes; }
  constexpr int stage_rows(const CellShape& cell) const { return sequences() + cell.gates * units(); }
  constexpr int shared_bytes(const CellShape& cell, DType dtype) const {
    const int sums = warps_deep * cell.sums() * sequences() * sums_stride(units());
    return std::max(kStages * stage_rows(cell) * row_bytes(), sums * size_of(accumulator_of(dtype)));
  }
};

// The small one splits the depth, so that a few sequences fill the card. The large one is for tensor cores.
// With thousands of sequences it is up to 1.8 times as fast as the next kernel: at odd sizes, or without
// wgmma.
constexpr StepTile step_tile(bool large) { return large ? StepTile{4, 2, 1, 128} : StepTile{1, 1, 4, 64}; }

struct StepPlan {
  StepKernel kernel;
  float microseconds;  // estimated
};

// Every kernel that can take a layer of one step, in no order.
std::vector<StepPlan> list_plans(const Layer& layer, const DeviceLimits& device);
// The fastest, or the one of this rank. Nothing means the kernels for many steps, which rank last.
std::optional<StepKernel> plan_single_step(const Layer& layer, const DeviceLimits& device, int rank);

// Whether both passes of a layer of several steps run on its own sizes. So do its saved gates.
bool skips_padding(const Layer& layer);

// Whether the backward pass of a layer runs stepwise on its own sizes, without padding.
bool skips_padding_backward(const Layer& layer, const DeviceLimits& device);

}  // namespace paddle_ops::rnn
