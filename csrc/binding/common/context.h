// Lends kernels torch's stream, allocator and cuBLAS handle.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <functional>

#include "binding/common/core.h"

namespace paddle_ops::binding {

// Whether torch.distributed has a process group, whose collectives may hold some SMs. Python sets this test.
inline std::function<bool()> has_process_group = [] { return false; };

void run_with_context(c10::Device device, c10::function_ref<void(Context&)> body);

// Runs `body(context)` on the tensor's GPU and current stream. A meta tensor has nothing to compute.
template <class Body>
void on_gpu(const at::Tensor& tensor, Body&& body) {
  if (tensor.is_cuda()) run_with_context(tensor.device(), body);
}

// Whether work for this device goes into a CUDA graph.
bool is_capturing(c10::Device device);

// Whether torch's own operator would use TF32.
bool matmul_allows_tf32();
bool rnn_allows_tf32();

// Whether softmax and the norms must give a row the same bits in any batch.
bool wants_batch_invariance();

}  // namespace paddle_ops::binding
