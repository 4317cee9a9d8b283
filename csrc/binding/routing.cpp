#include "binding/routing.h"

#include <torch/csrc/utils/pybind.h>

namespace paddle_ops::binding {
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
  return !py::module_::import("paddle_ops._torch_internals").attr("is_stand_in")(tensor).cast<bool>() ||
         py::module_::import("torch.onnx").attr("is_in_onnx_export")().cast<bool>();
}

bool detail::is_transformed(const Tensor& tensor) {
  return internals::is_under_torch_func(tensor) || internals::has_tangent(tensor);
}

bool detail::is_beyond_kernels(const Tensor& tensor) {
  return !(tensor.is_cuda() || tensor.is_meta()) || !is_dense(tensor) || is_transformed(tensor) ||
         is_foreign_subclass(tensor);
}

bool detail::is_plain_cpu(const Tensor& tensor) {
  return tensor.is_cpu() && is_dense(tensor) && !is_transformed(tensor) &&
         !tensor.key_set().has(c10::DispatchKey::Python);
}

}  // namespace paddle_ops::binding
