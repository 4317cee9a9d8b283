#include "binding/ops/norm_autograd.h"

#include "binding/common/operators.h"

namespace paddle_ops::binding {
namespace {

// These adapters give the kernels the arguments of the operators' schemas.

TensorTriple without_sum(NormResults results) {
  auto& [output, mean, variance, sum] = results;
  return {std::move(output), std::move(mean), std::move(variance)};
}

template <auto kRun>
TensorTriple as_layer_norm_forward(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                                   double eps, int64_t axis, at::ScalarType dtype, bool statistics,
                                   int64_t inner_axes, bool centres, bool rounds) {
  return without_sum(
      kRun(input, {}, weight, bias, {eps, axis, inner_axes, centres, rounds}, dtype, statistics));
}

template <auto kRun>
NormResults as_add_norm_forward(const Tensor& input, const Tensor& residual, const MaybeTensor& weight,
                                const MaybeTensor& bias, double eps, int64_t axis, at::ScalarType dtype,
                                bool statistics, bool centres) {
  return kRun(input, residual, weight, bias, {eps, axis, 0, centres}, dtype, statistics);
}

template <auto kRun>
TensorTriple as_layer_norm_backward(const Tensor& grad_output, const Tensor& input, const Tensor& mean,
                                    const Tensor& variance, const MaybeTensor& weight, double eps,
                                    int64_t axis, at::ScalarType parameter_dtype, Mask mask,
                                    int64_t inner_axes, bool centres, const MaybeTensor& grad_sum) {
  return kRun(grad_output, grad_sum, input, mean, variance, weight, {eps, axis, inner_axes, centres},
              parameter_dtype, mask);
}

using NormForward = PrivateOperator<as_layer_norm_forward<norm_kernel>>;
using AddNormForward = PrivateOperator<as_add_norm_forward<norm_kernel>>;
using NormBackward = PrivateOperator<as_layer_norm_backward<norm_grad_kernel>>;

NormResults norm_below_autograd(const Tensor& input, const MaybeTensor& residual, const MaybeTensor& weight,
                                const MaybeTensor& bias, const NormForm& form, at::ScalarType dtype,
                                bool statistics) {
  if (present(residual)) {
    return AddNormForward::call_below_autograd(input, *residual, weight, bias, form.eps, form.axis, dtype,
                                               statistics, form.centres);
  }
  auto [output, mean, variance] =
      NormForward::call_below_autograd(input, weight, bias, form.eps, form.axis, dtype, statistics,
                                       form.inner_axes, form.centres, form.rounds);
  return {std::move(output), std::move(mean), std::move(variance), Tensor()};
}

// Rounding has no part in the gradients.
void save_form(AutogradContext* context, const NormForm& form, at::ScalarType parameter_dtype) {
  context->saved_data["form"] = std::tuple(form.eps, form.axis, form.inner_axes, form.centres);
  context->saved_data["dtype"] = parameter_dtype;
}

std::pair<NormForm, at::ScalarType> saved_form(AutogradContext* context) {
  const auto [eps, axis, inner_axes, centres] =
      context->saved_data["form"].to<std::tuple<double, int64_t, int64_t, bool>>();
  return {{eps, axis, inner_axes, centres}, context->saved_data["dtype"].toScalarType()};
}

TensorTriple gradient_formula(const variable_list& tensors, const MaybeTensor& grad_sum, const NormForm& form,
                              at::ScalarType parameter_dtype, Mask mask) {
  return NormBackward::formula(tensors[0], tensors[1], tensors[2], tensors[3], tensors[4], form.eps,
                               form.axis, parameter_dtype, mask, form.inner_axes, form.centres, grad_sum);
}

// What the input receives through the mean and the variance, which higher derivatives depend on.
Tensor add_statistics_gradient(Tensor grad_input, const Tensor& input, const Tensor& mean,
                               const Tensor& grad_mean, const Tensor& grad_variance, const NormForm& form) {
  c10::SymDimVector per_row(input.sym_sizes());
  std::fill(per_row.begin() + form.axis, per_row.begin() + form.end(input), 1);
  const c10::SymInt length = form.length(input);
  if (grad_mean.defined() && form.centres)
    grad_input = grad_input.add(grad_mean.reshape_symint(per_row).div(length));
  if (grad_variance.defined()) {
    const Tensor centred = input.sub(mean.reshape_symint(per_row));
    grad_input = grad_input.add(centred.mul(grad_variance.reshape_symint(per_row).div(length)), 2);
  }
  return grad_input.to(input.scalar_type());
}

struct NormPasses {
  static variable_list forward(AutogradContext* context, const Tensor& input, const MaybeTensor& weight,
                               const MaybeTensor& bias, const MaybeTensor& residual, const NormForm& form,
                               at::ScalarType dtype) {
    auto [output, mean, variance, sum] =
        norm_below_autograd(input, residual, weight, bias, form, dtype, true);
    context->set_materialize_grads(false);
    // As in a hand-written norm, only the input's gradient needs a parameter.
    const bool needs_weight =
        present(weight) && (input.requires_grad() || (present(residual) && residual->requires_grad()));
    context->save_for_backward(
        {sum.defined() ? sum : input, mean, variance, needs_weight ? *weight : Tensor()});
    const auto rank = [](const MaybeTensor& parameter) { return present(parameter) ? parameter->dim() : 0; };
    context->saved_data["ranks"] = std::tuple(rank(weight), rank(bias));
    save_form(context, form, parameter_dtype_of(weight, bias, dtype));
    if (sum.defined()) return {output, mean, variance, sum};
    return {output, mean, variance};
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const variable_list saved = context->get_saved_variables();
    const Tensor &input = saved[0], &mean = saved[1], &variance = saved[2], &weight = saved[3];
    const auto [weight_rank, bias_rank] = context->saved_data["ranks"].to<std::tuple<int64_t, int64_t>>();
    const auto [form, parameter_dtype] = saved_form(context);
    const bool has_residual = grads.size() > 3;
    const auto needed =
        needed_gradients(context, std::array{true, weight_rank > 0, bias_rank > 0, has_residual});
    const Mask mask{needed[0] || needed[3], needed[1], needed[2]};

    Tensor grad_input = has_residual && mask[0] ? grads[3] : Tensor(), grad_weight, grad_bias;
    if (grads[0].defined()) {
      std::tie(grad_input, grad_weight, grad_bias) = differentiable_norm_grad(
          {grads[0], input, mean, variance, weight}, maybe(grad_input), form, parameter_dtype, mask);
    }
    if (mask[0] && (grads[1].defined() || grads[2].defined())) {
      const Tensor direct = grad_input.defined() ? grad_input : input.new_zeros_symint(input.sym_sizes());
      grad_input = add_statistics_gradient(direct, input, mean, grads[1], grads[2], form);
    }
    return {needed[0] ? grad_input : Tensor(),
            form.as_parameter(grad_weight, input, weight_rank == 1),
            form.as_parameter(grad_bias, input, bias_rank == 1),
            needed[3] ? grad_input : Tensor(),
            {},
            {}};
  }
};

// The kernel gives the gradients, and the formula gives their derivatives.
struct NormGradPasses {
  static variable_list forward(AutogradContext* context, const Tensor& grad_output, const Tensor& input,
                               const Tensor& mean, const Tensor& variance, const MaybeTensor& weight,
                               const NormForm& form, at::ScalarType parameter_dtype, Mask mask) {
    auto [grad_input, grad_weight, grad_bias] =
        NormBackward::call_below_autograd(grad_output, input, mean, variance, weight, form.eps, form.axis,
                                          parameter_dtype, mask, form.inner_axes, form.centres, std::nullopt);
    context->set_materialize_grads(false);
    context->save_for_backward({grad_output, input, mean, variance, weight.value_or(Tensor())});
    save_form(context, form, parameter_dtype);
    return {grad_input, grad_weight, grad_bias};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list results =
        differentiate(context->get_saved_variables(), grads, [&](const variable_list& tensors) {
          const auto [form, parameter_dtype] = saved_form(context);
          const auto [grad_input, grad_weight, grad_bias] =
              gradient_formula(tensors, {}, form, parameter_dtype,
                               {grads[0].defined(), grads[1].defined(), grads[2].defined()});
          return variable_list{grad_input, grad_weight, grad_bias};
        });
    results.resize(results.size() + 3);
    return results;
  }
};

TensorTriple norm_grad_autograd(const Tensor& grad_output, const MaybeTensor& grad_sum, const Tensor& input,
                                const Tensor& mean, const Tensor& variance, const MaybeTensor& weight,
                                const NormForm& form, at::ScalarType parameter_dtype, Mask mask) {
  if (!needs_autograd(grad_output, grad_sum, input, mean, variance, weight)) {
    return NormBackward::call_below_autograd(grad_output, input, mean, variance, weight, form.eps, form.axis,
                                             parameter_dtype, mask, form.inner_axes, form.centres, grad_sum);
  }
  const variable_list grads = Differentiable<NormGradPasses>::record(grad_output, input, mean, variance,
                                                                     weight, form, parameter_dtype, mask);
  return {present(grad_sum) && mask[0] ? grads[0].add(*grad_sum) : grads[0], grads[1], grads[2]};
}

}  // namespace

NormResults differentiable_norm(const Tensor& input, const MaybeTensor& residual, const MaybeTensor& weight,
                                const MaybeTensor& bias, const NormForm& form, at::ScalarType dtype,
                                bool statistics) {
  if (!needs_autograd(input, residual, weight, bias))
    return norm_below_autograd(input, residual, weight, bias, form, dtype, statistics);
  const variable_list results =
      Differentiable<NormPasses>::record(input, weight, bias, residual, form, dtype);
  return {results[0], results[1], results[2], present(residual) ? results[3] : Tensor()};
}

NormResults norm_formula(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                         const NormForm& form, at::ScalarType dtype) {
  const auto [output, mean, variance] = NormForward::formula(
      input, weight, bias, form.eps, form.axis, dtype, true, form.inner_axes, form.centres, form.rounds);
  return {output, mean, variance, Tensor()};
}

TensorTriple differentiable_norm_grad(const variable_list& tensors, const MaybeTensor& grad_sum,
                                      const NormForm& form, at::ScalarType parameter_dtype, Mask mask) {
  if (!suits_kernels(at::TensorList(tensors), grad_sum))
    return only(mask, gradient_formula(tensors, grad_sum, form, parameter_dtype, mask));
  return only(mask,
              NormBackward::call(tensors[0], tensors[1], tensors[2], tensors[3], maybe(tensors[4]), form.eps,
                                 form.axis, parameter_dtype, mask, form.inner_axes, form.centres, grad_sum));
}

TORCH_LIBRARY_FRAGMENT(paddle_ops, library) {
  NormForward::define(
      library, "_layer_norm_forward",
      "(Tensor input, Tensor? weight, Tensor? bias, float eps, int axis, ScalarType dtype, bool statistics, "
      "int inner_axes=0, bool centres=True, bool rounds=False) -> (Tensor, Tensor, Tensor)",
      as_layer_norm_forward<differentiable_norm>);
  AddNormForward::define(
      library, "_add_norm_forward",
      "(Tensor input, Tensor residual, Tensor? weight, Tensor? bias, float eps, int axis, ScalarType dtype, "
      "bool statistics, bool centres) -> (Tensor, Tensor, Tensor, Tensor)",
      as_add_norm_forward<differentiable_norm>);
  NormBackward::define(
      library, "_layer_norm_backward",
      "(Tensor grad_output, Tensor input, Tensor mean, Tensor variance, Tensor? weight, float eps, int axis, "
      "ScalarType parameter_dtype, bool[3] mask, int inner_axes=0, bool centres=True, Tensor? grad_sum=None) "
      "-> (Tensor, Tensor, Tensor)",
      as_layer_norm_backward<norm_grad_autograd>);
}

}  // namespace paddle_ops::binding
