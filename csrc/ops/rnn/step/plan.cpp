#include "ops/rnn/step/plan.h"

#include "ops/rnn/planner/cost.h"
#include "runtime/ranking.h"

namespace paddle_ops::rnn {
namespace {

StepPlan plan_of(StepKernel kernel, const Layer& layer, const DeviceLimits& device) {
  constexpr float kGemmsHandicap = 1.1;  // the host has two more launches to make
  const float microseconds = estimate_microseconds(StepPlan{kernel}, layer, device);
  return {kernel, kernel == StepKernel::Gemms ? kGemmsHandicap * microseconds : microseconds};
}

int64_t count_weights(const Layer& layer) {
  return int64_t(layer.cell_shape.gates) * layer.hidden * (layer.hidden + layer.input_size);
}

}  // namespace

std::vector<StepPlan> list_plans(const Layer& layer, const DeviceLimits& device) {
  std::vector<StepPlan> plans;
  const auto add_if = [&](bool can_run, StepKernel kernel) {
    if (can_run) plans.push_back(plan_of(kernel, layer, device));
  };
  const auto fits = [&](bool large) {
    return step_tile(large).shared_bytes(layer.cell_shape, layer.dtype) <= device.shared_per_block;
  };
  const bool tensor_cores = uses_tensor_cores(layer.dtype, layer.allow_tf32, device);
  add_if(true, StepKernel::Dots);
  add_if((tensor_cores || size_of(layer.dtype) > 2) && fits(false), StepKernel::SmallTiles);
  add_if(tensor_cores && fits(true), StepKernel::LargeTiles);
  add_if(can_fuse(problem_of(layer, false), device), StepKernel::Wgmma);
  add_if(layer.cell_shape.exchanges() == 1, StepKernel::Gemms);
  return plans;
}

std::optional<StepKernel> plan_single_step(const Layer& layer, const DeviceLimits& device, int rank) {
  if (layer.sequences.steps != 1 || layer.takes_projection) return std::nullopt;
  if (layer.sequences.batch <= kDotRows && rank == 0) return StepKernel::Dots;
  const std::vector<StepPlan> plans = list_plans(layer, device);
  if (rank >= int(plans.size())) return std::nullopt;
  const StepPlan plan = choose_plan(plans, rank);
  // With two exchanges, only the stepwise strategy has GEMMs. Its further launches take as long again.
  const bool wants_gemms = rank == 0 && layer.cell_shape.exchanges() == 2 &&
                           2 * plan_of(StepKernel::Gemms, layer, device).microseconds < plan.microseconds;
  return wants_gemms ? std::nullopt : std::optional(plan.kernel);
}

bool skips_padding(const Layer& layer) {
  if (layer.dtype != DType::Float64 || layer.cell_shape.is_own || layer.sequences.steps < 2) return false;
  // In float64 only cuBLAS reads the input, and only the persistent strategies need whole packs of units.
  if (layer.hidden % size_multiple(layer.dtype) == 0) return true;
  // What those save and what padding costs, as the weights that take as long to copy. From 170 layers of two
  // to eight steps on an H200.
  constexpr int64_t kSavedInTwoSteps = 1 << 18, kSavedPerLaterStep = 1 << 20, kCostPerState = 16;
  return count_weights(layer) + kCostPerState * layer.sequences.batch * layer.hidden >=
         kSavedInTwoSteps + (layer.sequences.steps - 2) * kSavedPerLaterStep;
}

bool skips_padding_backward(const Layer& layer, const DeviceLimits& device) {
  // One step cannot repay copies of the weights, unless many sequences meet them on tensor cores.
  // In 16 bits, a copy of 1.4 million weights pays from 32 sequences, and one of 7 million from 100 to 200.
  constexpr int64_t kManyWeights = 3 << 20;
  const int fewest_in_16_bits = count_weights(layer) > kManyWeights ? 128 : 32;
  const int fewest_padded_sequences = size_of(layer.dtype) == 2 ? fewest_in_16_bits : 256;
  const bool is_whole =
      layer.hidden % size_multiple(layer.dtype) == 0 && layer.input_size % size_multiple(layer.dtype) == 0;
  return layer.sequences.steps == 1 &&
         (is_whole || !device.has_tensor_cores_for(layer.dtype, layer.allow_tf32) ||
          layer.sequences.batch < fewest_padded_sequences);
}

}  // namespace paddle_ops::rnn
