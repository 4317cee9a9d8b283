#include "binding/common/operators.h"
#include "binding/ops/linear.h"

namespace paddle_ops::binding {
namespace {

// Returns the output and, if it `saves` them, the gate's preactivation and the up projection's output.
TensorTriple gated_kernel(const Tensor& input, const Tensor& gate_weight, const Tensor& up_weight,
                          const MaybeTensor& gate_bias, const MaybeTensor& up_bias, int64_t activation,
                          bool saves) {
  const at::ScalarType dtype = input.scalar_type();
  const c10::SymDimVector sizes = with_last_size(input, gate_weight.sym_size(0));
  Tensor output = allocate(input, sizes, dtype);
  Tensor preactivation = allocate_if(saves, input, sizes, dtype),
         up_output = allocate_if(saves, input, sizes, dtype);
  on_gpu(input, [&](Context& context) {
    if (output.numel() == 0) return;
    const Checks check{"gated_linear"};
    check.holds("gate_weight", gate_weight, input, dtype, output.size(-1) * input.size(-1));
    check.holds("up_weight", up_weight, input, dtype, gate_weight.numel());
    check.shape("up_weight", up_weight, gate_weight.sym_sizes());
    check.holds("gate_bias", gate_bias, input, dtype, output.size(-1));
    check.holds("up_bias", up_bias, input, dtype, output.size(-1));
    const MatrixOperand x(input), gate(gate_weight), up(up_weight);
    const fc::Problem problem{x.matrix, gate.matrix.t(), dtype_of(input), Activation(activation),
                              matmul_allows_tf32()};
    kernels().gated_forward(
        context, {{problem, data(aligned(gate_bias)), mutable_data(output), mutable_data(preactivation)},
                  up.matrix.t(),
                  data(aligned(up_bias)),
                  mutable_data(up_output)});
  });
  return {output, preactivation, up_output};
}

// The gradients are those of the input, both weights and both biases.
using GatedMask = std::array<bool, 5>;
using GatedGradients = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

// The weights are given if the input's gradient is wanted. `mask` is for the four parameters.
GatedGradients gated_grad_kernel(const Tensor& grad_output, const MaybeTensor& input,
                                 const MaybeTensor& gate_weight, const MaybeTensor& up_weight,
                                 const Tensor& preactivation, const Tensor& up_output, int64_t activation,
                                 std::array<bool, 4> mask) {
  const at::ScalarType dtype = grad_output.scalar_type();
  Tensor grad_gate = allocate(grad_output, grad_output.sym_sizes(), dtype),
         grad_up = allocate(grad_output, grad_output.sym_sizes(), dtype);
  on_gpu(grad_output, [&](Context& context) {
    if (grad_output.numel() == 0) return;
    for (const Tensor& saved : {preactivation, up_output})
      Checks{"gated_linear's backward pass"}.holds("a saved projection", saved, grad_output, dtype,
                                                   grad_output.numel());
    kernels().gate_backward(
        context, {dtype_of(grad_output), Activation(activation), grad_output.numel(),
                  data(aligned(grad_output)), data(aligned(preactivation)), data(aligned(up_output)),
                  mutable_data(grad_gate), mutable_data(grad_up)});
  });
  const auto project = [&](Tensor grad, const MaybeTensor& weight, int index, const Tensor& so_far) {
    return fc_gradients(grad, mask[index] ? input : std::nullopt, weight, {}, Activation::Identity, false,
                        mask[2 + index], so_far);
  };
  const auto [from_gate, grad_gate_weight, grad_gate_bias] =
      project(std::move(grad_gate), gate_weight, 0, {});
  const auto [grad_input, grad_up_weight, grad_up_bias] =
      project(std::move(grad_up), up_weight, 1, from_gate);
  return {grad_input, grad_gate_weight, grad_up_weight, grad_gate_bias, grad_up_bias};
}

using GatedForward = PrivateOperator<gated_kernel>;
using GatedBackward = PrivateOperator<gated_grad_kernel>;

TensorTriple gated_below_autograd(const Tensor& input, const Tensor& gate_weight, const Tensor& up_weight,
                                  const MaybeTensor& gate_bias, const MaybeTensor& up_bias,
                                  int64_t activation, bool saves) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return GatedForward::kernel_or_formula(!must_show_matmuls(), input, gate_weight, up_weight, gate_bias,
                                         up_bias, activation, saves);
}

// Saves both projections, from which the backward pass activates the gate again.
struct GatedPasses {
  static variable_list forward(AutogradContext* context, const Tensor& input, const Tensor& gate_weight,
                               const Tensor& up_weight, const MaybeTensor& gate_bias,
                               const MaybeTensor& up_bias, int64_t activation) {
    auto [output, preactivation, up_output] =
        gated_below_autograd(input, gate_weight, up_weight, gate_bias, up_bias, activation, true);
    context->set_materialize_grads(false);
    context->save_for_backward({gate_weight.requires_grad() || up_weight.requires_grad() ? input : Tensor(),
                                input.requires_grad() ? gate_weight : Tensor(),
                                input.requires_grad() ? up_weight : Tensor(), preactivation, up_output});
    context->saved_data["options"] = std::tuple(activation, present(gate_bias), present(up_bias));
    return {output, preactivation, up_output};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const auto [activation, has_gate_bias, has_up_bias] =
        context->saved_data["options"].to<std::tuple<int64_t, bool, bool>>();
    const GatedMask mask = needed_gradients(context, GatedMask{true, true, true, has_gate_bias, has_up_bias});
    const MaybeTensor input = mask[1] || mask[2] ? maybe(saved[0]) : std::nullopt,
                      gate_weight = mask[0] ? maybe(saved[1]) : std::nullopt,
                      up_weight = mask[0] ? maybe(saved[2]) : std::nullopt;

    variable_list results(6);
    if (std::ranges::none_of(grads, &Tensor::defined)) return results;
    const std::array of_parameters{mask[1], mask[2], mask[3], mask[4]};
    // Only a higher derivative sends a gradient to the projections.
    std::tie(results[0], results[1], results[2], results[3], results[4]) =
        !grads[1].defined() && !grads[2].defined() && gradient_suits_gemms(grads[0])
            ? GatedBackward::call_below_autograd(grads[0], input, gate_weight, up_weight, saved[3], saved[4],
                                                 activation, of_parameters)
            : GatedBackward::formula(grads[0], input, gate_weight, up_weight, saved[3], saved[4], activation,
                                     of_parameters, grads[1], grads[2]);
    for (size_t i = 0; i < mask.size(); ++i) results[i] = mask[i] ? results[i] : Tensor();
    return results;
  }
};

TensorTriple gated_autograd(const Tensor& input, const Tensor& gate_weight, const Tensor& up_weight,
                            const MaybeTensor& gate_bias, const MaybeTensor& up_bias, int64_t activation,
                            bool saves) {
  if (!needs_autograd(input, gate_weight, up_weight, gate_bias, up_bias))
    return gated_below_autograd(input, gate_weight, up_weight, gate_bias, up_bias, activation, saves);
  const variable_list results =
      Differentiable<GatedPasses>::record(input, gate_weight, up_weight, gate_bias, up_bias, activation);
  return {results[0], results[1], results[2]};
}

Tensor run_gated(const Checks& check, const Tensor& input, const Tensor& gate_weight, const Tensor& up_weight,
                 const MaybeTensor& gate_bias, const MaybeTensor& up_bias, Activation activation) {
  check.operand("gate_weight", gate_weight, input, gate_weight.sym_sizes());
  check.operand("up_weight", up_weight, input, gate_weight.sym_sizes());
  if (present(gate_bias)) check.operand("gate_bias", *gate_bias, input, {gate_weight.sym_size(0)});
  if (present(up_bias)) check.operand("up_bias", *up_bias, input, {gate_weight.sym_size(0)});
  const Tensor saved = needs_autograd(gate_weight, up_weight) ? as_torch_saves_it(input) : input;
  return std::get<0>(
      gated_autograd(saved, gate_weight, up_weight, gate_bias, up_bias, int64_t(activation), false));
}

}  // namespace

Tensor gated_linear(const Tensor& input, const Tensor& gate_weight, const Tensor& up_weight,
                    const MaybeTensor& gate_bias, const MaybeTensor& up_bias, MaybeName name) {
  const Checks check{"gated_linear"};
  const Activation activation = activation_named(check, name);
  if (!suits_float_kernels(input, gate_weight, up_weight, gate_bias, up_bias) || input.dim() == 0 ||
      is_for_torchs_linear(input, gate_weight, gate_bias) ||
      is_for_torchs_linear(input, up_weight, up_bias) ||
      needs_torchs_matmul(autocast_dtype(input).value_or(input.scalar_type())))
    return binding::linear(input, gate_weight, gate_bias, name)
        .mul(binding::linear(input, up_weight, up_bias, {}));
  check.features("gate_weight", gate_weight, input);
  return run_gated(check, autocast_down(input), autocast_down(gate_weight), autocast_down(up_weight),
                   autocast_down(gate_bias), autocast_down(up_bias), activation);
}

TORCH_LIBRARY_FRAGMENT(paddle_ops, library) {
  define_public<gated_linear>(library, "gated_linear",
                              "(Tensor input, Tensor gate_weight, Tensor up_weight, Tensor? gate_bias=None, "
                              "Tensor? up_bias=None, str? activation='silu') -> Tensor");
  GatedForward::define(
      library, "_gated_forward",
      "(Tensor input, Tensor gate_weight, Tensor up_weight, Tensor? gate_bias, Tensor? up_bias, "
      "int activation, bool keep) -> (Tensor, Tensor, Tensor)",
      gated_autograd);
  GatedBackward::define(
      library, "_gated_backward",
      "(Tensor grad_output, Tensor? input, Tensor? gate_weight, Tensor? up_weight, Tensor gate_sums, "
      "Tensor up_sums, int activation, bool[4] mask) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace paddle_ops::binding
