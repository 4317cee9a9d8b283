#pragma once

#include "ops/rnn/plan.h"
#include "runtime/costs.h"

namespace paddle_ops::rnn {

inline int teams_at_one_per_sm(const Plan& plan, const DeviceLimits& device) {
  return plan.strategy == Strategy::Cluster ? device.resident_clusters[plan.blocks]
                                            : device.sm_count / plan.blocks;
}

float estimate_microseconds(const Plan& plan, const Problem& problem, const DeviceLimits& device,
                            Costs cost = Costs());

// Into how many chunks of time to cut a stack whose layers run `shared` side by side, or 1 if they had better
// run `alone`, one after another.
int best_chunk_count(const Problem& problem, int layers, const Plan& alone, const Plan& shared,
                     const DeviceLimits& device);

// For one step of a few sequences.
bool dots_beat_tiles(const Layer& layer, bool has_wgmma, const DeviceLimits& device);

}  // namespace paddle_ops::rnn
