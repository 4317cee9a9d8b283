// Which kernel runs a recurrence, and in what shape. All here is a pure function of the problem and the card.
#pragma once

#include <optional>
#include <vector>

#include "api/device.h"
#include "device/tile_shape.h"
#include "ops/rnn/common/plan.h"

namespace paddle_ops::rnn {

// Persistent kernels need independent thread scheduling and acquire and release at device scope.
constexpr int kPersistentCapability = 70;

// What a plan leaves free for its kernel's static shared memory. test_instantiations.py holds each kernel to
// it.
constexpr int kStaticSharedBytes = 1 << 10;

struct Problem {
  DType dtype;
  bool allow_tf32;
  CellShape cell;
  bool backward;
  int steps;
  int64_t batch, rows;
  int hidden;  // only the stepwise strategy takes one that is not whole packs
  int directions;
  int64_t input_size = 0;  // 0 unless the recurrence may project the input itself
  bool steps_together = true;
  bool packed = false;
  bool allow_split = false;
  bool exact_projection = false;
  int layers = 1;              // with more, only the plans that take a stack in one launch are wanted
  bool cell_suits_mma = true;  // it has one exchange, and is an own cell or has torch's options

  MatrixShape matrix() const { return {cell.gates, backward}; }
};

Problem problem_of(const Layer& layer, bool backward);

bool uses_tensor_cores(DType dtype, bool allow_tf32, const DeviceLimits& device);

// Every plan that can run the recurrence, in no order. Stepwise is always among them.
std::vector<Plan> list_plans(const Problem& problem, const DeviceLimits& device);
// The fastest of them, or the one of this rank.
Plan plan_recurrence(const Layer& layer, bool backward, const DeviceLimits& device, int rank);

// The layers of a stack run side by side, each a chunk of steps behind the last. Either one launch takes them
// all, or each has a share of the card and a launch for each chunk.
struct Overlap {
  Plan plan;  // every layer runs this plan
  int chunk_steps;

  bool is_one_launch() const { return plan.layers > 1; }
};

// Nothing if the layers are better run one after another. A rank other than 0 overlaps them if it can.
std::optional<Overlap> plan_overlap(const Layer& layer, int layers, bool backward, const DeviceLimits& device,
                                    int rank);

// ---- The wgmma kernel, which takes a single step or each step of the fused strategy.

bool can_fuse(const Problem& problem, const DeviceLimits& device);

constexpr int kWgmmaStepUnits = 64;

// The sequences that a block takes: 128, or 64 if 128 would leave half the card idle.
int wgmma_step_sequences(int64_t batch, int hidden, const DeviceLimits& device);

// ---- The input projection.

// A thread of the narrow projection keeps kNarrowSums rows of the weight in registers, and a block all rows.
// In float64 they would not fit.
constexpr int kMaxNarrowInput = 16, kNarrowSums = 4, kNarrowThreads = 256;

inline bool suits_narrow_projection(const Layer& layer) {
  return layer.dtype != DType::Float64 && layer.input_size <= kMaxNarrowInput &&
         layer.directions * layer.cell_shape.gates * layer.hidden <= kNarrowSums * kNarrowThreads;
}

}  // namespace paddle_ops::rnn
