#pragma once

#include "api/cross_entropy.h"

namespace paddle_ops::cross_entropy {

// What one row's target says. With smoothing e over C classes of weights w, the row's loss is
//   -(1 - e) w[target] log p[target] - e / C sum(w log p).
template <class Real>
struct Label {
  int64_t target;

  __device__ bool is_ignored(const Problem& problem) const { return target == problem.ignore_index; }
  __device__ bool is_class(const Problem& problem) const {
    return uint64_t(target) < uint64_t(problem.classes);
  }

  __device__ Real weight(const Operands& operands) const {
    const bool is_listed = operands.weight && is_class(operands.problem);
    return is_listed ? static_cast<const Real*>(operands.weight)[target] : 1;
  }

  // The factors of the loss's two terms, but for the weights.
  __device__ static Real target_share(const Problem& problem) { return 1 - Real(problem.smoothing); }
  __device__ static Real class_share(const Problem& problem) {
    return Real(problem.smoothing) / Real(problem.classes);
  }
};

}  // namespace paddle_ops::cross_entropy
