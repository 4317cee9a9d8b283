#include <ATen/ops/empty_like.h>

#include <numeric>

#include "binding/common/context.h"
#include "binding/common/debug.h"
#include "binding/common/memory_order.h"
#include "binding/common/operators.h"

namespace paddle_ops::binding {
namespace {

cast::Layout layout_of(const Tensor& input, const Tensor& output) {
  c10::DimVector order(input.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int64_t axis) { return output.stride(axis); });
  cast::Layout layout;
  for (int64_t axis : order) layout.append(input.size(axis), input.stride(axis));
  return layout;
}

bool torch_saturates_e4m3() { return !c10::Float8_e4m3fn(1000.f).isnan(); }

Tensor cast_kernel(const Tensor& input, at::ScalarType dtype) {
  // The result is dense, in the input's order of axes.
  Tensor output = debug::poisoned(at::empty_like(input, input.options().dtype(dtype)));
  convert_elements(input, output);
  return output;
}

using Cast = PrivateOperator<cast_kernel>;

struct CastPasses {
  static variable_list forward(AutogradContext* context, const Tensor& input, at::ScalarType dtype) {
    context->saved_data["dtype"] = input.scalar_type();
    return {Cast::call_below_autograd(input, dtype)};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {binding::cast(grads[0], context->saved_data["dtype"].toScalarType()), {}};
  }
};

Tensor cast_autograd(const Tensor& input, at::ScalarType dtype) {
  if (at::isFloatingType(dtype) && needs_autograd(input))
    return Differentiable<CastPasses>::record(input, dtype)[0];
  return Cast::call_below_autograd(input, dtype);
}

}  // namespace

void convert_elements(const Tensor& input, const Tensor& output) {
  on_gpu(input, [&](Context& context) {
    if (input.numel() == 0) return;
    const cast::Params params{data(input),      mutable_data(output), dtype_of(input),
                              dtype_of(output), input.numel(),        torch_saturates_e4m3()};
    kernels().cast(context, params, layout_of(input, output));
  });
}

Tensor cast(const Tensor& input, at::ScalarType dtype) {
  if (input.scalar_type() == dtype) return input;
  const bool covered = dtype_of(input.scalar_type()) && dtype_of(dtype);
  return covered && suits_kernels(input) ? Cast::call(input, dtype) : input.to(dtype);
}

TORCH_LIBRARY_FRAGMENT(paddle_ops, library) {
  define_public<cast>(library, "cast", "(Tensor(a) input, ScalarType dtype) -> Tensor(a)");
  Cast::define(library, "_cast", "(Tensor input, ScalarType dtype) -> Tensor", cast_autograd);
}

}  // namespace paddle_ops::binding
