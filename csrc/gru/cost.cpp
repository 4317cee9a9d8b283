// Times are in microseconds. Most come from a least-squares fit to some 3,800 plans for 100 problems on an
// H100, and the warp strategy's, kWide, kWideAndHeavy and kTranspose are estimates. No other card was timed.
// Moving the inputs and outputs costs every plan the same, and is left out.
#include "gru/cost.h"

namespace paddle_ops::gru {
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

float warp(const Plan& plan, const Problem& problem, const DeviceLimits& device) {
  constexpr float kLatency = 0.12, kPerBlock = 0.06, kPerBlockAndUnit = 0.004;
  const float blocks_per_sm = ceil_div(plan.jobs, device.sm_count);
  return likely_steps(problem) * (kLatency * exchanges_per_step(problem) +
                                  blocks_per_sm * (kPerBlock + kPerBlockAndUnit * plan.units));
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
  if (plan.strategy == Strategy::Warp) return warp(plan, problem, device);

  // Each wave loads its weights. The backward pass first transposes them, in a launch of its own.
  constexpr float kLoadLightWeights = 0.53, kTranspose = 6;
  const int teams_at_one_per_sm = plan.strategy == Strategy::Cluster ? device.resident_clusters[plan.blocks]
                                                                     : device.sm_count / plan.blocks;
  const int blocks_per_sm = ceil_div(std::min(plan.jobs, resident_teams), teams_at_one_per_sm);
  const float step =
      exchange(plan, problem, blocks_per_sm) + product(plan, blocks_per_sm) + gates(plan, problem);
  const float wave = kLoadLightWeights * plan.words / kLightWords + step * likely_steps(problem);
  return wave * ceil_div(plan.jobs, resident_teams) + (problem.backward ? kTranspose : 0);
}

}  // namespace paddle_ops::gru
