// Where a backward pass of ours reads a tensor that torch's own does not, the user is free to change that
// tensor in place. So we save a snapshot of it.
#pragma once

#include "binding/ops/ops.h"

namespace paddle_ops::binding {

// A tensor that keeps the values and the autograd history that `input` has now. It usually shares the
// input's memory, and gets a copy only if the input is written.
Tensor snapshot(const Tensor& input);

// The same for a result that one of our kernels has just written.
Tensor snapshot_of_result(const Tensor& result);

}  // namespace paddle_ops::binding
