#include <ATen/ops/group_norm_compositeimplicitautograd_dispatch.h>

#include "binding/common/operators.h"
#include "binding/common/snapshot.h"
#include "binding/ops/group_norm_kernels.h"

namespace paddle_ops::binding {
namespace {

using GroupNormForward = PrivateOperator<group_norm_kernel>;
using GroupNormBackward = PrivateOperator<group_norm_grad_kernel>;

struct GroupNormPasses {
  static variable_list forward(AutogradContext* context, const Tensor& input, const MaybeTensor& weight,
                               const MaybeTensor& bias, int64_t groups, double eps, int64_t activation,
                               bool channels_last, bool widens) {
    auto [output, mean, inverse_deviation] = GroupNormForward::call_below_autograd(
        input, weight, bias, groups, eps, activation, channels_last, widens);
    context->set_materialize_grads(false);
    context->mark_non_differentiable({mean, inverse_deviation});
    const bool needs_bias = present(bias) && Activation(activation) != Activation::Identity;
    context->save_for_backward(
        {input, weight.value_or(Tensor()), needs_bias ? *bias : Tensor(), mean, inverse_deviation});
    const bool has_wide_parameters = parameter_dtype_of(weight, bias, input.scalar_type()) != input.dtype();
    context->saved_data["options"] =
        std::tuple(eps, activation, channels_last, has_wide_parameters, present(bias));
    return {output, mean, inverse_deviation};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const auto [eps, activation, channels_last, has_wide_parameters, has_bias] =
        context->saved_data["options"].to<std::tuple<double, int64_t, bool, bool, bool>>();
    const Mask mask = needed_gradients(context, Mask{true, saved[1].defined(), has_bias});
    variable_list results(8);
    if (!grads[0].defined()) return results;
    std::tie(results[0], results[1], results[2]) =
        only(mask, GroupNormBackward::kernel_or_formula(backward_suits_kernels(grads[0], saved[0]), grads[0],
                                                        saved[0], maybe(saved[1]), maybe(saved[2]), saved[3],
                                                        saved[4], eps, activation, channels_last,
                                                        has_wide_parameters, mask));
    return results;
  }
};

TensorTriple group_norm_autograd(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                                 int64_t groups, double eps, int64_t activation, bool channels_last,
                                 bool widens) {
  if (!needs_autograd(input, weight, bias))
    return GroupNormForward::call_below_autograd(input, weight, bias, groups, eps, activation, channels_last,
                                                 widens);
  const variable_list results = Differentiable<GroupNormPasses>::record(input, weight, bias, groups, eps,
                                                                        activation, channels_last, widens);
  return {results[0], results[1], results[2]};
}

void check_group_norm(const Checks& check, const Tensor& input, int64_t groups, const MaybeTensor& weight,
                      const MaybeTensor& bias) {
  check.dense_floating("input", input);
  TORCH_CHECK(input.dim() >= 2, "group_norm: input must have at least 2 dimensions, but has shape ",
              input.sym_sizes());
  TORCH_CHECK(groups > 0 && input.sym_size(1) % groups == 0,
              "group_norm: num_groups must divide the channels of an input of shape ", input.sym_sizes(),
              ", but is ", groups);
  for (const auto& [name, parameter] : {std::pair{"weight", &weight}, {"bias", &bias}}) {
    if (!present(*parameter)) continue;
    check_parameter_type(check, name, **parameter, input, autocasts_to_float(input));
    check.shape(name, **parameter, {input.sym_size(1)});
  }
}

// A norm that `is_hand_written` saves none of its input.
Tensor run_group_norm(const Tensor& input, int64_t groups, MaybeTensor weight, MaybeTensor bias, double eps,
                      Activation activation, bool channels_last, bool widens, bool is_hand_written) {
  const bool is_mixed =
      widen_mixed_parameters(input, widens ? at::kFloat : input.scalar_type(), weight, bias);
  if (!suits_kernels(input, weight, bias) || input.sym_numel() == 0)
    return std::get<0>(GroupNormForward::formula(input, weight, bias, groups, eps, int64_t(activation),
                                                 channels_last, widens));
  // torch saves a cast or contiguous copy of the input where it makes one, and never the bias.
  const bool saves = needs_autograd(input, weight, bias);
  if (saves && present(bias) && activation != Activation::Identity) bias = bias->clone();
  const bool is_ours_alone = saves && (is_hand_written || is_mixed || !input.is_contiguous());
  return std::get<0>(group_norm_autograd(is_ours_alone ? snapshot(input) : input, weight, bias, groups, eps,
                                         int64_t(activation), channels_last, widens));
}

// Asks torch's own operator, which on a GPU answers for good.
bool torch_keeps_channels_last(const Tensor& like) {
  const auto ask = [&] {
    const Tensor sample = like.new_zeros({2, 2, 2, 2}).movedim(-1, 1);
    return !at::compositeimplicitautograd::group_norm(sample, 1).is_contiguous();
  };
  if (!like.is_cuda() || !internals::is_real(like)) return ask();
  static const bool keeps = ask();
  return keeps;
}

}  // namespace

Tensor group_norm(const Tensor& input, int64_t groups, const MaybeTensor& weight, const MaybeTensor& bias,
                  double eps, MaybeName activation_name) {
  const Checks check{"group_norm"};
  const Activation activation = activation_named(check, activation_name);
  const bool is_torchs = is_opaque(input, weight, bias);
  if (!is_torchs) check_group_norm(check, input, groups, weight, bias);
  // torch refuses a lone sample whose groups have one element.
  if (is_torchs || !suits_kernels(input, weight, bias) || input.sym_numel() <= groups)
    return call_formula<Tensor>("group_norm", input, groups, weight, bias, eps, activation_name);

  const bool widens = autocasts_to_float(input) && is_half_precision(input.scalar_type());
  const bool channels_last = !input.is_contiguous() && input.movedim(1, -1).is_contiguous();
  return run_group_norm(input, groups, weight, bias, eps, activation, channels_last, widens, false);
}

Tensor converted_sample_norm(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                             double eps, bool channels_last, bool widens) {
  return run_group_norm(input, 1, weight, bias, eps, Activation::Identity, channels_last, widens, true);
}

Tensor in_torchs_group_layout(const Tensor& input) {
  const at::MemoryFormat format = input.suggest_memory_format();
  const bool is_kept = format != at::MemoryFormat::Contiguous && torch_keeps_channels_last(input);
  return input.contiguous(is_kept ? format : at::MemoryFormat::Contiguous);
}

TORCH_LIBRARY_FRAGMENT(paddle_ops, library) {
  define_public<binding::group_norm>(library, "group_norm",
                                     "(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, "
                                     "float eps=1e-5, str? activation=None) -> Tensor");
  GroupNormForward::define(library, "_group_norm_forward",
                           "(Tensor input, Tensor? weight, Tensor? bias, int groups, float eps, "
                           "int activation, bool channels_last, bool widens) -> (Tensor, Tensor, Tensor)",
                           group_norm_autograd);
  GroupNormBackward::define(library, "_group_norm_backward",
                            "(Tensor grad_output, Tensor input, Tensor? weight, Tensor? bias, Tensor mean, "
                            "Tensor inverse_deviation, float eps, int activation, bool channels_last, "
                            "bool wide_parameters, bool[3] mask) -> (Tensor, Tensor, Tensor)");
}

}  // namespace paddle_ops::binding
