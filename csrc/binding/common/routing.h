// Who computes a call: our kernels when they can, and otherwise the op's formula in plain torch.
#pragma once

#include <ATen/core/grad_mode.h>

#include <functional>

#include "binding/common/arguments.h"
#include "binding/common/torch_internals.h"

namespace paddle_ops::binding {

namespace detail {

template <class Test>
bool any(const Tensor& tensor, Test test) {
  return tensor.defined() && test(tensor);
}

template <class Test>
bool any(const MaybeTensor& tensor, Test test) {
  return tensor && any(*tensor, test);
}

template <class Test>
bool any(at::TensorList tensors, Test test) {
  return std::ranges::any_of(tensors, [&](const Tensor& tensor) { return any(tensor, test); });
}

bool is_transformed(const Tensor& tensor);
bool is_opaque(const Tensor& tensor);
bool is_beyond_kernels(const Tensor& tensor);

}  // namespace detail

using internals::has_dispatch_mode;
using internals::is_tracing;

// A compiler's fake and functional tensors stand for plain ones, except to the ONNX exporter. Other
// subclasses, such as DTensor, know only torch's operators. Python sets this test on import.
inline std::function<bool(const Tensor&)> stands_for_plain_tensor;
inline bool is_foreign_subclass(const Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python) && !stands_for_plain_tensor(tensor);
}

// Under saved-tensor hooks, as in a checkpoint, a pass may be run again where other modes are active. Both
// runs must save the same tensors, so there no mode may change the route.
inline bool may_be_recomputed() { return internals::has_saved_tensor_hooks(); }

// Whether a tracer or a dispatch mode must see torch's own operators.
inline bool is_watched() { return is_tracing() || (has_dispatch_mode() && !may_be_recomputed()); }

// Whether the call is under torch.func, or in forward-mode AD.
template <class... Tensors>
bool is_transformed(const Tensors&... tensors) {
  return (detail::any(tensors, detail::is_transformed) || ...);
}

// Whether only torch can tell if a call is valid: it has a nested or complex tensor, a subclass or another
// device. Our checks, which name the argument at fault, apply to all other calls.
template <class... Tensors>
bool is_opaque(const Tensors&... tensors) {
  return (detail::any(tensors, detail::is_opaque) || ...);
}

// The one rule: the kernels take plain dense tensors on a GPU, unless the call is watched. Meta and fake
// tensors stand for those.
template <class... Tensors>
bool suits_kernels(const Tensors&... tensors) {
  return !is_watched() && !(detail::any(tensors, detail::is_beyond_kernels) || ...);
}

// The rule for every op but cast, whose kernels take other types too.
template <class... Tensors>
bool suits_float_kernels(const Tensors&... tensors) {
  const auto has_other_type = [](const Tensor& tensor) { return !is_floating(tensor.scalar_type()); };
  return suits_kernels(tensors...) && !(detail::any(tensors, has_other_type) || ...);
}

// A backward pass that is itself being differentiated runs the formula.
template <class... Tensors>
bool backward_suits_kernels(const Tensors&... grads) {
  return !at::GradMode::is_enabled() && suits_kernels(grads...);
}

// Whether torch's settings ask for a kind of matmul that only torch has: sums in float16, no split of a
// sum, or float32 emulated in bfloat16.
bool needs_torchs_matmul(at::ScalarType dtype);

// Tangents count, so that autograd refuses them instead of their being dropped.
template <class... Tensors>
bool needs_autograd(const Tensors&... tensors) {
  const auto test = [](const Tensor& tensor) {
    return (tensor.requires_grad() && at::GradMode::is_enabled()) || internals::has_tangent(tensor);
  };
  return (detail::any(tensors, test) || ...);
}

}  // namespace paddle_ops::binding
