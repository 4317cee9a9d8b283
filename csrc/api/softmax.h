// softmax and log_softmax over the middle axis of a contiguous [outer, length, inner]. Results are 16-byte
// aligned.
#pragma once

#include "api/context.h"
#include "api/dtype.h"

namespace paddle_ops::softmax {

struct Problem {
  int64_t outer, length, inner;  // none is zero
  DType input_type;              // also of the input's gradient
  DType output_type;             // the same, or float32 beside a 16-bit input
  bool log;
  bool misaligned = false;       // the input, or the output's gradient, is not 16-byte aligned
  bool batch_invariant = false;  // a row's bits do not depend on `outer`; not with `misaligned`
};

struct ForwardParams {
  Problem problem;
  const void* input;
  void* output;
};

struct BackwardParams {
  Problem problem;
  const void* grad_output;
  const void* output;
  void* grad_input;
};

void forward(Context& context, const ForwardParams& params);
void backward(Context& context, const BackwardParams& params);

}  // namespace paddle_ops::softmax
