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
  Warp,        // persistent: a sequence lives in part of a warp
  Block,       // persistent: the team is one block
  Cluster,     // persistent: the team is a cluster, and exchanges through its shared memory
  Grid,        // persistent: teams of a cooperative grid exchange through L2
  Stepwise,    // a GEMM and a gate kernel a step
};

constexpr int kWarpStrategyThreads = 128;

// A thread of a team keeps 96 or 192 words of weights, and the register file then sets the block's size.
constexpr int kLightWords = 96, kHeavyWords = 192;
constexpr int max_team_threads(int words) { return words == kLightWords ? 384 : 256; }

// Steps of input in shared memory or on their way: enough to cover a read from DRAM.
constexpr int ring_stages(bool warp, int width, bool backward) { return warp ? 8 : width < 4 ? 4 : backward ? 2 : 3; }
constexpr int ring_values(bool backward) { return backward ? kSavedGates + 2 : 3; }

// Keeps the partial sums that a warp's MMA writes in different banks.
constexpr int kPartialPadding = 4;

struct Plan {
  Strategy strategy;
  bool tensor_cores;
  int words;
  int width;  // neighbouring units whose gates one thread computes
  int units, blocks;
  int slices;  // parts into which a block's threads cut each dot product
  int columns;
  int64_t jobs;  // tiles times directions

  // Shared memory: the operand vectors come first, then the partial sums, then the ring of inputs.
  int operand_stride;  // bytes from one sequence's vector to the next
  int partials_at, ring_at;

  LaunchShape shape;
  float microseconds;  // estimated
};

struct Problem {
  DType dtype;
  bool allow_tf32, reset_after, backward;
  int steps;
  int64_t batch;
  int hidden;  // a multiple of size_multiple(dtype)
  int directions;
};

// Every plan that can run the recurrence, the fastest first. Stepwise is always among them.
std::vector<Plan> rank_plans(const Problem& problem, const DeviceLimits& device);

constexpr int kSingleStepRows = 4;  // sequences that share a block's read of the weights

bool suits_single_step(const Layer& layer, const DeviceLimits& device);

}  // namespace paddle_ops::gru
