#include "torch/context.h"

#include <ATen/Context.h>

#ifdef PADDLE_OPS_WITH_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#endif

#include "torch/debug.h"

namespace paddle_ops::ops {

bool matmul_allows_tf32() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

bool rnn_allows_tf32() { return at::globalContext().allowTF32CuDNN(at::Float32Op::RNN); }

#ifdef PADDLE_OPS_WITH_CUDA
namespace {

class TorchContext final : public Context {
 public:
  explicit TorchContext(c10::Device where) : guard_(where) {
    device = debug::limited(device_limits(where.index()));
    plan_rank = debug::plan_rank;
    stream = c10::cuda::getCurrentCUDAStream(where.index());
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
    if (kernel) C10_CUDA_CHECK(cudaFuncGetName(&symbol, kernel));
    debug::record({name, shape, symbol});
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
#endif

}  // namespace paddle_ops::ops
