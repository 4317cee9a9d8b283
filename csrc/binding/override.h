#pragma once

namespace paddle_ops::binding {

// While more calls have begun than ended, our kernels stand in for torch's CUDA softmax, log_softmax and
// layer_norm.
void begin_override();
void end_override();

}  // namespace paddle_ops::binding
