#pragma once

#include "common/types.cuh"
#include "layer_norm/layer_norm.h"

namespace paddle_ops::layer_norm {

template <class Real>
class InverseDeviation {
 public:
  __device__ explicit InverseDeviation(const Problem& problem)
      : eps_(problem.eps), is_stored_(problem.stores_inverse_deviation) {}

  // From what the forward pass stored beside the mean.
  __device__ Real operator()(Real stored) const { return is_stored_ ? stored : rsqrt(stored + eps_); }

 private:
  Real eps_;
  bool is_stored_;
};

// Calls `body.operator()<In, Parameter, Out>()` with the problem's types.
template <class Body>
void with_types(const Problem& problem, Body&& body) {
  with_float_types(problem.input_type, problem.parameter_type, [&]<class In, class Parameter>() {
    if (problem.output_type == problem.input_type) return body.template operator()<In, Parameter, In>();
    body.template operator()<In, Parameter, Parameter>();
  });
}

}  // namespace paddle_ops::layer_norm
