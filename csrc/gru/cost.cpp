#include "gru/cost.h"

namespace paddle_ops::gru {

float estimate_microseconds(const Plan& plan, int64_t resident_teams, const Problem& problem,
                            const DeviceLimits& device) {
  const float cells = float(problem.batch) * problem.hidden;
  if (plan.strategy == Strategy::Stepwise) {
    const float rate = size_of(problem.dtype) == 2 ? 3e8 : problem.allow_tf32 ? 1.5e8 : 2e7;
    return problem.steps * problem.directions *
           (7 + 3 * cells * problem.hidden / rate + cells * size_of(problem.dtype) * 4e-6);
  }
  const int64_t waves = ceil_div(plan.jobs, resident_teams);
  const float per_sm = ceil_div(std::min(plan.jobs, resident_teams) * plan.blocks, device.sm_count);
  if (plan.strategy == Strategy::Warp)
    return problem.steps * waves * (0.15 + per_sm * (0.02 + plan.units * 0.002));
  const int vectors = problem.backward ? 3 : 1;
  const float warps = plan.units * plan.slices / (plan.tensor_cores ? 16.f : 32.f);
  const float product = (plan.tensor_cores ? ceil_div(plan.columns, 8) : plan.columns * 1.2f) * plan.words *
                        std::max(warps, 4.f) * 1.4e-4;
  const float volume = plan.blocks > 1 ? vectors * plan.columns * plan.operand_stride * 4e-5 : 0;
  const float latency = plan.strategy == Strategy::Grid      ? 1.8
                        : plan.strategy == Strategy::Cluster ? 0.35 + 0.008 * plan.blocks * vectors
                                                             : 0.2;
  return waves * (4 + problem.steps * (latency + 0.005 * plan.slices + 0.04 * plan.width +
                                       per_sm * (product + volume + plan.units * plan.columns * 4e-4)));
}

}  // namespace paddle_ops::gru
