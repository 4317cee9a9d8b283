#include <ATen/OpMathType.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>

#include "binding/dispatch.h"
#include "binding/layer_norm_kernels.h"

namespace paddle_ops::binding {
namespace {

using LayerNormForward = Primitive<layer_norm_kernel<Spread::Variance>>;
using LayerNormBackward = Primitive<layer_norm_grad_kernel<Spread::Variance>>;

// `tensors` are the first five arguments of `layer_norm_grad_kernel`.
variable_list reference_backward(const variable_list& tensors, double eps, int64_t axis,
                                 at::ScalarType parameter_dtype, Mask mask) {
  variable_list grads = call_reference("layer_norm_grad", {tensors[0], tensors[1], tensors[2], tensors[3],
                                                           tensors[4], eps, axis, parameter_dtype});
  for (int i = 0; i < 3; ++i) grads[i] = mask[i] ? grads[i] : Tensor();
  return grads;
}

TensorTriple run_layer_norm_grad(const variable_list& tensors, double eps, int64_t axis,
                                 at::ScalarType parameter_dtype, Mask mask) {
  if (suits_kernels(at::TensorList(tensors))) {
    return only(mask, LayerNormBackward::call(tensors[0], tensors[1], tensors[2], tensors[3],
                                              maybe(tensors[4]), eps, axis, parameter_dtype, mask));
  }
  const variable_list grads = reference_backward(tensors, eps, axis, parameter_dtype, mask);
  return {grads[0], grads[1], grads[2]};
}

Tensor shaped_like(const Tensor& flat, const Tensor& parameter) {
  return flat.defined() && parameter.defined() && parameter.dim() != 1
             ? flat.view_symint(parameter.sym_sizes())
             : flat;
}

// What the input receives through the mean and the variance, which higher derivatives depend on.
Tensor add_statistics_gradient(Tensor grad_input, const Tensor& input, const Tensor& mean,
                               const Tensor& grad_mean, const Tensor& grad_variance, int64_t axis) {
  c10::SymDimVector per_row(input.sym_sizes().slice(0, axis));
  per_row.resize(input.dim(), 1);
  const c10::SymInt width = width_of(input, axis);
  if (grad_mean.defined()) grad_input = grad_input.add(grad_mean.reshape_symint(per_row).div(width));
  if (grad_variance.defined()) {
    const Tensor centred = input.sub(mean.reshape_symint(per_row));
    grad_input = grad_input.add(centred.mul(grad_variance.reshape_symint(per_row).div(width)), 2);
  }
  return grad_input.to(input.scalar_type());
}

struct LayerNormPasses {
  static variable_list forward(AutogradContext* context, const Tensor& input, const MaybeTensor& weight,
                               const MaybeTensor& bias, double eps, int64_t axis, at::ScalarType dtype) {
    auto [output, mean, variance] =
        LayerNormForward::call_below_autograd(input, weight, bias, eps, axis, dtype, true);
    context->set_materialize_grads(false);
    context->save_for_backward({input, mean, variance, weight.value_or(Tensor()), bias.value_or(Tensor())});
    context->saved_data["options"] = std::tuple(eps, axis, parameter_dtype_of(weight, bias, dtype));
    return {output, mean, variance};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const Tensor &input = saved[0], &mean = saved[1], &variance = saved[2], &weight = saved[3],
                 &bias = saved[4];
    const auto [eps, axis, parameter_dtype] =
        context->saved_data["options"].to<std::tuple<double, int64_t, at::ScalarType>>();
    const Mask mask = needed_gradients(context, Mask{true, weight.defined(), bias.defined()});

    Tensor grad_input, grad_weight, grad_bias;
    if (grads[0].defined()) {
      std::tie(grad_input, grad_weight, grad_bias) =
          run_layer_norm_grad({grads[0], input, mean, variance, weight}, eps, axis, parameter_dtype, mask);
    }
    if (mask[0] && (grads[1].defined() || grads[2].defined())) {
      const Tensor direct = grad_input.defined() ? grad_input : input.new_zeros_symint(input.sym_sizes());
      grad_input = add_statistics_gradient(direct, input, mean, grads[1], grads[2], axis);
    }
    return {grad_input, shaped_like(grad_weight, weight), shaped_like(grad_bias, bias), {}, {}, {}};
  }
};

// The kernel gives the gradients, and the reference gives their derivatives.
struct LayerNormGradPasses {
  static variable_list forward(AutogradContext* context, const Tensor& grad_output, const Tensor& input,
                               const Tensor& mean, const Tensor& variance, const MaybeTensor& weight,
                               double eps, int64_t axis, at::ScalarType parameter_dtype, Mask mask) {
    auto [grad_input, grad_weight, grad_bias] = LayerNormBackward::call_below_autograd(
        grad_output, input, mean, variance, weight, eps, axis, parameter_dtype, mask);
    context->set_materialize_grads(false);
    context->save_for_backward({grad_output, input, mean, variance, weight.value_or(Tensor())});
    context->saved_data["options"] = std::tuple(eps, axis, parameter_dtype);
    return {grad_input, grad_weight, grad_bias};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto options = context->saved_data["options"].to<std::tuple<double, int64_t, at::ScalarType>>();
    variable_list results =
        differentiate(context->get_saved_variables(), grads, [&](const variable_list& tensors) {
          const auto [eps, axis, parameter_dtype] = options;
          return reference_backward(tensors, eps, axis, parameter_dtype, {true, true, true});
        });
    results.resize(results.size() + 4);
    return results;
  }
};

TensorTriple layer_norm_autograd(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                                 double eps, int64_t axis, at::ScalarType dtype, bool statistics) {
  if (!needs_autograd(input, weight, bias))
    return LayerNormForward::call_below_autograd(input, weight, bias, eps, axis, dtype, statistics);
  const variable_list results =
      Differentiable<LayerNormPasses>::record(input, weight, bias, eps, axis, dtype);
  return {results[0], results[1], results[2]};
}

TensorTriple layer_norm_grad_autograd(const Tensor& grad_output, const Tensor& input, const Tensor& mean,
                                      const Tensor& variance, const MaybeTensor& weight, double eps,
                                      int64_t axis, at::ScalarType parameter_dtype, Mask mask) {
  if (!needs_autograd(grad_output, input, mean, variance, weight)) {
    return LayerNormBackward::call_below_autograd(grad_output, input, mean, variance, weight, eps, axis,
                                                  parameter_dtype, mask);
  }
  const variable_list results = Differentiable<LayerNormGradPasses>::record(
      grad_output, input, mean, variance, weight, eps, axis, parameter_dtype, mask);
  return {results[0], results[1], results[2]};
}

// Paddle's functions take a flat parameter too. Beside a 16-bit input it may be float32.
void check_parameter(const Checks& check, const char* name, const MaybeTensor& parameter, const Tensor& input,
                     int64_t axis, bool may_be_flat) {
  if (!present(parameter)) return;
  check.dense_on_device(name, *parameter, input);
  if (!is_half_precision(input.scalar_type()) || parameter->scalar_type() != at::kFloat) {
    check.dtype(name, *parameter, input.scalar_type());
  }
  if (may_be_flat && parameter->dim() == 1) return check.shape(name, *parameter, {width_of(input, axis)});
  check.shape(name, *parameter, input.sym_sizes().slice(axis));
}

TensorTriple run_layer_norm(const Checks& check, const Tensor& input, MaybeTensor weight, MaybeTensor bias,
                            double eps, int64_t axis, bool paddle_style, bool in_kernels) {
  check.dense_floating("input", input);
  const bool autocast = autocasts_to_float(input);
  const auto widen_parameters = [&] {
    if (present(weight)) weight = binding::cast(*weight, at::kFloat);
    if (present(bias)) bias = binding::cast(*bias, at::kFloat);
  };
  if (autocast) widen_parameters();
  check_parameter(check, "weight", weight, input, axis, paddle_style);
  check_parameter(check, "bias", bias, input, axis, paddle_style);
  if (present(weight) && present(bias) && weight->scalar_type() != bias->scalar_type()) widen_parameters();

  const at::ScalarType dtype = autocast ? at::kFloat : input.scalar_type();
  if (in_kernels) return layer_norm_autograd(input, weight, bias, eps, axis, dtype, paddle_style);
  const variable_list results = call_reference("layer_norm", {input, weight, bias, eps, axis, dtype});
  return {results[0], results[1], results[2]};
}

// torch's two passes. Its third derivative is wrong, so all beyond the first come from the reference.
struct TorchPasses {
  static variable_list forward(AutogradContext* context, const Tensor& input, const MaybeTensor& weight,
                               const MaybeTensor& bias, double eps, int64_t axis) {
    const auto [output, mean, spread] =
        at::native_layer_norm(input, input.sizes().slice(axis), weight, bias, eps);
    context->save_for_backward({input, weight.value_or(Tensor()), bias.value_or(Tensor()), mean, spread});
    context->saved_data["options"] = std::tuple(eps, axis);
    return {output};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const Tensor &input = saved[0], &weight = saved[1], &bias = saved[2];
    const auto options = context->saved_data["options"].to<std::tuple<double, int64_t>>();
    const auto [eps, axis] = options;
    if (!at::GradMode::is_enabled()) {
      const auto [grad_input, grad_weight, grad_bias] = at::native_layer_norm_backward(
          grads[0], input, input.sizes().slice(axis), saved[3], saved[4], maybe(weight), maybe(bias),
          needed_gradients(context, Mask{true, weight.defined(), bias.defined()}));
      return {grad_input, grad_weight, grad_bias, {}, {}};
    }
    variable_list results = differentiate({input, weight, bias}, grads, [&](const variable_list& tensors) {
      const auto [eps, axis] = options;
      return variable_list{call_reference(
          "layer_norm", {tensors[0], tensors[1], tensors[2], eps, axis, input.scalar_type()})[0]};
    });
    results.resize(results.size() + 2);
    return results;
  }
};

bool ends_in(const Tensor& input, c10::SymIntArrayRef shape) {
  const int64_t axis = input.dim() - int64_t(shape.size());
  return !shape.empty() && axis >= 0 && input.sym_sizes().slice(axis) == shape;
}

Tensor layer_norm_in_torch(const Tensor& input, c10::SymIntArrayRef shape, const MaybeTensor& weight,
                           const MaybeTensor& bias, double eps) {
  // Given float32 parameters beside 16 bits, torch refuses on a GPU, and on the CPU sums their gradients
  // in 16.
  const at::ScalarType dtype = input.scalar_type();
  if (is_half_precision(dtype) && parameter_dtype_of(weight, bias, dtype) == at::kFloat &&
      !autocast_dtype(input))
    return layer_norm_in_torch(input.to(at::kFloat), shape, weight, bias, eps).to(dtype);
  if (is_watched() || !needs_autograd(input, weight, bias) || !is_plain_cpu(input, weight, bias) ||
      !ends_in(input, shape))
    return at::layer_norm_symint(input, shape, weight, bias, eps);
  return Differentiable<TorchPasses>::record(input, weight, bias, eps,
                                             input.dim() - int64_t(shape.size()))[0];
}

}  // namespace

Tensor layer_norm(const Tensor& input, c10::SymIntArrayRef normalized_shape, const MaybeTensor& weight,
                  const MaybeTensor& bias, double eps) {
  const bool in_kernels = suits_float_kernels(input, weight, bias);
  // torch.func can ask for any derivative, so it gets the reference.
  if (!in_kernels && !is_transformed(input, weight, bias)) {
    const auto in_torch = [&] { return layer_norm_in_torch(input, normalized_shape, weight, bias, eps); };
    if (const MaybeTensor output = try_torch(in_torch, input, weight, bias)) return *output;
  }
  TORCH_CHECK(ends_in(input, normalized_shape),
              "layer_norm: normalized_shape must be the last sizes of the input's shape ", input.sym_sizes(),
              ", but is ", normalized_shape);
  const int64_t axis = input.dim() - int64_t(normalized_shape.size());
  return std::get<0>(run_layer_norm({"layer_norm"}, input, weight, bias, eps, axis, false, in_kernels));
}

TensorTriple layer_norm_forward(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                                double eps, int64_t begin_norm_axis) {
  const Checks check{"layer_norm_forward"};
  return run_layer_norm(check, input, weight, bias, eps,
                        check.axis("begin_norm_axis", begin_norm_axis, input.dim()), true,
                        suits_kernels(input, weight, bias));
}

TensorTriple layer_norm_grad(const Tensor& grad_output, const Tensor& input, const Tensor& mean,
                             const Tensor& variance, const MaybeTensor& weight, double eps,
                             int64_t begin_norm_axis, Mask output_mask) {
  const Checks check{"layer_norm_grad"};
  const int64_t axis = check.axis("begin_norm_axis", begin_norm_axis, input.dim());
  check.dense_floating("input", input);
  check_parameter(check, "grad_output", grad_output, input, 0, false);
  for (const auto& [name, statistic] : {std::pair{"mean", &mean}, {"variance", &variance}}) {
    check.dense_on_device(name, *statistic, input);
    check.dtype(name, *statistic, at::toOpMathType(input.scalar_type()));
    check.shape(name, *statistic, input.sym_sizes().slice(0, axis));
  }
  check_parameter(check, "weight", weight, input, axis, true);

  // A float32 grad_output is what autocast's forward pass leads to, and makes the parameters float32 too.
  Tensor scale = weight.value_or(Tensor());
  if (scale.defined() && grad_output.scalar_type() == at::kFloat) scale = binding::cast(scale, at::kFloat);
  const at::ScalarType parameter_dtype = parameter_dtype_of(scale, {}, grad_output.scalar_type());
  const auto [grad_input, grad_weight, grad_bias] = run_layer_norm_grad(
      {grad_output, input, mean, variance, scale}, eps, axis, parameter_dtype, output_mask);
  return {grad_input, shaped_like(grad_weight, scale), shaped_like(grad_bias, scale)};
}

TORCH_LIBRARY_FRAGMENT(paddle_ops, library) {
  define_public<layer_norm>(
      library, "layer_norm",
      "(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, "
      "float eps=1e-5) -> Tensor");
  define_public<layer_norm_forward>(library, "layer_norm_forward",
                                    "(Tensor input, Tensor? weight=None, Tensor? bias=None, float eps=1e-5, "
                                    "int begin_norm_axis=-1) -> (Tensor, Tensor, Tensor)");
  define_public<layer_norm_grad>(
      library, "layer_norm_grad",
      "(Tensor grad_output, Tensor input, Tensor mean, Tensor variance, Tensor? weight=None, "
      "float eps=1e-5, int begin_norm_axis=-1, bool[3] output_mask=[True, True, True]) "
      "-> (Tensor, Tensor, Tensor)");
  LayerNormForward::define(
      library, "_layer_norm_forward",
      "(Tensor input, Tensor? weight, Tensor? bias, float eps, int axis, ScalarType dtype, "
      "bool statistics) -> (Tensor, Tensor, Tensor)",
      layer_norm_autograd);
  LayerNormBackward::define(
      library, "_layer_norm_backward",
      "(Tensor grad_output, Tensor input, Tensor mean, Tensor variance, Tensor? weight, float eps, "
      "int axis, ScalarType parameter_dtype, bool[3] mask) -> (Tensor, Tensor, Tensor)",
      layer_norm_grad_autograd);
}

}  // namespace paddle_ops::binding
