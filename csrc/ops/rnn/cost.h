#pragma once

#include "ops/rnn/plan.h"
#include "ops/rnn/step/plan.h"
#include "runtime/costs.h"

namespace paddle_ops::rnn {

inline int teams_at_one_per_sm(const Plan& plan, const DeviceLimits& device) {
  if (plan.strategy == Strategy::Cluster) return device.resident_clusters[plan.blocks];
  return (plan.strategy == Strategy::Grid ? device.cooperative_sms() : device.sm_count) / plan.blocks;
}

float estimate_microseconds(const Plan& plan, const Problem& problem, const DeviceLimits& device,
                            Costs cost = Costs());

// Into how many chunks of time to cut a stack whose layers run `shared` side by side, or 1 if they had better
// run `alone`, one after another.
int best_chunk_count(const Problem& problem, int layers, const Plan& alone, const Plan& shared,
                     const DeviceLimits& device);

float estimate_microseconds(const StepPlan& plan, const Layer& layer, const DeviceLimits& device,
                            Costs cost = Costs());

}  // namespace paddle_ops::rnn
