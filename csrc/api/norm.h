// Layer norm and RMS norm over the middle axis of a contiguous [outer, length, inner]. A row is what is
// normalised together. Every pointer but `input` is 16-byte aligned.
#pragma once

#include "api/context.h"
#include "api/dtype.h"

namespace paddle_ops::norm {

struct Problem {
  int64_t outer, length, inner;  // none is zero
  double eps;
  DType input_type;      // also of the input's gradient
  DType parameter_type;  // the same, or float32 beside a 16-bit input
  DType output_type;     // the input's, or float32 if the parameters are
  // torch's convention: where the variance would be, there is 1 / sqrt(variance + eps).
  bool stores_inverse_deviation = false;
  bool centres = true;  // RMS norm does not: it takes the mean to be zero
  // The norm is of a sum, which is a second result. Only with an inner size of 1.
  bool has_residual = false;
  // A row's bits do not depend on `outer`. With a residual, only if rows are whole packs.
  bool batch_invariant = false;
};

// The mean and the biased variance, without eps, have the accumulator's type.
struct ForwardParams {
  Problem problem;
  const void* input;
  const void *weight, *bias;  // each may be null
  void* output;
  void *mean, *variance;  // both may be null
  const void* residual;
  void* sum;  // input + residual; all three have one type
  // The normalised value is rounded to the input's type before the weight applies, as Llama's RMSNorm does.
  bool rounds_normalized;
};

struct BackwardParams {
  Problem problem;
  const void *grad_output, *input, *mean, *variance;
  const void* weight;                          // may be null
  void *grad_input, *grad_weight, *grad_bias;  // each may be null
  const void* grad_sum;                        // with a residual, where `input` is the sum
};

void forward(Context& context, const ForwardParams& params);
void backward(Context& context, const BackwardParams& params);

}  // namespace paddle_ops::norm
