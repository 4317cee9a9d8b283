#include "binding/common/context.h"

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/env.h>

#include "binding/common/debug.h"
#include "binding/common/torch_internals.h"

namespace paddle_ops::binding {

// NVIDIA's libraries obey this variable whatever torch asks of them.
static bool is_tf32_forbidden() {
  static const bool forbidden = c10::utils::get_env("NVIDIA_TF32_OVERRIDE") == "0";
  return forbidden;
}

bool wants_batch_invariance() { return at::globalContext().deterministicAlgorithms(); }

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

namespace {

class TorchContext final : public Context {
 public:
  explicit TorchContext(c10::Device where) : guard_(where) {
    stream = internals::current_stream(where);
    device = debug::limited(kernels().device_limits(stream));
    if (has_process_group()) device.leave_room_for_collectives();
    plan_rank = debug::plan_rank;
    spreads_large_clusters = debug::spreads_large_clusters;
  }

  // The allocator reuses memory in stream order, so it can be freed while kernels are still queued.
  void* scratch(size_t bytes) override {
    void* data = scratch_.emplace_back(internals::allocate_on_current_gpu(bytes)).get();
    if (debug::poisons) kernels().fill_bytes(*this, data, bytes, debug::kPoison);
    return data;
  }

  cublasLtContext* blas() override {
#ifdef PADDLE_OPS_WITH_CUDA
    if (!debug::skips_gemms) return internals::current_blas_handle();
#endif
    return nullptr;
  }

  void launched(const char* name, const void* kernel, const LaunchShape& shape) override {
    if (!debug::is_recording()) return;
    const KernelFacts facts = kernel ? kernels().inspect(kernel) : KernelFacts{};
    debug::record({name, shape, facts.symbol, facts.static_shared_bytes});
  }

 private:
  size_t scratch_count() const override { return scratch_.size(); }
  void keep_scratch(size_t count) override { scratch_.resize(count); }

  c10::DeviceGuard guard_;
  c10::SmallVector<c10::DataPtr, 4> scratch_;
};

}  // namespace

void run_with_context(c10::Device device, c10::function_ref<void(Context&)> body) {
  TorchContext context(device);
  body(context);
}

bool is_capturing(c10::Device device) {
  if (!device.is_cuda()) return false;
  const c10::DeviceGuard guard(device);
  return kernels().is_capturing(internals::current_stream(device));
}

}  // namespace paddle_ops::binding
