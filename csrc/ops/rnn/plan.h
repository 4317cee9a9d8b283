// Which kernel runs a recurrence, and in what shape.
//
// A persistent kernel cuts the batch into tiles of `columns` sequences. A team of `blocks` blocks takes one
// tile in one direction through all its steps. Each block keeps the recurrent weights of `units` hidden
// units in registers, and after each step hands its part of the state to the rest of the team.
#pragma once

#include <optional>
#include <vector>

#include "api/rnn.h"
#include "device/tile_shape.h"

namespace paddle_ops::rnn {

// Persistent kernels need independent thread scheduling and acquire and release at device scope.
constexpr int kPersistentCapability = 70;

enum class Strategy {
  Warp,      // persistent: a sequence lives in part of a warp, or in two
  Block,     // persistent: the team is one block
  Cluster,   // persistent: the team is a cluster, and exchanges through its shared memory
  Grid,      // persistent: teams of a cooperative grid exchange through L2
  Stepwise,  // a GEMM and a gate kernel a step
  Fused,     // one wgmma kernel a step, which projects the input too; forward only
};

// What a plan leaves free for its kernel's static shared memory. tests/test_kernels.py holds each kernel to
// it.
constexpr int kStaticSharedBytes = 1 << 10;

constexpr int kWarpStrategyThreads = 128, kMaxWarpStrategyUnits = 2 * kWarpSize;
constexpr int warp_blocks_per_sm(int units) {
  return units > kWarpSize ? 2 : units == kWarpSize ? 3 : units == kWarpSize / 2 ? 4 : 6;
}

// A thread of a team keeps 96 or 192 words of weights. With 384 threads it has 168 registers, and with 256,
// 255.
constexpr int kLightWords = 96, kHeavyWords = 192;
constexpr int max_team_threads(int words, int width) { return words == kLightWords && width < 4 ? 384 : 256; }

// What the recurrent weights multiply and give. Forward, the gates share one vector and give a sum each.
// Backward, each has a vector of its own, and they add up to one sum.
struct MatrixShape {
  int gates;
  bool backward;

  constexpr int vectors() const { return backward ? gates : 1; }
  constexpr int sums() const { return backward ? 1 : gates; }

  // The bytes of a vector that meet one gate's weights in one thread, or for an MMA in the four lanes that
  // share two units.
  constexpr int slice_bytes(bool tensor_cores, int words) const {
    return words / gates * sizeof(uint32_t) * (tensor_cores ? 2 : 1);
  }
};

// How many slices of partial sums an owner reads together. Their count is padded to a multiple of it.
constexpr int slices_at_once(int width) { return width == 1 ? 8 : width == 2 ? 2 : 1; }

// A thread's inputs in shared memory: a stage for each step ahead, of `values` slots and one for a flag.
struct RingShape {
  int stages, values, slot_bytes;

  // An odd count of slots keeps neighbouring threads in different banks.
  constexpr int thread_bytes() const { return (stages * (values + 1) | 1) * slot_bytes; }
};

// Enough steps to cover a read from DRAM. The backward pass also reads the previous state and the output's
// gradient.
constexpr RingShape ring_shape(const CellShape& cell, bool warp, int width, int element_size, bool backward) {
  const int stages = warp ? 8 : width < 4 ? 4 : backward ? 2 : 3;
  return {stages, backward ? cell.slots + 2 : cell.gates, std::max(4, width * element_size)};
}

struct Plan {
  Strategy strategy;
  bool tensor_cores;
  int words;
  int width;  // neighbouring units whose gates one thread computes
  int units, blocks;
  int slices;  // parts into which a block's threads cut each dot product
  int columns;
  int first_owner, owners;  // the threads that compute gates, in whole warps
  int64_t jobs;             // tiles times directions

  // Shared memory, in bytes: the operands, then the biases and partial sums, then the ring of inputs.
  int operand_stride, operand_bytes;         // of one column, and of one copy of all
  int partial_stride, partial_slice_stride;  // of one column, and of one slice of all
  int partials_at, ring_at;

  LaunchShape shape;   // a cooperative grid with fewer teams than jobs is launched repeatedly
  float microseconds;  // estimated
  int resident_teams;  // that run at once
};

struct Problem {
  DType dtype;
  bool allow_tf32;
  CellShape cell;
  bool backward;
  int steps;
  int64_t batch, rows;
  int hidden;  // a multiple of size_multiple(dtype)
  int directions;
  int64_t fusable_input_size = 0;  // not 0 if all sequences step together, and their input is not projected

  MatrixShape matrix() const { return {cell.gates, backward}; }
};

Problem problem_of(const Layer& layer, bool backward);

// Every plan that can run the recurrence, in no order. Stepwise is always among them.
std::vector<Plan> list_plans(const Problem& problem, const DeviceLimits& device);
// The fastest of them, or the one of this rank.
Plan plan_recurrence(const Layer& layer, bool backward, const DeviceLimits& device, int rank);

// ---- Kernels that take one step, input projection included.

enum class StepKernel { Dots, SmallTiles, LargeTiles, Wgmma };

constexpr int kDotRows = 4;  // sequences that share a block's read of the weights

// A warp takes 32 sequences by 16 units.
struct StepTile {
  int warps_down, warps_across, warps_deep;
  int warp_bytes;  // of the depth, for one warp in one stage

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

// The small one splits the depth, so that a few sequences fill the card.
constexpr StepTile step_tile(bool large) { return large ? StepTile{4, 2, 1, 128} : StepTile{1, 1, 4, 64}; }

constexpr int kWgmmaStepUnits = 64;

// Of a block: 128, or 64 if that leaves half the card idle.
int wgmma_step_sequences(int64_t batch, int hidden, const DeviceLimits& device);

bool uses_tensor_cores(DType dtype, bool allow_tf32, const DeviceLimits& device);

// The kernel for a layer of one step, if it has one.
std::optional<StepKernel> plan_single_step(const Layer& layer, const DeviceLimits& device);

// A thread of the narrow projection keeps kNarrowSums rows of the weight in registers, and a block all rows.
constexpr int kMaxNarrowInput = 16, kNarrowSums = 4, kNarrowThreads = 256;

inline bool suits_narrow_projection(const Layer& layer) {
  return layer.input_size <= kMaxNarrowInput &&
         layer.directions * layer.cell.shape().gates * layer.hidden <= kNarrowSums * kNarrowThreads;
}

}  // namespace paddle_ops::rnn
