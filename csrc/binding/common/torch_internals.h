// What torch keeps private in C++. Only this file and snapshot.cpp use any of it, and
// tests/interop/test_internals.py has a test for each function.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/TracerMode.h>
#include <ATen/cuda/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_unsafe_view.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "api/context.h"

// From ATen/cuda/CUDAContextLight.h, which cannot be included without a CUDA toolkit.
namespace at::cuda {
TORCH_CUDA_CPP_API cublasLtContext* getCurrentCUDABlasLtHandle();
}

namespace paddle_ops::internals {

// ---- CUDA, without its headers.

inline CUstream_st* current_stream(c10::Device device) {
  const auto* cuda = c10::impl::getDeviceGuardImpl(c10::kCUDA);
  return static_cast<CUstream_st*>(cuda->getStreamNativeHandle(cuda->getStream(device)));
}

inline c10::DataPtr allocate_on_current_gpu(size_t bytes) {
  return at::detail::getCUDAHooks().getCUDADeviceAllocator()->allocate(bytes);
}

// The next two functions link only beside a CUDA build of torch.
inline cublasLtContext* current_blas_handle() { return at::cuda::getCurrentCUDABlasLtHandle(); }

// Allocates without a trip through the dispatcher.
inline at::Tensor empty_on_gpu(at::IntArrayRef sizes, at::ScalarType dtype, c10::Device device) {
  return at::detail::empty_cuda(sizes, dtype, device, std::nullopt);
}

// ---- Tensors.

// False for a subclass, and for a fake tensor, whether Python or C++ made it.
inline bool is_real(const at::Tensor& tensor) {
  return !tensor.key_set().has_any(c10::DispatchKeySet({c10::DispatchKey::Python, c10::DispatchKey::Fake}));
}

// An empty tensor, made without the allocator and its device queries.
inline at::Tensor no_elements_on_gpu(at::ScalarType dtype, c10::Device device) {
  c10::Storage nothing(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, device));
  return at::detail::make_tensor<c10::TensorImpl>(
      std::move(nothing), c10::DispatchKeySet(c10::DispatchKey::CUDA), c10::scalarTypeToTypeMeta(dtype));
}

// The next three functions are for a fresh, contiguous result that nobody else holds, so autograd need not
// know.
inline void replace_storage(const at::Tensor& tensor, const c10::Storage& storage) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
}

inline void reshape_in_place(const at::Tensor& tensor, at::IntArrayRef sizes) {
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
}

inline at::Tensor untracked_view(const at::Tensor& tensor, c10::SymIntArrayRef sizes) {
  return at::_unsafe_view_symint(tensor, sizes);
}

// ---- Who is watching.

// Whether torch.jit.trace is recording, or the ONNX exporter that is built on it.
inline bool is_tracing() { return at::tracer::impl::is_dispatch_enabled(); }

// Whether `make_fx` is recording, which it can do on real tensors too.
inline bool is_making_graph() {
  return c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::PROXY).has_value();
}

// Whether a user's TorchDispatchMode is active. Those of torch.compile and torch.export do not count.
inline bool has_dispatch_mode() {
  return c10::impl::TorchDispatchModeTLS::any_modes_set(/*skip_infra_modes=*/true);
}

inline bool has_saved_tensor_hooks() { return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty(); }

inline bool has_tangent(const at::Tensor& tensor) { return tensor._fw_grad(/*level=*/0).defined(); }

inline bool is_under_torch_func(const at::Tensor& tensor) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kWrappers({FuncTorchBatched, FuncTorchGradWrapper, Batched});
  return tensor.key_set().has_any(kWrappers) ||
         c10::impl::tls_is_dispatch_key_included(FuncTorchDynamicLayerFrontMode);
}

inline c10::impl::ExcludeDispatchKeyGuard without_autocast() { return {c10::autocast_dispatch_keyset}; }

// The keys that lead past a CUDA kernel of ours to a composite operator's own, or to the one that a compiler
// has given it in Python. With any other key among them, a compiler's dispatcher would come back to ours.
inline c10::DispatchKeySet keys_of_composite() {
  constexpr auto kCompiler = c10::DispatchKey::PythonDispatcher;
  constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::AutogradMeta);
  return c10::impl::tls_is_dispatch_key_included(kCompiler) ? kKeys.add(kCompiler) : kKeys;
}

// ---- Autograd.

inline bool backward_retains_graph() { return torch::autograd::get_current_graph_task_keep_graph(); }

// Autograd then refuses to unpack the tensor from where it was saved.
inline void mark_overwritten(const at::Tensor& tensor) { torch::autograd::impl::bump_version(tensor); }

// Empties the list that `Function::forward` gave to `save_for_backward`, if it made this result.
template <class Function>
void drop_tensors_to_save(const at::Tensor& result) {
  if (auto* node = dynamic_cast<torch::autograd::CppNode<Function>*>(result.grad_fn().get()))
    node->ctx_.save_for_backward({});
}

}  // namespace paddle_ops::internals
