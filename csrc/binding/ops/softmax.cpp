#include "binding/common/operators.h"
#include "binding/ops/softmax_kernels.h"

namespace paddle_ops::binding {
namespace {

using SoftmaxForward = PrivateOperator<softmax_kernel>;
using SoftmaxBackward = PrivateOperator<softmax_grad_kernel>;

struct SoftmaxPasses {
  static variable_list forward(AutogradContext* context, const Tensor& input, int64_t dim, bool log,
                               at::ScalarType dtype) {
    Tensor output = SoftmaxForward::call_below_autograd(input, dim, log, dtype);
    context->save_for_backward({output});
    context->saved_data["options"] = std::tuple(dim, log, input.scalar_type());
    return {output};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Tensor output = context->get_saved_variables()[0];
    const auto [dim, log, dtype] =
        context->saved_data["options"].to<std::tuple<int64_t, bool, at::ScalarType>>();
    const bool runs_kernel = backward_suits_kernels(grads[0], output);
    return {SoftmaxBackward::kernel_or_formula(runs_kernel, grads[0], output, dim, log, dtype), {}, {}, {}};
  }
};

Tensor softmax_autograd(const Tensor& input, int64_t dim, bool log, at::ScalarType dtype) {
  if (needs_autograd(input)) return Differentiable<SoftmaxPasses>::record(input, dim, log, dtype)[0];
  return SoftmaxForward::call_below_autograd(input, dim, log, dtype);
}

Tensor normalize(const Tensor& input, int64_t dim, std::optional<at::ScalarType> asked, bool log) {
  const Checks check{log ? "log_softmax" : "softmax"};
  if (is_opaque(input)) return call_formula<Tensor>(check.op, input, dim, asked);
  const int64_t axis = check.axis("dim", dim, std::max<int64_t>(input.dim(), 1));
  const at::ScalarType dtype = asked.value_or(autocasts_to_float(input) ? at::kFloat : input.scalar_type());
  check.dense("input", input);
  check.floating(asked ? "input, cast to dtype," : "input", dtype);
  if (!suits_kernels(input)) return call_formula<Tensor>(check.op, input, dim, asked);
  const bool kernel_widens = dtype == at::kFloat && is_half_precision(input.scalar_type());
  return SoftmaxForward::call(kernel_widens ? input : binding::cast(input, dtype), axis, log, dtype);
}

}  // namespace

Tensor softmax(const Tensor& input, int64_t dim, std::optional<at::ScalarType> dtype) {
  return normalize(input, dim, dtype, false);
}

Tensor log_softmax(const Tensor& input, int64_t dim, std::optional<at::ScalarType> dtype) {
  return normalize(input, dim, dtype, true);
}

TORCH_LIBRARY_FRAGMENT(paddle_ops, library) {
  const char* signature = "(Tensor input, int dim=-1, ScalarType? dtype=None) -> Tensor";
  define_public<softmax>(library, "softmax", signature);
  define_public<log_softmax>(library, "log_softmax", signature);
  SoftmaxForward::define(library, "_softmax_forward",
                         "(Tensor input, int dim, bool log, ScalarType dtype) -> Tensor", softmax_autograd);
  SoftmaxBackward::define(
      library, "_softmax_backward",
      "(Tensor grad_output, Tensor output, int dim, bool log, ScalarType input_dtype) -> Tensor");
}

}  // namespace paddle_ops::binding
