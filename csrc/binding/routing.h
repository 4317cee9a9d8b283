// Who computes a call: our kernels when they can, and torch otherwise.
#pragma once

#include <ATen/core/grad_mode.h>

#include <functional>

#include "binding/arguments.h"
#include "binding/torch_internals.h"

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
bool is_beyond_kernels(const Tensor& tensor);
bool is_plain_cpu(const Tensor& tensor);

}  // namespace detail

using internals::has_dispatch_mode;
using internals::is_tracing;

// Fake and functional tensors stand for plain ones, except to the ONNX exporter. Other subclasses, such as
// DTensor, know only torch's operators.
bool is_foreign_subclass(const Tensor& tensor);

// Under saved-tensor hooks, as in a checkpoint, a pass may be run again where other modes are active. Both
// runs must save the same tensors, so there no mode may change the route.
inline bool may_be_recomputed() { return internals::has_saved_tensor_hooks(); }

// Whether anybody who expects torch's own operators is watching.
inline bool is_watched() { return is_tracing() || (has_dispatch_mode() && !may_be_recomputed()); }

// Under torch.func, or in forward-mode AD.
template <class... Tensors>
bool is_transformed(const Tensors&... tensors) {
  return (detail::any(tensors, detail::is_transformed) || ...);
}

// Real, dense and on the CPU, with no subclass and no transform.
template <class... Tensors>
bool is_plain_cpu(const Tensors&... tensors) {
  return !(detail::any(tensors, std::not_fn(detail::is_plain_cpu)) || ...);
}

// The one rule: plain dense tensors on a GPU, and nobody watching. Meta and fake tensors stand for those.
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

// A backward pass that is itself being differentiated runs the reference.
template <class... Tensors>
bool backward_suits_kernels(const Tensors&... grads) {
  return !at::GradMode::is_enabled() && suits_kernels(grads...);
}

// Tangents count, so that autograd refuses them instead of their being dropped.
template <class... Tensors>
bool needs_autograd(const Tensors&... tensors) {
  const auto test = [](const Tensor& tensor) {
    return (tensor.requires_grad() && at::GradMode::is_enabled()) || internals::has_tangent(tensor);
  };
  return (detail::any(tensors, test) || ...);
}

// What `call` returns, or nothing if it refuses its arguments.
template <class Result, class Call>
std::optional<Result> unless_refused(Call call) {
  try {
    return call();
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

// The result of a call to torch, or nothing if torch refuses it. The caller then goes on to its own checks,
// which name the argument at fault, or else to the reference.
template <class Call, class... Tensors>
MaybeTensor try_torch(Call call, const Tensor& input, const Tensors&... operands) {
  // Beside a meta tensor, some of torch's operators compute nothing instead of refusing.
  [[maybe_unused]] const auto is_elsewhere = [&](const Tensor& operand) {
    return operand.is_meta() != input.is_meta();
  };
  if ((detail::any(operands, is_elsewhere) || ...)) return std::nullopt;
  // A trace does not survive an error, and our checks cannot describe a nested tensor.
  if (is_tracing() || input.is_nested()) return call();
  return unless_refused<Tensor>(call);
}

}  // namespace paddle_ops::binding
