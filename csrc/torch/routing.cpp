#include "torch/routing.h"

#include <ATen/SavedTensorHooks.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/utils/pybind.h>

namespace paddle_ops::ops {
namespace {

// Newer versions of torch have no named tensors.
bool has_names(const auto& tensor) {
  if constexpr (requires { tensor.has_names(); }) return tensor.has_names();
  return false;
}

bool is_dense(const Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && !has_names(tensor);
}

}  // namespace

bool is_foreign_subclass(const Tensor& tensor) {
  if (!tensor.key_set().has(c10::DispatchKey::Python)) return false;
  const py::gil_scoped_acquire gil;
  const auto is = [&](const char* module, const char* name) {
    return py::isinstance(py::cast(tensor), py::module_::import(module).attr(name));
  };
  const bool stands_in = is("torch._subclasses.fake_tensor", "FakeTensor") ||
                         is("torch._subclasses.functional_tensor", "FunctionalTensor");
  return !stands_in || py::module_::import("torch.onnx").attr("is_in_onnx_export")().cast<bool>();
}

bool has_dispatch_mode() { return c10::impl::TorchDispatchModeTLS::any_modes_set(/*skip_infra_modes=*/true); }

bool may_be_recomputed() { return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty(); }

bool detail::has_tangent(const Tensor& tensor) { return tensor._fw_grad(/*level=*/0).defined(); }

bool detail::is_transformed(const Tensor& tensor) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kWrappers({FuncTorchBatched, FuncTorchGradWrapper, Batched});
  return tensor.key_set().has_any(kWrappers) || has_tangent(tensor) ||
         c10::impl::tls_is_dispatch_key_included(FuncTorchDynamicLayerFrontMode);
}

bool detail::is_beyond_kernels(const Tensor& tensor) {
  return !(tensor.is_cuda() || tensor.is_meta()) || !is_dense(tensor) || is_transformed(tensor) ||
         is_foreign_subclass(tensor);
}

bool detail::is_plain_cpu(const Tensor& tensor) {
  return tensor.is_cpu() && is_dense(tensor) && !is_transformed(tensor) &&
         !tensor.key_set().has(c10::DispatchKey::Python);
}

}  // namespace paddle_ops::ops
