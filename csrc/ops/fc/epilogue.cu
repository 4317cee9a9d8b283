// What a cuBLAS GEMM leaves to do, in one vectorised pass each way. Nothing synchronises in the forward
// pass; the backward pass is a column sum that writes its addends out on the way.
#include "device/activation.cuh"
#include "ops/fc/kernels.h"
#include "ops/shared/column_sum.cuh"

namespace paddle_ops::fc {
namespace {

constexpr int kThreads = 256;
constexpr int kInFlight = 2;

template <class T, int kWidth = kPackWidth<T>>
__global__ void __launch_bounds__(kThreads)
    epilogue(const T* sums, T* output, int64_t count, Activation activation) {
  const int64_t first = (int64_t(blockIdx.x) * kThreads * kInFlight + threadIdx.x) * kWidth;
  await_previous_kernel();

  Pack<T, kWidth> loaded[kInFlight] = {};
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int64_t at = first + i * kThreads * kWidth;
    if (at + kWidth <= count) loaded[i] = load_pack<kWidth>(sums + at);
  }
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int64_t at = first + i * kThreads * kWidth;
    if (at + kWidth <= count) store_values(output + at, activate(activation, widen(loaded[i])));
  }

  const int64_t tail = count / kWidth * kWidth + threadIdx.x;
  if (blockIdx.x == 0 && tail < count)
    store_values(output + tail, activate(activation, load_values<1>(sums + tail)));
}

template <class T, int kWidth>
struct ActivationGradient {
  struct Loaded {
    Pack<T, kWidth> grad, saved;
  };

  const void *grad_output, *saved;
  void* grad_sums;
  Activation activation;

  __device__ Loaded load(int64_t at) const {
    return {load_pack<kWidth>(static_cast<const T*>(grad_output) + at),
            load_pack<kWidth>(static_cast<const T*>(saved) + at)};
  }

  __device__ Values<T, kWidth> addends(int64_t at, const Loaded& loaded) const {
    auto grad = widen(loaded.grad);
    const auto values = widen(loaded.saved);
    if (slope_needs_input(activation)) {
      const auto slope = slope_from_input(activation, values);
      for (int e = 0; e < kWidth; ++e) grad[e] *= slope[e];
    } else {
      for (int e = 0; e < kWidth; ++e) grad[e] = backward_from_output(activation, grad[e], values[e]);
    }
    store_values(static_cast<T*>(grad_sums) + at, grad);
    return grad;
  }
};

}  // namespace

void run_epilogue(Context& context, const ForwardParams& params) {
  const int64_t count = params.problem.rows() * params.problem.columns();
  with_float_type(params.problem.dtype, [&]<class T>() {
    const T* sums = static_cast<const T*>(params.preactivation ? params.preactivation : params.output);
    const LaunchShape shape{ceil_div(count, kThreads * kInFlight * kPackWidth<T>), kThreads};
    launch(context, "fc_epilogue", epilogue<T>, shape, sums, static_cast<T*>(params.output), count,
           params.problem.activation);
  });
}

void run_epilogue_backward(Context& context, const BackwardParams& params, void* grad_sums) {
  const Problem& problem = params.problem;
  const PartialRows partials = launch_column_sums<ActivationGradient>(
      context, "fc_grad_epilogue", problem.rows(), problem.columns(), problem.dtype, params.grad_bias,
      params.grad_output, params.saved, grad_sums, problem.activation);
  const FoldJob job{partials, problem.columns(), params.grad_bias};
  fold(context, problem.dtype, {&job, 1});
}

}  // namespace paddle_ops::fc
