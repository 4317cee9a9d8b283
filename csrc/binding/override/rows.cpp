// Kernels for torch's softmax, norms, cross-entropy and cast. Whatever ours do not cover, bad arguments
// included, goes on to torch's kernel, so that its results and errors stay as they were.
#include "binding/override/override.h"

#ifdef PADDLE_OPS_WITH_CUDA
#include <ATen/core/Tensor.h>
#include <ATen/ops/_log_softmax_backward_data_cuda_dispatch.h>
#include <ATen/ops/_log_softmax_cuda_dispatch.h>
#include <ATen/ops/_softmax_backward_data_cuda_dispatch.h>
#include <ATen/ops/_softmax_cuda_dispatch.h>
#include <ATen/ops/_to_copy_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/native_layer_norm_backward_cuda_dispatch.h>
#include <ATen/ops/native_layer_norm_cuda_dispatch.h>

#include "binding/common/memory_order.h"
#include "binding/common/routing.h"
#include "binding/common/torch_internals.h"
#include "binding/ops/norm_kernels.h"
#include "binding/ops/softmax_kernels.h"

namespace paddle_ops::binding {
namespace {

bool is_covered(const Tensor& tensor) {
  return is_overriding() && tensor.is_cuda() && tensor.numel() > 0 && is_floating(tensor.scalar_type());
}

bool has_axis(const Tensor& tensor, int64_t dim) { return -tensor.dim() <= dim && dim < tensor.dim(); }

bool matches(const Tensor& tensor, const Tensor& input, at::IntArrayRef sizes) {
  return tensor.device() == input.device() && tensor.scalar_type() == input.scalar_type() &&
         tensor.sizes() == sizes;
}

template <bool kLog>
Tensor softmax_override(const Tensor& input, int64_t dim, bool half_to_float) {
  if (!is_covered(input) || !has_axis(input, dim) || (half_to_float && input.scalar_type() != at::kHalf)) {
    return (kLog ? at::cuda::_log_softmax : at::cuda::_softmax)(input, dim, half_to_float);
  }
  return softmax_kernel(input, at::maybe_wrap_dim(dim, input.dim()), kLog,
                        half_to_float ? at::kFloat : input.scalar_type());
}

template <bool kLog>
Tensor softmax_backward_override(const Tensor& grad_output, const Tensor& output, int64_t dim,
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

TensorTriple layer_norm_override(const Tensor& input, c10::SymIntArrayRef normalized_shape,
                                 const MaybeTensor& weight, const MaybeTensor& bias, double eps) {
  const at::IntArrayRef shape = C10_AS_INTARRAYREF_SLOW(normalized_shape);
  if (!covers_layer_norm(input, shape, weight, bias))
    return at::cuda::native_layer_norm(input, shape, weight, bias, eps);
  const int64_t axis = input.dim() - shape.size();
  const auto [output, mean, spread, sum] =
      norm_kernel(input, {}, weight, bias, {.eps = eps, .axis = axis, .stores_inverse_deviation = true},
                  input.scalar_type(), true);
  at::DimVector per_row(mean.sizes());
  per_row.resize(input.dim(), 1);
  set_sizes(mean, per_row);
  set_sizes(spread, per_row);
  return {output, mean, spread};
}

TensorTriple layer_norm_backward_override(const Tensor& grad_output, const Tensor& input,
                                          c10::SymIntArrayRef normalized_shape, const Tensor& mean,
                                          const Tensor& spread, const MaybeTensor& weight,
                                          const MaybeTensor& bias, Mask mask) {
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
  const auto [grad_input, grad_weight, grad_bias] = only(
      mask, norm_grad_kernel(grad_output, {}, input, mean, spread, weight,
                             {.axis = input.dim() - int64_t(shape.size()), .stores_inverse_deviation = true},
                             input.scalar_type(), mask));
  set_sizes(grad_weight, shape);
  set_sizes(grad_bias, shape);
  return {grad_input, grad_weight, grad_bias};
}

MaybeTensor rms_norm_override(const Tensor& input, c10::SymIntArrayRef shape, const MaybeTensor& weight,
                              std::optional<double> eps) {
  // torch's result can be channels-last, and ours cannot.
  if (!suits_float_kernels(input, weight) ||
      !covers_layer_norm(input, C10_AS_INTARRAYREF_SLOW(shape), {}, {}) ||
      input.suggest_memory_format() != at::MemoryFormat::Contiguous ||
      (present(weight) && (weight->device() != input.device() || weight->sym_sizes() != shape)))
    return std::nullopt;
  return binding::rms_norm(input, shape, weight, eps, {});
}

MaybeTensor group_norm_override(const Tensor& input, int64_t groups, const MaybeTensor& weight,
                                const MaybeTensor& bias, double eps, bool) {
  const auto fits = [&](const MaybeTensor& parameter) {
    return !present(parameter) || matches(*parameter, input, input.size(1));
  };
  if (!suits_kernels(input, weight, bias) || !is_covered(input) || input.dim() < 2 || groups < 1 ||
      input.size(1) % groups != 0 || input.numel() == groups || !fits(weight) || !fits(bias))
    return std::nullopt;
  return binding::group_norm(in_torchs_group_layout(input), groups, weight, bias, eps, {});
}

MaybeTensor cross_entropy_override(const Tensor& input, const Tensor& target, const MaybeTensor& weight,
                                   int64_t reduction, c10::SymInt ignore_index, double smoothing) {
  if (uint64_t(reduction) >= kReductionNames.size() || !suits_loss_kernels(input, target, weight, smoothing))
    return std::nullopt;
  return binding::cross_entropy(input, target, weight, ignore_index.expect_int(), kReductionNames[reduction],
                                smoothing);
}

// torch narrows four and eight bytes at the speed of memory. Its other casts take up to three times as long.
bool is_slow_cast(at::ScalarType from, at::ScalarType to) {
  return from != to && dtype_of(from) && dtype_of(to) &&
         (c10::elementSize(from) < 4 || c10::elementSize(to) >= c10::elementSize(from));
}

// This is the kernel of `Tensor.to`, and so of autocast's casts and their gradients.
Tensor cast_override(const Tensor& input, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout> layout, std::optional<at::Device> device,
                     std::optional<bool> pins, bool non_blocking, std::optional<at::MemoryFormat> format) {
  const bool only_casts = dtype && layout.value_or(at::kStrided) == at::kStrided &&
                          device.value_or(input.device()) == input.device() && !pins.value_or(false) &&
                          format.value_or(at::MemoryFormat::Preserve) == at::MemoryFormat::Preserve;
  if (!is_overriding() || !only_casts || !is_slow_cast(input.scalar_type(), *dtype) || !input.is_cuda() ||
      !suits_kernels(input) || !input.is_non_overlapping_and_dense() || input.is_neg() ||
      !input.storage().data())
    return at::compositeexplicitautograd::_to_copy(input, dtype, layout, device, pins, non_blocking, format);
  const Tensor output = at::empty_like(input, input.options().dtype(*dtype));
  convert_elements(input, output);
  return output;
}

}  // namespace

void override_row_operators(torch::Library& library) {
  const auto replace = [&](const char* name, auto kernel) {
    library.impl(name, torch::dispatch(c10::kCUDA, kernel));
  };
  replace("_softmax", TORCH_FN(softmax_override<false>));
  replace("_log_softmax", TORCH_FN(softmax_override<true>));
  replace("_softmax_backward_data", TORCH_FN(softmax_backward_override<false>));
  replace("_log_softmax_backward_data", TORCH_FN(softmax_backward_override<true>));
  replace("native_layer_norm", TORCH_FN(layer_norm_override));
  replace("native_layer_norm_backward", TORCH_FN(layer_norm_backward_override));
  replace("_to_copy", TORCH_FN(cast_override));
  CompositeOverride<rms_norm_override>::install(library, "rms_norm");
  CompositeOverride<group_norm_override>::install(library, "group_norm");
  CompositeOverride<cross_entropy_override>::install(library, "cross_entropy_loss");
}

}  // namespace paddle_ops::binding
#else
void paddle_ops::binding::override_row_operators(torch::Library&) {}
#endif
