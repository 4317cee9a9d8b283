#pragma once

#include "common/types.cuh"
#include "layer_norm/layer_norm.h"

namespace paddle_ops::layer_norm {

// Calls `body.operator()<In, Parameter, Out>()` with the problem's types.
template <class Body>
void with_types(const Problem& problem, Body&& body) {
  with_float_types(problem.input_type, problem.parameter_type, [&]<class In, class Parameter>() {
    if (problem.output_type == problem.input_type) return body.template operator()<In, Parameter, In>();
    body.template operator()<In, Parameter, Parameter>();
  });
}

}  // namespace paddle_ops::layer_norm
