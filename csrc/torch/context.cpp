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
    device = device_limits(where.index());
    device.capability = std::min(device.capability, debug::capability_limit.load());
    plan_rank = debug::plan_rank;
    stream = c10::cuda::getCurrentCUDAStream(where.index());
  }

  // The allocator reuses memory in stream order, so it can be freed while kernels are still queued.
  void* scratch(size_t bytes) override {
    return scratch_.emplace_back(c10::cuda::CUDACachingAllocator::get()->allocate(bytes)).get();
  }

  cublasLtContext* blas() override { return at::cuda::getCurrentCUDABlasLtHandle(); }

  void launched(const char* kernel, const LaunchShape& shape) override { debug::record({kernel, shape}); }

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
