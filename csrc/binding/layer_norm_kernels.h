// From tensors to layer norm's kernels, for our own operators and for the override of torch's.
#pragma once

#include <ATen/OpMathType.h>

#include "binding/arguments.h"
#include "binding/context.h"

namespace paddle_ops::binding {

// The statistic beside the mean: Paddle's, or torch's.
enum class Spread { Variance, InverseDeviation };

inline c10::SymInt width_of(const Tensor& input, int64_t axis) {
  c10::SymInt width = 1;
  for (const c10::SymInt& size : input.sym_sizes().slice(axis)) width *= size;
  return width;
}

inline at::ScalarType parameter_dtype_of(const MaybeTensor& weight, const MaybeTensor& bias,
                                         at::ScalarType output_dtype) {
  return present(weight) ? weight->scalar_type() : present(bias) ? bias->scalar_type() : output_dtype;
}

inline norm::Problem layer_norm_problem(const Checks& check, Spread spread, const Tensor& input, int64_t axis,
                                        double eps, at::ScalarType parameter_dtype, const Tensor& output) {
  const at::ScalarType in = input.scalar_type(), out = output.scalar_type();
  TORCH_CHECK((parameter_dtype == in || parameter_dtype == at::toOpMathType(in)) &&
                  (out == in || out == parameter_dtype),
              check.op, ": an input of dtype ", in, " cannot have parameters of dtype ", parameter_dtype,
              " and an output of dtype ", out);
  check.holds("input", input, output, in, output.numel());
  const int64_t columns = c10::multiply_integers(input.sizes().slice(axis));
  return {input.numel() / columns,
          columns,
          eps,
          dtype_of(input),
          *dtype_of(parameter_dtype),
          dtype_of(output),
          spread == Spread::InverseDeviation};
}

template <Spread kSpread>
TensorTriple layer_norm_kernel(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                               double eps, int64_t axis, at::ScalarType dtype, bool statistics) {
  const auto statistic = [&] {
    return allocate_if(statistics, input, input.sym_sizes().slice(0, axis), at::toOpMathType(dtype));
  };
  Tensor output = allocate(input, input.sym_sizes(), dtype), mean = statistic(), variance = statistic();
  on_gpu(input, [&](Context& context) {
    if (input.numel() > 0) {
      const Checks check{"layer_norm"};
      const at::ScalarType parameter_dtype = parameter_dtype_of(weight, bias, dtype);
      const auto problem = layer_norm_problem(check, kSpread, input, axis, eps, parameter_dtype, output);
      check.holds("weight", weight, input, parameter_dtype, problem.columns);
      check.holds("bias", bias, input, parameter_dtype, problem.columns);
      kernels().norm_forward(context, {problem, data(packed(input)), data(packed(weight)), data(packed(bias)),
                                       mutable_data(output), mutable_data(mean), mutable_data(variance)});
    } else if (statistics) {
      mean.zero_();
      variance.zero_();
    }
  });
  return {output, mean, variance};
}

// The parameters' gradients are flat.
template <Spread kSpread>
TensorTriple layer_norm_grad_kernel(const Tensor& grad_output, const Tensor& input, const Tensor& mean,
                                    const Tensor& variance, const MaybeTensor& weight, double eps,
                                    int64_t axis, at::ScalarType parameter_dtype, Mask mask) {
  const auto parameter = [&](bool wanted) {
    return allocate_if(wanted, input, {width_of(input, axis)}, parameter_dtype);
  };
  Tensor grad_input = allocate_if(mask[0], input, input.sym_sizes(), input.scalar_type());
  Tensor grad_weight = parameter(mask[1]), grad_bias = parameter(mask[2]);
  on_gpu(grad_output, [&](Context& context) {
    if (grad_output.numel() > 0) {
      const Checks check{"layer_norm's backward pass"};
      const auto problem = layer_norm_problem(check, kSpread, input, axis, eps, parameter_dtype, grad_output);
      check.holds("weight", weight, input, parameter_dtype, problem.columns);
      check.holds("mean", mean, input, at::toOpMathType(input.scalar_type()), problem.rows);
      check.holds("variance", variance, input, mean.scalar_type(), problem.rows);
      kernels().norm_backward(context,
                              {problem, data(packed(grad_output)), data(packed(input)), data(packed(mean)),
                               data(packed(variance)), data(packed(weight)), mutable_data(grad_input),
                               mutable_data(grad_weight), mutable_data(grad_bias)});
    } else {
      if (mask[1]) grad_weight.zero_();
      if (mask[2]) grad_bias.zero_();
    }
  });
  return {grad_input, grad_weight, grad_bias};
}

}  // namespace paddle_ops::binding
