#include "torch/context.h"

#include <ATen/Context.h>
#include <c10/util/env.h>

#ifdef PADDLE_OPS_WITH_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#endif

#include "torch/debug.h"

namespace paddle_ops::ops {

// NVIDIA's libraries obey this variable whatever torch asks of them.
static bool is_tf32_forbidden() {
  static const bool forbidden = c10::utils::get_env("NVIDIA_TF32_OVERRIDE") == "0";
  return forbidden;
}

bool matmul_allows_tf32() {
  return !is_tf32_forbidden() &&
         at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
             at::Float32Precision::TF32;
}

bool rnn_allows_tf32() {
  // Without cuDNN, torch's recurrent layers are made of its matmuls.
  if (!at::globalContext().userEnabledCuDNN()) return matmul_allows_tf32();
  return !is_tf32_forbidden() && at::globalContext().allowTF32CuDNN(at::Float32Op::RNN);
}

#ifdef PADDLE_OPS_WITH_CUDA
namespace {

class TorchContext final : public Context {
 public:
  explicit TorchContext(c10::Device where) : guard_(where) {
    stream = c10::cuda::getCurrentCUDAStream(where.index());
    device = debug::limited(device_limits(stream));
    plan_rank = debug::plan_rank;
  }

  // The allocator reuses memory in stream order, so it can be freed while kernels are still queued.
  void* scratch(size_t bytes) override {
    void* data = scratch_.emplace_back(c10::cuda::CUDACachingAllocator::get()->allocate(bytes)).get();
    if (debug::poisons) C10_CUDA_CHECK(cudaMemsetAsync(data, debug::kPoison, bytes, stream));
    return data;
  }

  cublasLtContext* blas() override {
    return debug::skips_gemms ? nullptr : at::cuda::getCurrentCUDABlasLtHandle();
  }

  void launched(const char* name, const void* kernel, const LaunchShape& shape) override {
    if (!debug::is_recording()) return;
    const char* symbol = nullptr;
    cudaFuncAttributes attributes{};
    if (kernel) {
      C10_CUDA_CHECK(cudaFuncGetName(&symbol, kernel));
      C10_CUDA_CHECK(cudaFuncGetAttributes(&attributes, kernel));
    }
    debug::record({name, shape, symbol, attributes.sharedSizeBytes});
  }

 private:
  size_t scratch_count() const override { return scratch_.size(); }
  void keep_scratch(size_t count) override { scratch_.resize(count); }

  c10::cuda::CUDAGuard guard_;
  c10::SmallVector<c10::DataPtr, 4> scratch_;
};

}  // namespace

void run_with_context(c10::Device device, c10::function_ref<void(Context&)> body) {
  TorchContext context(device);
  body(context);
}

bool is_capturing(c10::Device device) {
  return device.is_cuda() &&
         c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}
#else
bool is_capturing(c10::Device) { return false; }
#endif

}  // namespace paddle_ops::ops
