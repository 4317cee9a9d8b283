#include "binding/dispatch.h"
#include "binding/fc.h"

namespace paddle_ops::binding {
namespace {

// Returns the output and, if they are to be kept, the sums of the gate and of the up projection.
TensorTriple gated_kernel(const Tensor& input, const Tensor& gate_weight, const Tensor& up_weight,
                          const MaybeTensor& gate_bias, const MaybeTensor& up_bias, int64_t activation,
                          bool keep) {
  const at::ScalarType dtype = input.scalar_type();
  const c10::SymDimVector sizes = with_last_size(input, gate_weight.sym_size(0));
  Tensor output = allocate(input, sizes, dtype);
  Tensor gate_sums = allocate_if(keep, input, sizes, dtype), up_sums = allocate_if(keep, input, sizes, dtype);
  on_gpu(input, [&](Context& context) {
    if (output.numel() == 0) return;
    const Checks check{"gated_linear"};
    check.holds("gate_weight", gate_weight, input, dtype, output.size(-1) * input.size(-1));
    check.holds("up_weight", up_weight, input, dtype, gate_weight.numel());
    check.shape("up_weight", up_weight, gate_weight.sym_sizes());
    check.holds("gate_bias", gate_bias, input, dtype, output.size(-1));
    check.holds("up_bias", up_bias, input, dtype, output.size(-1));
    const MatrixView x(input), gate(gate_weight), up(up_weight);
    const fc::Problem problem{x.matrix, gate.matrix.t(), dtype_of(input), Activation(activation),
                              matmul_allows_tf32()};
    kernels().gated_forward(
        context, {{problem, data(packed(gate_bias)), mutable_data(output), mutable_data(gate_sums)},
                  up.matrix.t(),
                  data(packed(up_bias)),
                  mutable_data(up_sums)});
  });
  return {output, gate_sums, up_sums};
}

// Of the input, both weights and both biases.
using GatedMask = std::array<bool, 5>;
using GatedGradients = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

// The weights are given if the input's gradient is wanted. `mask` is for the four parameters.
GatedGradients gated_grad_kernel(const Tensor& grad_output, const MaybeTensor& input,
                                 const MaybeTensor& gate_weight, const MaybeTensor& up_weight,
                                 const Tensor& gate_sums, const Tensor& up_sums, int64_t activation,
                                 std::array<bool, 4> mask) {
  const at::ScalarType dtype = grad_output.scalar_type();
  Tensor grad_gate = allocate(grad_output, grad_output.sym_sizes(), dtype),
         grad_up = allocate(grad_output, grad_output.sym_sizes(), dtype);
  on_gpu(grad_output, [&](Context& context) {
    if (grad_output.numel() == 0) return;
    for (const Tensor& sums : {gate_sums, up_sums})
      Checks{"gated_linear's backward pass"}.holds("the saved sums", sums, grad_output, dtype,
                                                   grad_output.numel());
    kernels().gate_backward(context, {dtype_of(grad_output), Activation(activation), grad_output.numel(),
                                      data(packed(grad_output)), data(packed(gate_sums)),
                                      data(packed(up_sums)), mutable_data(grad_gate), mutable_data(grad_up)});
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

using GatedForward = Primitive<gated_kernel>;
using GatedBackward = Primitive<gated_grad_kernel>;

TensorTriple gated_below_autograd(const Tensor& input, const Tensor& gate_weight, const Tensor& up_weight,
                                  const MaybeTensor& gate_bias, const MaybeTensor& up_bias,
                                  int64_t activation, bool keep) {
  if (!must_show_matmuls())
    return GatedForward::call_below_autograd(input, gate_weight, up_weight, gate_bias, up_bias, activation,
                                             keep);
  const auto [gate, gate_sums] = fc_forward_below_autograd(input, gate_weight, gate_bias, activation, true);
  const Tensor up =
      std::get<0>(fc_forward_below_autograd(input, up_weight, up_bias, int64_t(Activation::Identity), false));
  const at::AutoDispatchBelowADInplaceOrView guard;
  return {gate.mul(up), gate_sums, up};
}

// Saves both sums, from which the backward pass activates the gate again.
struct GatedPasses {
  static variable_list forward(AutogradContext* context, const Tensor& input, const Tensor& gate_weight,
                               const Tensor& up_weight, const MaybeTensor& gate_bias,
                               const MaybeTensor& up_bias, int64_t activation) {
    auto [output, gate_sums, up_sums] =
        gated_below_autograd(input, gate_weight, up_weight, gate_bias, up_bias, activation, true);
    context->set_materialize_grads(false);
    context->save_for_backward({gate_weight.requires_grad() || up_weight.requires_grad() ? input : Tensor(),
                                input.requires_grad() ? gate_weight : Tensor(),
                                input.requires_grad() ? up_weight : Tensor(), gate_sums, up_sums});
    context->saved_data["options"] = std::tuple(activation, present(gate_bias), present(up_bias));
    return {output, gate_sums, up_sums};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const auto [activation, has_gate_bias, has_up_bias] =
        context->saved_data["options"].to<std::tuple<int64_t, bool, bool>>();
    const GatedMask mask = needed_gradients(context, GatedMask{true, true, true, has_gate_bias, has_up_bias});
    const MaybeTensor input = mask[1] || mask[2] ? maybe(saved[0]) : std::nullopt,
                      gate_weight = mask[0] ? maybe(saved[1]) : std::nullopt,
                      up_weight = mask[0] ? maybe(saved[2]) : std::nullopt;

    variable_list results(5);
    // Only a higher derivative sends a gradient to the sums.
    if (grads[1].defined() || grads[2].defined() ||
        (grads[0].defined() && !backward_suits_kernels(grads[0]))) {
      results =
          call_reference("gated_linear_grad", {grads[0], grads[1], grads[2], input, gate_weight, up_weight,
                                               saved[3], saved[4], name_of(Activation(activation))});
    } else if (grads[0].defined()) {
      std::tie(results[0], results[1], results[2], results[3], results[4]) =
          GatedBackward::call_below_autograd(grads[0], input, gate_weight, up_weight, saved[3], saved[4],
                                             activation, std::array{mask[1], mask[2], mask[3], mask[4]});
    }
    for (size_t i = 0; i < mask.size(); ++i) results[i] = mask[i] ? results[i] : Tensor();
    results.emplace_back();
    return results;
  }
};

TensorTriple gated_autograd(const Tensor& input, const Tensor& gate_weight, const Tensor& up_weight,
                            const MaybeTensor& gate_bias, const MaybeTensor& up_bias, int64_t activation,
                            bool keep) {
  if (!needs_autograd(input, gate_weight, up_weight, gate_bias, up_bias))
    return gated_below_autograd(input, gate_weight, up_weight, gate_bias, up_bias, activation, keep);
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
  return std::get<0>(
      gated_autograd(input, gate_weight, up_weight, gate_bias, up_bias, int64_t(activation), false));
}

}  // namespace

Tensor gated_linear(const Tensor& input, const Tensor& gate_weight, const Tensor& up_weight,
                    const MaybeTensor& gate_bias, const MaybeTensor& up_bias, MaybeName name) {
  const Checks check{"gated_linear"};
  const Activation activation = activation_named(check, name);
  if (!suits_float_kernels(input, gate_weight, up_weight, gate_bias, up_bias) || input.dim() == 0 ||
      !has_usual_operands(gate_weight, gate_bias) || !has_usual_operands(up_weight, up_bias))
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
