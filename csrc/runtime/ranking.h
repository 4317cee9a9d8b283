// The choice among plans, for planners that list many plans, each with an estimate of its `microseconds`.
#pragma once

#include <algorithm>
#include <vector>

namespace paddle_ops {

template <class Plan>
std::vector<Plan> fastest_first(std::vector<Plan> plans) {
  std::ranges::stable_sort(plans, {}, &Plan::microseconds);
  return plans;
}

template <class Plan>
Plan choose_plan(const std::vector<Plan>& plans, int rank) {
  return rank == 0 ? std::ranges::min(plans, {}, &Plan::microseconds)
                   : fastest_first(plans)[rank % plans.size()];
}

}  // namespace paddle_ops
