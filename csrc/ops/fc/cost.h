#pragma once

#include "ops/fc/plan.h"
#include "runtime/costs.h"

namespace paddle_ops::fc {

// Clusters leave some SMs over.
inline int usable_sms(int cluster, const DeviceLimits& device) {
  return cluster > 1 ? cluster * device.resident_clusters[cluster] : device.sm_count;
}

float estimate_microseconds(const Plan& plan, const Problem& problem, const DeviceLimits& device,
                            Costs cost = Costs());

}  // namespace paddle_ops::fc
