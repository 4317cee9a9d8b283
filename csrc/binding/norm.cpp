// The public operators of layer norm and RMS norm.
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>
#include <ATen/ops/rms_norm.h>

#include <limits>

#include "binding/context.h"
#include "binding/dispatch.h"
#include "binding/layouts.h"
#include "binding/norm_autograd.h"

namespace paddle_ops::binding {
namespace {

// Paddle's functions take a flat parameter too. Beside a 16-bit input it may be float32.
void check_parameter(const Checks& check, const char* name, const MaybeTensor& parameter, const Tensor& input,
                     const NormForm& form, bool may_be_flat) {
  if (!present(parameter)) return;
  check.dense_on_device(name, *parameter, input);
  if (!is_half_precision(input.scalar_type()) || parameter->scalar_type() != at::kFloat) {
    check.dtype(name, *parameter, input.scalar_type());
  }
  if (may_be_flat && parameter->dim() == 1) return check.shape(name, *parameter, {form.length(input)});
  check.shape(name, *parameter, form.sizes(input));
}

// A call whose axes are known to be right.
struct NormCall {
  Checks check;
  MaybeTensor weight, bias;
  NormForm form;
  bool widens;  // the parameters and the result, to float32
  bool in_kernels = true;
  bool paddle_style = false;

  NormResults run(const Tensor& input, const MaybeTensor& residual = {}) {
    check.dense_floating("input", input);
    if (widens) widen_parameters();
    check_parameter(check, "weight", weight, input, form, paddle_style);
    check_parameter(check, "bias", bias, input, form, paddle_style);
    if (present(weight) && present(bias) && weight->scalar_type() != bias->scalar_type()) widen_parameters();

    const at::ScalarType dtype = widens ? at::kFloat : input.scalar_type();
    if (in_kernels) return differentiable_norm(input, residual, weight, bias, form, dtype, paddle_style);
    const variable_list results =
        call_reference("layer_norm", {input, weight, bias, form.eps, form.axis, dtype, form.centres});
    return {results[0], results[1], results[2], Tensor()};
  }

  // A permuted input is a contiguous one with other axes, so the result keeps its strides at no cost.
  Tensor run_in_memory_order(const Tensor& input) {
    const MemoryOrder order(input);
    const int64_t count = form.end(input) - form.axis, first = order.position(form.axis);
    for (int64_t i = 1; i < count; ++i) {
      if (order.position(form.axis + i) != first + i) return std::get<0>(run(input));
    }
    form.axis = first, form.inner_axes = input.dim() - first - count;
    return order.undo(std::get<0>(run(order.apply(input))));
  }

  Tensor run_over(const Tensor& input, std::optional<int64_t> dim) {
    return dim ? run_in_memory_order(input) : std::get<0>(run(input));
  }

  void widen_parameters() {
    if (present(weight)) weight = binding::cast(*weight, at::kFloat);
    if (present(bias)) bias = binding::cast(*bias, at::kFloat);
  }
};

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
          "layer_norm", {tensors[0], tensors[1], tensors[2], eps, axis, input.scalar_type(), true})[0]};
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

NormForm form_of(const Checks& check, const Tensor& input, c10::SymIntArrayRef shape,
                 std::optional<int64_t> dim, double eps) {
  const int64_t count = shape.size();
  if (!dim) {
    TORCH_CHECK(ends_in(input, shape), check.op,
                ": normalized_shape must be the last sizes of the input's shape ", input.sym_sizes(),
                ", but is ", shape);
    return {eps, input.dim() - count};
  }
  check.dense("input", input);
  const int64_t axis = check.axis("dim", *dim, input.dim());
  TORCH_CHECK(count > 0 && axis + count <= input.dim() && input.sym_sizes().slice(axis, count) == shape,
              check.op, ": normalized_shape must be the sizes from dim ", *dim, " of the input's shape ",
              input.sym_sizes(), ", but is ", shape);
  return {eps, axis, input.dim() - axis - count};
}

// torch and the reference normalise only the last axes.
template <class Norm>
Tensor with_axes_last(const Tensor& input, const NormForm& form, Norm norm) {
  c10::DimVector own, last;
  for (int64_t axis = form.axis; axis < form.end(input); ++axis)
    own.push_back(axis), last.push_back(axis + form.inner_axes);
  const Tensor output = norm(input.movedim(own, last)).movedim(last, own);
  return input.is_contiguous() ? output.contiguous() : output;
}

// Only newer versions of torch's rms_norm run in float32 under autocast.
bool rms_norm_widens(const Tensor& input) {
  static const bool is_listed = c10::Dispatcher::singleton()
                                    .findSchemaOrThrow("aten::rms_norm", "")
                                    .hasKernelForDispatchKey(c10::DispatchKey::AutocastCUDA);
  return is_listed && autocasts_to_float(input);
}

NormCall layer_norm_call(const Checks& check, const Tensor& input, c10::SymIntArrayRef shape,
                         const MaybeTensor& weight, const MaybeTensor& bias, double eps,
                         std::optional<int64_t> dim) {
  return {check, weight, bias, form_of(check, input, shape, dim, eps), autocasts_to_float(input)};
}

// torch takes a weight of any floating type, and by default the eps of the type that it computes in.
NormCall rms_norm_call(const Checks& check, const Tensor& input, c10::SymIntArrayRef shape,
                       MaybeTensor weight, std::optional<double> eps, std::optional<int64_t> dim) {
  const at::ScalarType real = at::toOpMathType(input.scalar_type());
  if (present(weight) && weight->dtype() != input.dtype() && weight->is_floating_point())
    weight = binding::cast(*weight, real);
  const double unit =
      real == at::kDouble ? std::numeric_limits<double>::epsilon() : std::numeric_limits<float>::epsilon();
  NormForm form = form_of(check, input, shape, dim, eps.value_or(unit));
  form.centres = false;
  return {check, weight, {}, form, rms_norm_widens(input)};
}

// Otherwise torch adds the two, as it would with any broadcast or promotion.
bool adds_in_kernels(const Tensor& input, const Tensor& residual, c10::SymIntArrayRef shape,
                     const MaybeTensor& weight, const MaybeTensor& bias) {
  // With a residual, the kernels keep a row's bits in any batch only if it is whole packs, of any type.
  if (wants_batch_invariance() && c10::multiply_integers(shape) % kWidestFloatPack != 0) return false;
  return suits_float_kernels(input, residual, weight, bias) && input.dtype() == residual.dtype() &&
         input.device() == residual.device() && input.sym_sizes() == residual.sym_sizes();
}

TensorPair output_and_sum(const NormResults& results) { return {std::get<0>(results), std::get<3>(results)}; }

}  // namespace

Tensor layer_norm(const Tensor& input, c10::SymIntArrayRef normalized_shape, const MaybeTensor& weight,
                  const MaybeTensor& bias, double eps, std::optional<int64_t> dim) {
  const bool in_kernels = suits_float_kernels(input, weight, bias);
  // torch.func can ask for any derivative, so it gets the reference.
  if (!in_kernels && !dim && !is_transformed(input, weight, bias)) {
    const auto in_torch = [&] { return layer_norm_in_torch(input, normalized_shape, weight, bias, eps); };
    if (const MaybeTensor output = try_torch(in_torch, input, weight, bias)) return *output;
  }
  NormCall call = layer_norm_call({"layer_norm"}, input, normalized_shape, weight, bias, eps, dim);
  call.in_kernels = in_kernels;
  if (in_kernels || !dim) return call.run_over(input, dim);
  return with_axes_last(input, call.form, [&](const Tensor& moved) {
    return binding::layer_norm(moved, normalized_shape, weight, bias, eps, {});
  });
}

Tensor rms_norm(const Tensor& input, c10::SymIntArrayRef normalized_shape, const MaybeTensor& weight,
                std::optional<double> eps, std::optional<int64_t> dim) {
  const bool in_kernels = suits_float_kernels(input, weight);
  if (!in_kernels && !dim) {
    const auto in_torch = [&] { return at::rms_norm_symint(input, normalized_shape, weight, eps); };
    if (const MaybeTensor output = try_torch(in_torch, input, weight)) return *output;
  }
  NormCall call = rms_norm_call({"rms_norm"}, input, normalized_shape, weight, eps, dim);
  call.in_kernels = in_kernels;
  if (in_kernels || !dim) return call.run_over(input, dim);
  return with_axes_last(input, call.form, [&](const Tensor& moved) {
    return binding::rms_norm(moved, normalized_shape, weight, eps, {});
  });
}

TensorPair add_layer_norm(const Tensor& input, const Tensor& residual, c10::SymIntArrayRef normalized_shape,
                          const MaybeTensor& weight, const MaybeTensor& bias, double eps) {
  if (adds_in_kernels(input, residual, normalized_shape, weight, bias))
    return output_and_sum(layer_norm_call({"add_layer_norm"}, input, normalized_shape, weight, bias, eps, {})
                              .run(input, residual));
  const Tensor sum = input.add(residual);
  return {binding::layer_norm(sum, normalized_shape, weight, bias, eps, {}), sum};
}

TensorPair add_rms_norm(const Tensor& input, const Tensor& residual, c10::SymIntArrayRef normalized_shape,
                        const MaybeTensor& weight, std::optional<double> eps) {
  if (adds_in_kernels(input, residual, normalized_shape, weight, {}))
    return output_and_sum(
        rms_norm_call({"add_rms_norm"}, input, normalized_shape, weight, eps, {}).run(input, residual));
  const Tensor sum = input.add(residual);
  return {binding::rms_norm(sum, normalized_shape, weight, eps, {}), sum};
}

Tensor foreign_norm(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias, double eps,
                    std::optional<int64_t> dim, bool centres, bool rounds, bool widens) {
  const Checks check{"a converted norm"};
  const int64_t axis = check.axis("dim", dim.value_or(-1), input.dim());
  return NormCall{check, weight, bias, {eps, axis, input.dim() - 1 - axis, centres, rounds}, widens}.run_over(
      input, dim);
}

TensorTriple layer_norm_forward(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                                double eps, int64_t begin_norm_axis) {
  const Checks check{"layer_norm_forward"};
  NormCall call{.check = check,
                .weight = weight,
                .bias = bias,
                .form = {eps, check.axis("begin_norm_axis", begin_norm_axis, input.dim())},
                .widens = autocasts_to_float(input),
                .in_kernels = suits_kernels(input, weight, bias),
                .paddle_style = true};
  const auto [output, mean, variance, sum] = call.run(input);
  return {output, mean, variance};
}

TensorTriple layer_norm_grad(const Tensor& grad_output, const Tensor& input, const Tensor& mean,
                             const Tensor& variance, const MaybeTensor& weight, double eps,
                             int64_t begin_norm_axis, Mask output_mask) {
  const Checks check{"layer_norm_grad"};
  const NormForm form{eps, check.axis("begin_norm_axis", begin_norm_axis, input.dim())};
  check.dense_floating("input", input);
  check_parameter(check, "grad_output", grad_output, input, {eps, 0}, false);
  for (const auto& [name, statistic] : {std::pair{"mean", &mean}, {"variance", &variance}}) {
    check.dense_on_device(name, *statistic, input);
    check.dtype(name, *statistic, at::toOpMathType(input.scalar_type()));
    check.shape(name, *statistic, form.statistic_sizes(input));
  }
  check_parameter(check, "weight", weight, input, form, true);

  // A float32 grad_output is what autocast's forward pass leads to, and makes the parameters float32 too.
  Tensor scale = weight.value_or(Tensor());
  if (scale.defined() && grad_output.scalar_type() == at::kFloat) scale = binding::cast(scale, at::kFloat);
  const at::ScalarType parameter_dtype = parameter_dtype_of(scale, {}, grad_output.scalar_type());
  const auto [grad_input, grad_weight, grad_bias] = differentiable_norm_grad(
      {grad_output, input, mean, variance, scale}, {}, form, parameter_dtype, output_mask);
  return {grad_input, shaped_like(grad_weight, scale), shaped_like(grad_bias, scale)};
}

TORCH_LIBRARY_FRAGMENT(paddle_ops, library) {
  define_public<layer_norm>(
      library, "layer_norm",
      "(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, "
      "float eps=1e-5, int? dim=None) -> Tensor");
  define_public<rms_norm>(library, "rms_norm",
                          "(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, float? eps=None, "
                          "int? dim=None) -> Tensor");
  define_public<add_layer_norm>(
      library, "add_layer_norm",
      "(Tensor input, Tensor residual, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, "
      "float eps=1e-5) -> (Tensor, Tensor)");
  define_public<add_rms_norm>(
      library, "add_rms_norm",
      "(Tensor input, Tensor residual, SymInt[] normalized_shape, Tensor? weight=None, float? eps=None) "
      "-> (Tensor, Tensor)");
  define_public<layer_norm_forward>(library, "layer_norm_forward",
                                    "(Tensor input, Tensor? weight=None, Tensor? bias=None, float eps=1e-5, "
                                    "int begin_norm_axis=-1) -> (Tensor, Tensor, Tensor)");
  define_public<layer_norm_grad>(
      library, "layer_norm_grad",
      "(Tensor grad_output, Tensor input, Tensor mean, Tensor variance, Tensor? weight=None, "
      "float eps=1e-5, int begin_norm_axis=-1, bool[3] output_mask=[True, True, True]) "
      "-> (Tensor, Tensor, Tensor)");
}

}  // namespace paddle_ops::binding
