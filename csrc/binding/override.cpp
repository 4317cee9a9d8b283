// Kernels for torch's own operators. Whatever ours do not cover, bad arguments included, goes on to torch's
// kernel, so that its results and errors stay as they were.
#include "binding/override.h"

#ifdef PADDLE_OPS_WITH_CUDA
#include <ATen/core/Tensor.h>
#include <ATen/ops/_log_softmax_backward_data_cuda_dispatch.h>
#include <ATen/ops/_log_softmax_cuda_dispatch.h>
#include <ATen/ops/_softmax_backward_data_cuda_dispatch.h>
#include <ATen/ops/_softmax_cuda_dispatch.h>
#include <ATen/ops/native_layer_norm_backward_cuda_dispatch.h>
#include <ATen/ops/native_layer_norm_cuda_dispatch.h>
#include <torch/library.h>

#include <mutex>

#include "binding/layer_norm_kernels.h"
#include "binding/softmax_kernels.h"
#include "binding/torch_internals.h"

namespace paddle_ops::binding {
namespace {

bool is_covered(const Tensor& tensor) {
  return tensor.is_cuda() && tensor.numel() > 0 && is_floating(tensor.scalar_type());
}

bool has_axis(const Tensor& tensor, int64_t dim) { return -tensor.dim() <= dim && dim < tensor.dim(); }

bool matches(const Tensor& tensor, const Tensor& input, at::IntArrayRef sizes) {
  return tensor.device() == input.device() && tensor.scalar_type() == input.scalar_type() &&
         tensor.sizes() == sizes;
}

template <bool kLog>
Tensor stock_softmax(const Tensor& input, int64_t dim, bool half_to_float) {
  if (!is_covered(input) || !has_axis(input, dim) || (half_to_float && input.scalar_type() != at::kHalf)) {
    return (kLog ? at::cuda::_log_softmax : at::cuda::_softmax)(input, dim, half_to_float);
  }
  return softmax_kernel(input, at::maybe_wrap_dim(dim, input.dim()), kLog,
                        half_to_float ? at::kFloat : input.scalar_type());
}

template <bool kLog>
Tensor stock_softmax_grad(const Tensor& grad_output, const Tensor& output, int64_t dim,
                          at::ScalarType input_dtype) {
  const bool types_agree =
      input_dtype == output.scalar_type() || (input_dtype == at::kHalf && output.scalar_type() == at::kFloat);
  if (!is_covered(output) || !has_axis(output, dim) || !matches(grad_output, output, output.sizes()) ||
      !types_agree) {
    return (kLog ? at::cuda::_log_softmax_backward_data : at::cuda::_softmax_backward_data)(
        grad_output, output, dim, input_dtype);
  }
  return softmax_grad_kernel(grad_output, output, at::maybe_wrap_dim(dim, output.dim()), kLog, input_dtype);
}

bool covers_layer_norm(const Tensor& input, at::IntArrayRef shape, const MaybeTensor& weight,
                       const MaybeTensor& bias) {
  const int64_t axis = input.dim() - int64_t(shape.size());
  return is_covered(input) && !shape.empty() && axis >= 0 && input.sizes().slice(axis) == shape &&
         (!present(weight) || matches(*weight, input, shape)) &&
         (!present(bias) || matches(*bias, input, shape));
}

// Our results are fresh and contiguous, so they take torch's shapes in place.
void set_sizes(const Tensor& tensor, at::IntArrayRef sizes) {
  if (tensor.defined()) internals::reshape_in_place(tensor, sizes);
}

TensorTriple stock_layer_norm(const Tensor& input, c10::SymIntArrayRef normalized_shape,
                              const MaybeTensor& weight, const MaybeTensor& bias, double eps) {
  const at::IntArrayRef shape = C10_AS_INTARRAYREF_SLOW(normalized_shape);
  if (!covers_layer_norm(input, shape, weight, bias))
    return at::cuda::native_layer_norm(input, shape, weight, bias, eps);
  const int64_t axis = input.dim() - shape.size();
  const auto [output, mean, spread] =
      layer_norm_kernel<Spread::InverseDeviation>(input, weight, bias, eps, axis, input.scalar_type(), true);
  at::DimVector per_row(mean.sizes());
  per_row.resize(input.dim(), 1);
  set_sizes(mean, per_row);
  set_sizes(spread, per_row);
  return {output, mean, spread};
}

TensorTriple stock_layer_norm_grad(const Tensor& grad_output, const Tensor& input,
                                   c10::SymIntArrayRef normalized_shape, const Tensor& mean,
                                   const Tensor& spread, const MaybeTensor& weight, const MaybeTensor& bias,
                                   Mask mask) {
  const at::IntArrayRef shape = C10_AS_INTARRAYREF_SLOW(normalized_shape);
  const auto is_statistic = [&](const Tensor& tensor) {
    return tensor.device() == input.device() &&
           tensor.scalar_type() == at::toOpMathType(input.scalar_type()) &&
           tensor.numel() == input.numel() / c10::multiply_integers(shape);
  };
  if (!covers_layer_norm(input, shape, weight, bias) || !matches(grad_output, input, input.sizes()) ||
      !is_statistic(mean) || !is_statistic(spread) || (mask[1] && !present(weight)) ||
      (mask[2] && !present(bias))) {
    return at::cuda::native_layer_norm_backward(grad_output, input, shape, mean, spread, weight, bias, mask);
  }
  const auto [grad_input, grad_weight, grad_bias] =
      only(mask, layer_norm_grad_kernel<Spread::InverseDeviation>(grad_output, input, mean, spread, weight, 0,
                                                                  input.dim() - shape.size(),
                                                                  input.scalar_type(), mask));
  set_sizes(grad_weight, shape);
  set_sizes(grad_bias, shape);
  return {grad_input, grad_weight, grad_bias};
}

// torch warns of every replaced kernel, which here is what the user asked for.
struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

std::mutex mutex;
int depth = 0;
std::optional<torch::Library> overrides, autograd_overrides;  // each removes its kernels when it goes

}  // namespace

void begin_override() {
  const std::lock_guard lock(mutex);
  if (depth++ > 0) return;
  IgnoreWarnings ignore;
  const c10::WarningUtils::WarningHandlerGuard guard(&ignore);
  overrides.emplace(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  overrides->impl("_softmax", TORCH_FN(stock_softmax<false>));
  overrides->impl("_log_softmax", TORCH_FN(stock_softmax<true>));
  overrides->impl("_softmax_backward_data", TORCH_FN(stock_softmax_grad<false>));
  overrides->impl("_log_softmax_backward_data", TORCH_FN(stock_softmax_grad<true>));
  overrides->impl("native_layer_norm", TORCH_FN(stock_layer_norm));
  overrides->impl("native_layer_norm_backward", TORCH_FN(stock_layer_norm_grad));
  autograd_overrides.emplace(torch::Library::IMPL, "aten", c10::DispatchKey::AutogradCUDA, __FILE__,
                             __LINE__);
  override_recurrent_operators(*autograd_overrides);
  override_recurrent_operators(*overrides);  // for inference mode
}

void end_override() {
  const std::lock_guard lock(mutex);
  if (--depth == 0) overrides.reset(), autograd_overrides.reset();
}

}  // namespace paddle_ops::binding
#else
void paddle_ops::binding::begin_override() {}
void paddle_ops::binding::end_override() {}
#endif
