#include "binding/common/routing.h"

#include <ATen/Context.h>

#include "binding/common/debug.h"

namespace paddle_ops::binding {
namespace {

// Newer versions of torch have no named tensors, and older ones no emulated float32.
bool has_names(const auto& tensor) {
  if constexpr (requires { tensor.has_names(); }) return tensor.has_names();
  return false;
}

template <class Precision>
bool is_emulated(Precision precision) {
  if constexpr (requires { Precision::BF16X9; }) return precision == Precision::BF16X9;
  return false;
}

}  // namespace

bool detail::is_transformed(const Tensor& tensor) {
  return internals::is_under_torch_func(tensor) || internals::has_tangent(tensor);
}

bool detail::is_opaque(const Tensor& tensor) {
  return !(tensor.is_cuda() || tensor.is_cpu() || tensor.is_meta()) || tensor.is_nested() ||
         tensor.is_complex() || is_foreign_subclass(tensor);
}

bool detail::is_beyond_kernels(const Tensor& tensor) {
  const bool has_kernels =
      tensor.is_cuda() || tensor.is_meta() || (tensor.is_cpu() && debug::has_cpu_kernels);
  return !has_kernels || tensor.layout() != at::kStrided || tensor.is_nested() || has_names(tensor) ||
         is_transformed(tensor) || is_foreign_subclass(tensor);
}

bool needs_torchs_matmul(at::ScalarType dtype) {
  constexpr auto kNoSplit = at::CuBLASReductionOption::DisallowReducedPrecisionDisallowSplitK;
  const at::Context& settings = at::globalContext();
  if (dtype == at::kHalf)
    return settings.allowFP16AccumulationCuBLAS() || settings.allowFP16ReductionCuBLAS() == kNoSplit;
  if (dtype == at::kBFloat16) return settings.allowBF16ReductionCuBLAS() == kNoSplit;
  return dtype == at::kFloat &&
         is_emulated(settings.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL));
}

}  // namespace paddle_ops::binding
