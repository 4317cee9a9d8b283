// What a cuBLAS GEMM leaves to do, in one vectorised pass each way. Nothing synchronises, but for the
// plain backward pass, which is a column sum that writes its addends out on the way.
#include "device/activation.cuh"
#include "ops/fc/kernels.h"
#include "ops/shared/column_sum.cuh"

namespace paddle_ops::fc {
namespace {

constexpr int kThreads = 256;
constexpr int kInFlight = 2;

// An elementwise pass over a flat array of T. A Step has `load<width>(at)`, which reads, and `store(at,
// loaded)`.
template <class T, class Step, int kWidth = kPackWidth<T>>
__global__ void __launch_bounds__(kThreads) elementwise(Step step, int64_t count) {
  const int64_t first = (int64_t(blockIdx.x) * kThreads * kInFlight + threadIdx.x) * kWidth;
  await_previous_kernel();

  decltype(step.template load<kWidth>(0)) loaded[kInFlight] = {};
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int64_t at = first + i * kThreads * kWidth;
    if (at + kWidth <= count) loaded[i] = step.template load<kWidth>(at);
  }
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int64_t at = first + i * kThreads * kWidth;
    if (at + kWidth <= count) step.store(at, loaded[i]);
  }

  const int64_t tail = count / kWidth * kWidth + threadIdx.x;
  if (blockIdx.x == 0 && tail < count) step.store(tail, step.template load<1>(tail));
}

template <template <class> class Step, class... Arguments>
void launch_elementwise(Context& context, const char* name, DType dtype, int64_t count,
                        const Arguments&... arguments) {
  with_float_type(dtype, [&]<class T>() {
    const LaunchShape shape{ceil_div(count, kThreads * kInFlight * kPackWidth<T>), kThreads};
    launch(context, name, elementwise<T, Step<T>>, shape, {arguments...}, count);
  });
}

// An absent array gives zeros.
template <class T, int kWidth, class... Arrays>
__device__ std::array<Pack<T, kWidth>, sizeof...(Arrays)> load_each(int64_t at, const Arrays*... arrays) {
  return {(arrays ? load_pack<kWidth>(static_cast<const T*>(arrays) + at) : Pack<T, kWidth>{})...};
}

template <class T>
struct Activate {
  const void *sums, *factors;
  void* output;
  Activation activation;

  template <int kWidth>
  __device__ auto load(int64_t at) const {
    return load_each<T, kWidth>(at, sums, factors);
  }

  template <int kWidth>
  __device__ void store(int64_t at, const std::array<Pack<T, kWidth>, 2>& loaded) const {
    auto y = activate(activation, widen(loaded[0]));
    for (int e = 0; factors && e < kWidth; ++e) y[e] *= widen(loaded[1])[e];
    store_values(static_cast<T*>(output) + at, y);
  }
};

// `saved` is the activation's input if `slope_needs_input`, or else its output.
template <class Real, size_t kWidth>
__device__ auto through_activation(Activation activation, std::array<Real, kWidth> grad,
                                   const std::array<Real, kWidth>& saved) {
  if (slope_needs_input(activation)) {
    const auto slope = slope_from_input(activation, saved);
    for (int e = 0; e < kWidth; ++e) grad[e] *= slope[e];
  } else {
    for (int e = 0; e < kWidth; ++e) grad[e] = backward_from_output(activation, grad[e], saved[e]);
  }
  return grad;
}

template <class T>
struct GateGradient {
  GateBackwardParams params;

  template <int kWidth>
  __device__ auto load(int64_t at) const {
    return load_each<T, kWidth>(at, params.grad_output, params.preactivation, params.up_output);
  }

  template <int kWidth>
  __device__ void store(int64_t at, const std::array<Pack<T, kWidth>, 3>& loaded) const {
    const auto grad = widen(loaded[0]), sums = widen(loaded[1]), gate = activate(params.activation, sums);
    auto grad_gate = widen(loaded[2]), grad_up = gate, saved = gate;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      grad_gate[e] *= grad[e], grad_up[e] *= grad[e];
      if (slope_needs_input(params.activation)) saved[e] = sums[e];
    }
    store_values(static_cast<T*>(params.grad_up_output) + at, grad_up);
    store_values(static_cast<T*>(params.grad_preactivation) + at,
                 through_activation(params.activation, grad_gate, saved));
  }
};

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
    const auto grad = through_activation(activation, widen(loaded.grad), widen(loaded.saved));
    store_values(static_cast<T*>(grad_sums) + at, grad);
    return grad;
  }
};

}  // namespace

void run_epilogue(Context& context, const ForwardParams& params, const void* factors) {
  const Problem& problem = params.problem;
  launch_elementwise<Activate>(context, factors ? "fc_gate" : "fc_epilogue", problem.dtype,
                               problem.rows() * problem.columns(),
                               params.preactivation ? params.preactivation : params.output, factors,
                               params.output, problem.activation);
}

void gate_backward(Context& context, const GateBackwardParams& params) {
  launch_elementwise<GateGradient>(context, "fc_grad_gate", params.dtype, params.count, params);
}

void run_epilogue_backward(Context& context, const BackwardParams& params, void* grad_sums) {
  const Problem& problem = params.problem;
  const ColumnSumPlan plan =
      plan_column_sums(problem.rows(), problem.columns(), problem.dtype, context.device);
  total_columns<ActivationGradient>(context, "fc_grad_epilogue", plan, params.grad_bias, params.grad_output,
                                    params.saved, grad_sums, problem.activation);
}

}  // namespace paddle_ops::fc
