// fc for a few rows, where reading the weight once is the whole cost. A block owns a few output
// columns for all of K, with several loads of the weight in flight in each thread; the input comes through
// the cache. Shuffles and one barrier add the threads' sums in a fixed order, and the same kernel applies
// the bias and the activation.
#include "common/activation.cuh"
#include "common/launch.cuh"
#include "common/pack.cuh"
#include "common/ptx.cuh"
#include "fc/fc.h"

namespace paddle_ops::fc {
namespace {

template <class T>
__device__ void finish(const ForwardParams& params, int row, int64_t column, Accumulator<T> sum) {
  const int64_t at = row * params.problem.columns() + column;
  if (params.bias) sum += widen(static_cast<const T*>(params.bias)[column]);
  if (params.preactivation) static_cast<T*>(params.preactivation)[at] = narrow<T>(sum);
  store_values(static_cast<T*>(params.output) + at, activate(params.problem.activation, std::array{sum}));
}

// Rows past the last repeat it, and are never written.
template <class T>
__device__ const T* input_row(const Problem& problem, int row) {
  return static_cast<const T*>(problem.input.data) + min(row, int(problem.rows()) - 1) * problem.input.stride;
}

template <class T, int kRows, int kWidth>
__global__ void __launch_bounds__(kDotThreads) few_rows_dot(ForwardParams params, int lanes) {
  using Real = Accumulator<T>;
  constexpr int kInFlight = 4;
  const Problem& problem = params.problem;
  const int lane = threadIdx.x % lanes, team = threadIdx.x / lanes;
  const int64_t first_column = (int64_t(blockIdx.x) * (kDotThreads / lanes) + team) * kDotOutputs;
  const T* weights[kDotOutputs];
  for (int n = 0; n < kDotOutputs; ++n) {
    const int64_t column = min(first_column + n, problem.columns() - 1);
    weights[n] = static_cast<const T*>(problem.weight.data) + column * problem.weight.stride;
  }
  await_previous_kernel();

  Real sums[kRows][kDotOutputs] = {};
  const int step = lanes * kWidth;
  for (int64_t first = lane * kWidth; first < problem.depth(); first += kInFlight * step) {
    Pack<T, kWidth> loaded[kInFlight][kDotOutputs] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t k = first + i * step;
      for (int n = 0; n < kDotOutputs; ++n) {
        if (k < problem.depth()) loaded[i][n] = load_pack<kWidth>(weights[n] + k);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t k = first + i * step;
#pragma unroll
      for (int m = 0; m < kRows; ++m) {
        Pack<T, kWidth> inputs{};
        if (k < problem.depth()) inputs = load_pack<kWidth>(input_row<T>(problem, m) + k);
        const auto x = widen(inputs);
        for (int n = 0; n < kDotOutputs; ++n) {
          const auto w = widen(loaded[i][n]);
          for (int e = 0; e < kWidth; ++e) sums[m][n] += x[e] * w[e];
        }
      }
    }
  }

  __shared__ Real of_warp[kDotThreads / kWarpSize][kRows][kDotOutputs];
#pragma unroll
  for (int m = 0; m < kRows; ++m) {
    for (int n = 0; n < kDotOutputs; ++n) {
      const Real sum = sum_lanes(sums[m][n]);
      if (lane % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize][m][n] = sum;
    }
  }
  __syncthreads();
  const int m = lane / kDotOutputs, n = lane % kDotOutputs, warps = lanes / kWarpSize;
  if (m >= problem.rows() || first_column + n >= problem.columns()) return;
  Real total = 0;
  for (int warp = 0; warp < warps; ++warp) total += of_warp[team * warps + warp][m][n];
  finish<T>(params, m, first_column + n, total);
}

template <class T, int kRows, int kWidth>
__global__ void __launch_bounds__(kScaleThreads) few_rows_scale(ForwardParams params, int lanes) {
  using Real = Accumulator<T>;
  constexpr int kInFlight = kRows * kWidth < 32 ? 8 : 4, kWarps = kScaleThreads / kWarpSize;
  const Problem& problem = params.problem;
  const int lane = threadIdx.x % lanes, step = kScaleThreads / lanes;
  const int64_t first_column = int64_t(blockIdx.x) * lanes * kWidth;
  const T* weights = static_cast<const T*>(problem.weight.data) +
                     min(first_column + lane * kWidth, problem.columns() - kWidth);
  await_previous_kernel();

  Real sums[kRows][kWidth] = {};
  for (int64_t first = threadIdx.x / lanes; first < problem.depth(); first += kInFlight * step) {
    Pack<T, kWidth> loaded[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t k = first + i * step;
      if (k < problem.depth()) loaded[i] = load_pack<kWidth>(weights + k * problem.weight.stride);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t k = first + i * step;
      const auto w = widen(loaded[i]);
#pragma unroll
      for (int m = 0; m < kRows; ++m) {
        Pack<T, 1> input{};
        if (k < problem.depth()) input = load_pack<1>(input_row<T>(problem, m) + k);
        for (int e = 0; e < kWidth; ++e) sums[m][e] += widen(input)[0] * w[e];
      }
    }
  }

  __shared__ Real of_warp[kWarps][kWarpSize * kWidth];
#pragma unroll
  for (int m = 0; m < kRows; ++m) {
    if (m >= problem.rows()) return;
    if (m > 0) __syncthreads();
    for (int e = 0; e < kWidth; ++e) {
      const Real sum = sum_lanes(sums[m][e], lanes);
      if (threadIdx.x % kWarpSize < lanes) of_warp[threadIdx.x / kWarpSize][lane * kWidth + e] = sum;
    }
    __syncthreads();
    if (threadIdx.x >= lanes * kWidth || first_column + threadIdx.x >= problem.columns()) continue;
    Real total = 0;
    for (int warp = 0; warp < kWarps; ++warp) total += of_warp[warp][threadIdx.x];
    finish<T>(params, m, first_column + threadIdx.x, total);
  }
}

}  // namespace

void run_few_rows(Context& context, const ForwardParams& params, const Plan& plan) {
  with_float_type(params.problem.dtype, [&]<class T>() {
    constexpr int kMostRows = max_few_rows(sizeof(T));
    with_constant<1, 2, std::min(4, kMostRows), kMostRows>(plan.rows, [&]<int kRows>() {
      with_constant<1, kPackWidth<T>>(plan.width, [&]<int kWidth>() {
        if (plan.strategy == Strategy::FewRowsDot) {
          launch(context, "fc_few_rows_dot", few_rows_dot<T, kRows, kWidth>, plan.shape, params, plan.lanes);
        } else {
          launch(context, "fc_few_rows_scale", few_rows_scale<T, kRows, kWidth>, plan.shape, params,
                 plan.lanes);
        }
      });
    });
  });
}

}  // namespace paddle_ops::fc
