#include <ATen/ops/empty_strided.h>

#include "binding/common/debug.h"
#include "binding/common/operators.h"
#include "binding/ops/linear.h"

namespace paddle_ops::binding {
namespace {

// The weight is [N, K] with any strides. Returns the output, and the preactivation if it `saves` that.
TensorPair fc_forward_kernel(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                             int64_t activation, bool saves) {
  const c10::SymDimVector sizes = with_last_size(input, weight.sym_size(0));
  Tensor output = allocate(input, sizes, input.scalar_type());
  Tensor preactivation = allocate_if(saves, input, sizes, input.scalar_type());
  on_gpu(input, [&](Context& context) {
    if (output.numel() == 0) return;
    const Checks check{"linear"};
    check.holds("weight", weight, input, input.scalar_type(), output.size(-1) * input.size(-1));
    check.holds("bias", bias, input, input.scalar_type(), output.size(-1));
    const MatrixOperand x(input), w(weight);
    kernels().fc_forward(
        context, {{x.matrix, w.matrix.t(), dtype_of(input), Activation(activation), matmul_allows_tf32()},
                  data(aligned(bias)),
                  mutable_data(output),
                  mutable_data(preactivation)});
  });
  return {output, preactivation};
}

TensorTriple fc_backward_kernel(const Tensor& grad_output, const MaybeTensor& input,
                                const MaybeTensor& weight, const MaybeTensor& saved, int64_t activation,
                                bool column_major, bool wants_bias) {
  return fc_gradients(grad_output, input, weight, saved, Activation(activation), column_major, wants_bias,
                      {});
}

using FcForward = PrivateOperator<fc_forward_kernel>;
using FcBackward = PrivateOperator<fc_backward_kernel>;

TensorPair fc_below_autograd(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                             int64_t activation, bool saves) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return FcForward::kernel_or_formula(!must_show_matmuls(), input, weight, bias, activation, saves);
}

struct FcPasses {
  static variable_list forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                               const MaybeTensor& bias, int64_t activation) {
    const bool saves = slope_needs_input(Activation(activation));
    auto [output, preactivation] = fc_below_autograd(input, weight, bias, activation, saves);
    const bool activated = Activation(activation) != Activation::Identity;
    context->set_materialize_grads(false);
    context->save_for_backward({weight.requires_grad() ? input : Tensor(),
                                input.requires_grad() ? weight : Tensor(),
                                saves       ? preactivation
                                : activated ? output
                                            : Tensor()});
    // The weight's gradient takes the weight's layout, so that autograd need not copy it.
    context->saved_data["options"] = std::tuple(activation, weight.sym_stride(1) != 1, present(bias));
    return saves ? variable_list{output, preactivation} : variable_list{output};
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    grads.resize(2);
    const variable_list saved = context->get_saved_variables();
    const auto [activation, column_major, has_bias] =
        context->saved_data["options"].to<std::tuple<int64_t, bool, bool>>();
    const Mask mask = needed_gradients(context, Mask{true, true, has_bias});
    const MaybeTensor input = mask[1] ? maybe(saved[0]) : std::nullopt,
                      weight = mask[0] ? maybe(saved[1]) : std::nullopt;

    variable_list results(4);
    if (!grads[0].defined() && !grads[1].defined()) return results;
    // Only a higher derivative sends a gradient to the preactivation.
    std::tie(results[0], results[1], results[2]) =
        only(mask, !grads[1].defined() && gradient_suits_gemms(grads[0])
                       ? FcBackward::call_below_autograd(grads[0], input, weight, maybe(saved[2]), activation,
                                                         column_major, mask[2])
                       : FcBackward::formula(grads[0], input, weight, saved[2], activation, column_major,
                                             mask[2], grads[1]));
    return results;
  }
};

TensorPair fc_autograd(const Tensor& input, const Tensor& weight, const MaybeTensor& bias, int64_t activation,
                       bool saves) {
  if (!needs_autograd(input, weight, bias)) return fc_below_autograd(input, weight, bias, activation, saves);
  const variable_list results = Differentiable<FcPasses>::record(input, weight, bias, activation);
  return {results[0], results.size() > 1 ? results[1] : allocate_if(false, input, {}, input.scalar_type())};
}

// Paddle's bias may be [1, N].
MaybeTensor as_vector(const MaybeTensor& bias) {
  return present(bias) && bias->dim() == 2 && bias->sym_size(0) == 1 ? bias->squeeze(0) : bias;
}

// Checks all but the weight's shape, which depends on its layout, and runs the call.
Tensor run_fc(const Checks& check, const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
              Activation activation) {
  check.dense_floating("input", input);
  check.dense_on_device("weight", weight, input);
  check.dtype("weight", weight, input.scalar_type());
  if (present(bias)) check.operand("bias", *bias, input, {weight.sym_size(0)});
  if (!suits_kernels(input, weight, bias) || needs_torchs_matmul(input.scalar_type()))
    return call_formula<Tensor>("linear", input, weight, bias, name_of(activation));
  if (!needs_autograd(input, weight, bias))
    return std::get<0>(fc_below_autograd(input, weight, bias, int64_t(activation), false));
  return Differentiable<FcPasses>::record(as_torch_saves_it(input), weight, bias, int64_t(activation))[0];
}

}  // namespace

TensorTriple fc_gradients(const Tensor& grad_output, const MaybeTensor& input, const MaybeTensor& weight,
                          const MaybeTensor& saved, Activation activation, bool column_major, bool wants_bias,
                          const Tensor& grad_input_so_far) {
  const at::ScalarType dtype = grad_output.scalar_type();
  const c10::SymInt n = grad_output.sym_size(-1);
  const c10::SymInt k = present(input) ? input->sym_size(-1) : present(weight) ? weight->sym_size(1) : 0;
  Tensor grad_input = grad_input_so_far.defined()
                          ? grad_input_so_far
                          : allocate_if(present(weight), grad_output, with_last_size(grad_output, k), dtype);
  Tensor grad_bias = allocate_if(wants_bias, grad_output, {n}, dtype);
  Tensor grad_weight = present(input) && column_major
                           ? debug::poisoned(at::empty_strided_symint({n, k}, {1, n}, grad_output.options()))
                           : allocate_if(present(input), grad_output, {n, k}, dtype);
  on_gpu(grad_output, [&](Context& context) {
    const int64_t rows = c10::multiply_integers(grad_output.sizes().slice(0, grad_output.dim() - 1));
    const Checks check{"linear's backward pass"};
    check.holds("input", input, grad_output, dtype, rows * k.expect_int());
    check.holds("weight", weight, grad_output, dtype, n.expect_int() * k.expect_int());
    check.holds("the output", saved, grad_output, dtype, grad_output.numel());
    if (present(weight)) check.shape("weight", *weight, {n, k});
    if (present(weight))
      check.holds("the input's gradient", grad_input, grad_output, dtype, rows * k.expect_int());

    MatrixOperand x(input.value_or(Tensor())), w(weight.value_or(Tensor()));
    x.matrix.rows = rows;
    x.matrix.columns = w.matrix.columns = k.expect_int();
    w.matrix.rows = n.expect_int();
    kernels().fc_backward(context,
                          {{x.matrix, w.matrix.t(), dtype_of(grad_output), activation, matmul_allows_tf32()},
                           data(aligned(grad_output)),
                           data(aligned(saved)),
                           mutable_data(grad_input),
                           mutable_data(grad_weight),
                           mutable_data(grad_bias),
                           !column_major,
                           grad_input_so_far.defined()});
  });
  return {grad_input, grad_weight, grad_bias};
}

Tensor linear(const Tensor& input, const Tensor& weight, const MaybeTensor& given_bias, MaybeName name) {
  const Checks check{"linear"};
  const Activation activation = activation_named(check, name);
  const MaybeTensor bias = as_vector(given_bias);
  if (is_for_torchs_linear(input, weight, bias))
    return call_formula<Tensor>("linear", input, weight, bias, name);
  TORCH_CHECK(input.dim() > 0, "linear: input must have at least 1 dimension, but has none");
  check.features("weight", weight, input);
  return run_fc(check, autocast_down(input), autocast_down(weight), autocast_down(bias), activation);
}

Tensor fc(const Tensor& input, const Tensor& weight, const MaybeTensor& bias, MaybeName activation,
          int64_t in_num_col_dims, bool padding_weights) {
  constexpr int kPadding = 4;
  const Checks check{"fc"};
  TORCH_CHECK(in_num_col_dims >= 1 && in_num_col_dims < input.dim(), "fc: in_num_col_dims must be in [1, ",
              input.dim() - 1, "] for an input of shape ", input.sym_sizes(), ", but is ", in_num_col_dims);
  const Tensor rows = autocast_down(input).flatten(in_num_col_dims);
  const int padding = padding_weights ? kPadding : 0;
  check.rank("weight", weight, 2);
  const c10::SymInt k = rows.sym_size(-1), n = weight.sym_size(1).max(padding) - padding;
  check.shape("weight", weight, {k + padding, n + padding});
  Tensor used = autocast_down(weight);
  if (padding_weights) used = used.narrow_symint(0, 0, k).narrow_symint(1, 0, n);
  return run_fc(check, rows, used.t(), as_vector(autocast_down(bias)), activation_named(check, activation));
}

TORCH_LIBRARY_FRAGMENT(paddle_ops, library) {
  define_public<linear>(library, "linear",
                        "(Tensor input, Tensor weight, Tensor? bias=None, str? activation=None) -> Tensor");
  define_public<fc>(library, "fc",
                    "(Tensor input, Tensor weight, Tensor? bias=None, str? activation=None, "
                    "int in_num_col_dims=1, bool padding_weights=False) -> Tensor");
  FcForward::define(
      library, "_fc_forward",
      "(Tensor input, Tensor weight, Tensor? bias, int activation, bool keep) -> (Tensor, Tensor)",
      fc_autograd);
  FcBackward::define(library, "_fc_backward",
                     "(Tensor grad_output, Tensor? input, Tensor? weight, Tensor? saved, int activation, "
                     "bool column_major, bool wants_bias) -> (Tensor, Tensor, Tensor)");
}

}  // namespace paddle_ops::binding
