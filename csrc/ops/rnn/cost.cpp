// Times are in microseconds. Most come from a least-squares fit to some 3,800 plans for 100 problems on an
// H100, and the warp strategy's, kWide, kWideAndHeavy and kTranspose are estimates, and the one-step kernels'
// are read off a few dozen timings. No other card was timed. Moving the inputs and outputs costs every plan
// the same, and is left out.
#include "ops/rnn/cost.h"

#include "device/tile_shape.h"

namespace paddle_ops::rnn {
namespace {

constexpr int kSchedulersPerSm = 4;

// Where the host cannot see the lengths, `steps` is only a bound. A persistent kernel stops by itself.
float likely_steps(const Problem& problem) {
  return std::min<int64_t>(problem.steps, 2 * problem.rows / problem.batch);
}

int exchanges_per_step(const Problem& problem) { return problem.reset_after ? 1 : 2; }

float stepwise(const Problem& problem) {
  constexpr float kTwoLaunches = 6.9, kPerStateMegabyte = 1.8;
  const float per_billion_weights = size_of(problem.dtype) == 2 ? 6.4 : problem.allow_tf32 ? 24 : 190;
  const float states = float(problem.batch) * problem.hidden;
  const float step = kTwoLaunches * exchanges_per_step(problem) +
                     kPerStateMegabyte * states * size_of(problem.dtype) / 1e6 +
                     per_billion_weights * states * problem.hidden / 1e9;
  return step * problem.steps * problem.directions;
}

// Less the projection, which the other plans need besides.
float fused(const Problem& problem, const DeviceLimits& device) {
  constexpr float kProjectBillionBytes = 4, kProjectStateMegabyte = 2.4;
  const int sequences = wgmma_step_sequences(problem.batch, problem.hidden, device);
  const float per_tile = sequences == kBoxRows ? 5.5 : 7.6, per_kilobyte = sequences == kBoxRows ? 2.3 : 3.55;
  const float size = size_of(problem.dtype), input = problem.fusable_input_size;
  const int64_t tiles = ceil_div(problem.batch, sequences) * ceil_div(problem.hidden, kWgmmaStepUnits);
  const float step =
      ceil_div(tiles, device.sm_count) * (per_tile + per_kilobyte * (input + problem.hidden) * size / 1024);
  const float state_bytes = float(problem.batch) * problem.hidden * size;
  const float projection = state_bytes * (kProjectBillionBytes * input / 1e9 + kProjectStateMegabyte / 1e6);
  return (step - projection) * problem.steps * problem.directions;
}

float warp(const Plan& plan, const Problem& problem, const DeviceLimits& device) {
  constexpr float kLatency = 0.12, kPerBlock = 0.06, kPerBlockAndUnit = 0.004;
  constexpr float kPerWidestBlock = 0.2, kPerWidestBackwardBlock = 0.35;
  const float blocks_per_sm = ceil_div(plan.jobs, device.sm_count);
  const float per_block = plan.units <= kWarpSize ? kPerBlock + kPerBlockAndUnit * plan.units
                          : problem.backward      ? kPerWidestBackwardBlock
                                                  : kPerWidestBlock;
  return likely_steps(problem) * (kLatency * exchanges_per_step(problem) + blocks_per_sm * per_block);
}

float exchange(const Plan& plan, const Problem& problem, int blocks_per_sm) {
  constexpr float kBlockLatency = 0.19;
  constexpr float kClusterLatency = 0.28, kPerSend = 0.0051, kPerClusterKilobyte = 0.032;
  constexpr float kGridLatency = 1.3, kPerArrival = 0.0042, kPerGridKilobyte = 0.051;
  const int exchanges = exchanges_per_step(problem), vectors = problem.backward ? 3 : 1;
  const float kilobytes =
      vectors * plan.columns * problem.hidden * (plan.tensor_cores ? size_of(problem.dtype) : 4) / 1024.f;
  if (plan.strategy == Strategy::Block) return kBlockLatency * exchanges;
  if (plan.strategy == Strategy::Grid)
    return kGridLatency * exchanges + kPerArrival * plan.blocks + kPerGridKilobyte * kilobytes;
  return kClusterLatency * exchanges + kPerSend * plan.blocks * vectors +
         kPerClusterKilobyte * kilobytes * blocks_per_sm;
}

// A round is one pass over a thread's weights: for one column, or for an MMA's eight.
float product(const Plan& plan, int blocks_per_sm) {
  constexpr float kMmaRound = 0.13, kMmaRoundPerWarp = 0.066, kFmaRound = 0.055, kFmaRoundPerWarp = 0.061;
  const int warps = ceil_div(plan.units * plan.slices * (plan.tensor_cores ? 2 : 1), kWarpSize);
  const int queued = ceil_div(warps * blocks_per_sm, kSchedulersPerSm);
  const float light = plan.tensor_cores ? ceil_div(plan.columns, 8) * (kMmaRound + kMmaRoundPerWarp * queued)
                                        : plan.columns * (kFmaRound + kFmaRoundPerWarp * queued);
  return light * plan.words / kLightWords;
}

float gates(const Plan& plan, const Problem& problem) {
  constexpr float kPerPartialSum = 0.003, kBothRoles = 0.039, kWide = 0.1, kWideAndHeavy = 0.25;
  const float wide = plan.width < 4 ? 0 : plan.words == kHeavyWords ? kWideAndHeavy : kWide;
  return kPerPartialSum * plan.slices * plan.width * (problem.backward ? 1 : 3) +
         (plan.first_owner == 0 ? kBothRoles : 0) + wide;
}

}  // namespace

float estimate_microseconds(const Plan& plan, int64_t resident_teams, const Problem& problem,
                            const DeviceLimits& device) {
  if (plan.strategy == Strategy::Stepwise) return stepwise(problem);
  if (plan.strategy == Strategy::Fused) return fused(problem, device);
  if (plan.strategy == Strategy::Warp) return warp(plan, problem, device);

  // Each wave loads its weights. The backward pass first transposes them, in a launch of its own.
  constexpr float kLoadLightWeights = 0.53, kTranspose = 6;
  const int blocks_per_sm = ceil_div(std::min(plan.jobs, resident_teams), teams_at_one_per_sm(plan, device));
  const float step =
      exchange(plan, problem, blocks_per_sm) + product(plan, blocks_per_sm) + gates(plan, problem);
  const float wave = kLoadLightWeights * plan.words / kLightWords + step * likely_steps(problem);
  return wave * ceil_div(plan.jobs, resident_teams) + (problem.backward ? kTranspose : 0);
}

bool dots_beat_tiles(const Layer& layer, bool has_wgmma, const DeviceLimits& device) {
  constexpr float kTilesStartLater = 4.5, kPerUnitAndSm = 0.22, kPerMegabyteAndSm = 20;
  const float kilobytes = (layer.input_size + layer.hidden) * size_of(layer.dtype) / 1024.f;
  const float read =
      layer.hidden * (kPerUnitAndSm + kPerMegabyteAndSm * 3 * kilobytes / 1024) / device.sm_count;
  return read * ceil_div(layer.sequences.batch, kDotRows) <=
         kTilesStartLater + (has_wgmma ? 1.6f : 3.5f) * kilobytes;
}

}  // namespace paddle_ops::rnn
