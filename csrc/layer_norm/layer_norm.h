// Layer norm over the rows of a contiguous matrix. Every pointer is 16-byte aligned.
#pragma once

#include "common/context.h"
#include "common/dtype.h"
#include "common/row_plan.h"

namespace paddle_ops::layer_norm {

struct Problem {
  int64_t rows, columns;  // neither is zero
  double eps;
  DType input_type;      // also of the input's gradient
  DType parameter_type;  // the same, or float32 beside a 16-bit input
  DType output_type;     // the input's, or float32 if the parameters are
  // torch's convention: where the variance would be, there is 1 / sqrt(variance + eps).
  bool stores_inverse_deviation = false;

  RowShape matrix() const { return {rows, columns, pack_width(input_type, output_type)}; }
};

// The mean and the biased variance, without eps, have the accumulator's type.
struct ForwardParams {
  Problem problem;
  const void* input;
  const void *weight, *bias;  // each may be null
  void* output;
  void *mean, *variance;  // both may be null
};

struct BackwardParams {
  Problem problem;
  const void *grad_output, *input, *mean, *variance;
  const void* weight;                          // may be null
  void *grad_input, *grad_weight, *grad_bias;  // each may be null
};

RowPlan plan_forward(const Problem& problem, const DeviceLimits& device);
RowPlan plan_backward(const Problem& problem, const DeviceLimits& device);

void forward(Context& context, const ForwardParams& params);
void backward(Context& context, const BackwardParams& params);

// Each type has a file in instances/: together they would take longer than the rest of a parallel build.
template <class In>
void run_forward(Context& context, const ForwardParams& params, const RowPlan& plan);

// Each team writes its sums of both parameters' gradients to `partials`, [teams, 2, columns], unless that is
// null.
void run_backward_tiles(Context& context, const BackwardParams& params, const RowPlan& plan, void* partials);
// Without `partials` it writes any parameters' gradients itself, which is for `has_few_rows`.
void run_backward_persistent(Context& context, const BackwardParams& params, const RowPlan& plan,
                             void* partials);
bool has_few_rows(const RowPlan& plan);

}  // namespace paddle_ops::layer_norm
