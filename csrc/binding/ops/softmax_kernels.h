// From tensors to softmax's kernels, for our own operators and for the override of torch's.
#pragma once

#include "binding/common/arguments.h"
#include "binding/common/context.h"

namespace paddle_ops::binding {

// The source is the input, or the output's gradient. Reading a misaligned one in place would change the order
// of its sums.
inline Tensor softmax_source(const Tensor& tensor) {
  return wants_batch_invariance() ? aligned(tensor) : contiguous(tensor);
}

inline softmax::Problem softmax_problem(const Tensor& input, const Tensor& output, const Tensor& source,
                                        int64_t dim, bool log) {
  const int64_t length = input.dim() == 0 ? 1 : input.size(dim);
  const int64_t outer = c10::multiply_integers(input.sizes().slice(0, dim));
  return {.outer = outer,
          .length = length,
          .inner = input.numel() / (outer * length),
          .input_type = dtype_of(input),
          .output_type = dtype_of(output),
          .log = log,
          .misaligned = !is_aligned(data(source)),
          .batch_invariant = wants_batch_invariance()};
}

inline Tensor softmax_kernel(const Tensor& input, int64_t dim, bool log, at::ScalarType dtype) {
  Tensor output = allocate(input, input.sym_sizes(), dtype);
  on_gpu(input, [&](Context& context) {
    if (input.numel() == 0) return;
    const bool widens = dtype == at::kFloat && is_half_precision(input.scalar_type());
    Checks{"softmax"}.holds("input", input, input, widens ? input.scalar_type() : dtype, input.numel());
    const Tensor source = softmax_source(input);
    kernels().softmax_forward(
        context, {softmax_problem(input, output, source, dim, log), data(source), mutable_data(output)});
  });
  return output;
}

inline Tensor softmax_grad_kernel(const Tensor& grad_output, const Tensor& output, int64_t dim, bool log,
                                  at::ScalarType input_dtype) {
  Tensor grad_input = allocate(output, output.sym_sizes(), input_dtype);
  on_gpu(output, [&](Context& context) {
    if (output.numel() == 0) return;
    Checks{"softmax's backward pass"}.holds("the output", output, grad_output, grad_output.scalar_type(),
                                            grad_output.numel());
    const Tensor source = softmax_source(grad_output);
    kernels().softmax_backward(context, {softmax_problem(grad_input, output, source, dim, log), data(source),
                                         data(aligned(output)), mutable_data(grad_input)});
  });
  return grad_input;
}

}  // namespace paddle_ops::binding
