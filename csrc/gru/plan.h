// Which kernel runs a recurrence, and in what shape.
//
// A persistent kernel cuts the batch into tiles of `columns` sequences. A team of `blocks` blocks takes one
// tile in one direction through all its steps. Each block keeps the recurrent weights of `units` hidden
// units in registers, and after each step hands its part of the state to the rest of the team.
#pragma once

#include <vector>

#include "gru/gru.h"

namespace paddle_ops::gru {

// Persistent kernels need independent thread scheduling and acquire and release at device scope.
constexpr int kPersistentCapability = 70;

enum class Strategy {
  Warp,      // persistent: a sequence lives in part of a warp
  Block,     // persistent: the team is one block
  Cluster,   // persistent: the team is a cluster, and exchanges through its shared memory
  Grid,      // persistent: teams of a cooperative grid exchange through L2
  Stepwise,  // a GEMM and a gate kernel a step
};

constexpr int kWarpStrategyThreads = 128;
constexpr int warp_blocks_per_sm(int units) {
  return units == kWarpSize ? 3 : units == kWarpSize / 2 ? 4 : 6;
}

// A thread of a team keeps 96 or 192 words of weights. With 384 threads it has 168 registers, and with 256,
// 255.
constexpr int kLightWords = 96, kHeavyWords = 192;
constexpr int max_team_threads(int words, int width) { return words == kLightWords && width < 4 ? 384 : 256; }

// The operand bytes that meet one gate's weights in one thread, or for an MMA in the four lanes of two units.
constexpr int slice_bytes(bool tensor_cores, int words) { return words / 3 * 4 * (tensor_cores ? 2 : 1); }

// How many slices of partial sums an owner reads together. Their count is padded to a multiple of it.
constexpr int slices_at_once(int width) { return width == 1 ? 8 : width == 2 ? 2 : 1; }

// A thread's inputs in shared memory: a stage for each step ahead, of `values` slots and one for a flag.
struct RingShape {
  int stages, values, slot_bytes;

  // An odd count of slots keeps neighbouring threads in different banks.
  constexpr int thread_bytes() const { return (stages * (values + 1) | 1) * slot_bytes; }
};

// Enough steps to cover a read from DRAM.
constexpr RingShape ring_shape(bool warp, int width, int element_size, bool backward) {
  const int stages = warp ? 8 : width < 4 ? 4 : backward ? 2 : 3;
  return {stages, backward ? kSavedGates + 2 : 3, std::max(4, width * element_size)};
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
};

struct Problem {
  DType dtype;
  bool allow_tf32, reset_after, backward;
  int steps;
  int64_t batch, rows;
  int hidden;  // a multiple of size_multiple(dtype)
  int directions;
};

// Every plan that can run the recurrence, the fastest first. Stepwise is always among them.
std::vector<Plan> rank_plans(const Problem& problem, const DeviceLimits& device);

constexpr int kSingleStepRows = 4;  // sequences that share a block's read of the weights

bool suits_single_step(const Layer& layer, const DeviceLimits& device);

// A thread of the narrow projection keeps kNarrowSums rows of the weight in registers, and a block all rows.
constexpr int kMaxNarrowInput = 16, kNarrowSums = 4, kNarrowThreads = 256;

inline bool suits_narrow_projection(const Layer& layer) {
  return layer.input_size <= kMaxNarrowInput &&
         layer.directions * 3 * layer.hidden <= kNarrowSums * kNarrowThreads;
}

}  // namespace paddle_ops::gru
