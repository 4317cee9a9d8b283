// Registering operators, calling them through torch's dispatcher, and reaching the Python reference.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "torch/arguments.h"

namespace paddle_ops::ops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

c10::OperatorHandle find_operator(const std::string& name);

// Registers a public operator, which is made of other operators.
template <auto kFunction>
void define_public(torch::Library& library, const char* name, const char* signature) {
  library.def((std::string(name) + signature).c_str(), {at::Tag::pt2_compliant_tag});
  for (auto key :
       {c10::DispatchKey::CompositeImplicitAutograd, c10::DispatchKey::FuncTorchBatchedDecomposition}) {
    library.impl(name, torch::dispatch(key, kFunction));
  }
}

// A private operator. Its kernel is also its fake kernel: it allocates the results, and fills them only on
// a GPU. It trusts the public operator's checks.
template <auto kKernel>
class Primitive {
 public:
  using Signature = std::remove_pointer_t<decltype(kKernel)>;

  static void define(torch::Library& library, const char* name, const char* signature,
                     Signature* autograd = nullptr, c10::DispatchKey backend = c10::DispatchKey::CUDA) {
    name_ = name;
    library.def((std::string(name) + signature).c_str(), {at::Tag::pt2_compliant_tag});
    library.impl(name, torch::dispatch(backend, kKernel));
    library.impl(name, torch::dispatch(c10::DispatchKey::Meta, kKernel));
    if (autograd) library.impl(name, torch::dispatch(c10::DispatchKey::Autograd, autograd));
  }

  template <class... Arguments>
  static auto call(Arguments&&... arguments) {
    return handle().call(std::forward<Arguments>(arguments)...);
  }

  template <class... Arguments>
  static auto call_below_autograd(Arguments&&... arguments) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return call(std::forward<Arguments>(arguments)...);
  }

 private:
  static const c10::TypedOperatorHandle<Signature>& handle() {
    static const auto handle = find_operator(name_).template typed<Signature>();
    return handle;
  }

  static inline const char* name_ = nullptr;
};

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

bool has_tangent(const Tensor& tensor);
bool is_beyond_kernels(const Tensor& tensor);

}  // namespace detail

// True off the GPU, under torch.func, and in forward-mode AD.
template <class... Tensors>
bool needs_reference(const Tensors&... tensors) {
  return (detail::any(tensors, detail::is_beyond_kernels) || ...);
}

// A backward pass that is itself being differentiated runs the reference too.
template <class... Tensors>
bool backward_needs_reference(const Tensors&... grads) {
  return at::GradMode::is_enabled() || needs_reference(grads...);
}

// Tangents count, so that autograd refuses them instead of their being dropped.
template <class... Tensors>
bool needs_autograd(const Tensors&... tensors) {
  const auto test = [](const Tensor& tensor) {
    return (tensor.requires_grad() && at::GradMode::is_enabled()) || detail::has_tangent(tensor);
  };
  return (detail::any(tensors, test) || ...);
}

// Calls the function of this name in paddle_ops/_reference.py.
variable_list call_reference(const char* name, torch::jit::Stack arguments);

// The gradients of `inputs` through `reference`, which are differentiable if grad mode is on.
variable_list differentiate(const variable_list& inputs, const variable_list& grad_outputs,
                            const std::function<variable_list(const variable_list&)>& reference);

// Which of a Function's leading tensor arguments need a gradient. Autograd numbers only those present.
template <size_t kCount>
std::array<bool, kCount> needed_gradients(AutogradContext* context, std::array<bool, kCount> is_present) {
  size_t edge = 0;
  for (bool& needed : is_present) needed = needed && context->needs_input_grad(edge++);
  return is_present;
}

}  // namespace paddle_ops::ops
