#pragma once

namespace torch {
class Library;
}

namespace paddle_ops::binding {

// While more calls have begun than ended, our kernels stand in for torch's CUDA softmax, norms,
// cross-entropy, slow casts and recurrent operators.
void begin_override();
void end_override();

void override_recurrent_operators(torch::Library& library);

}  // namespace paddle_ops::binding
