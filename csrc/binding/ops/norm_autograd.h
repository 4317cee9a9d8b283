// The norms' private operators, with their derivatives. norm.cpp has the public ones.
#pragma once

#include "binding/ops/norm_kernels.h"

namespace paddle_ops::binding {

// The statistics may be left out unless asked for.
NormResults differentiable_norm(const Tensor& input, const MaybeTensor& residual, const MaybeTensor& weight,
                                const MaybeTensor& bias, const NormForm& form, at::ScalarType dtype,
                                bool statistics);

// The same results, statistics included, in plain torch.
NormResults norm_formula(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                         const NormForm& form, at::ScalarType dtype);

// `tensors` are the output's gradient, the input, the mean, the variance and the weight. The gradients of the
// parameters are flat, and those outside the mask are undefined.
TensorTriple differentiable_norm_grad(const std::vector<Tensor>& tensors, const MaybeTensor& grad_sum,
                                      const NormForm& form, at::ScalarType parameter_dtype, Mask mask);

}  // namespace paddle_ops::binding
