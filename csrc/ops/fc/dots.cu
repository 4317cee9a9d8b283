// fc with one row or one column, as in decoding, where the other operand lies along K.
//
// A few threads own each row of that operand, and add up through shuffles and at most one barrier. No block
// waits for another, so a small weight costs one trip to memory. Any size, type, alignment and card.
#include "device/activation.cuh"
#include "device/reduce.cuh"
#include "ops/fc/kernels.h"
#include "runtime/launch.cuh"

namespace paddle_ops::fc {
namespace {

template <class T, int kWidth>
__global__ void __launch_bounds__(kDotThreads, kDotBlocksPerSm)
    dots(ForwardParams params, DotOperands operands, int lanes, bool prefetches) {
  constexpr int kLoads = dot_loads(kWidth);
  const int group = threadIdx.x >> exact_log2(lanes), lane = threadIdx.x & (lanes - 1);
  const int row = blockIdx.x * (kDotThreads >> exact_log2(lanes)) + group;
  const int depth = row < operands.tall.rows ? operands.tall.columns : 0, stride = lanes * kWidth;
  const T* tall = static_cast<const T*>(operands.tall.data) + row * operands.tall.stride;
  const T* vector = static_cast<const T*>(operands.vector.data);
#pragma unroll 1
  for (int k = lane * kPackWidth<T>; prefetches && k < depth; k += lanes * kPackWidth<T>)
    prefetch_to_l2(tall + k);
  await_previous_kernel();

  const bool writes = lane == 0 && depth > 0;
  Pack<T, 1> bias{};
  if (writes && params.bias)
    bias = load_pack<1>(static_cast<const T*>(params.bias) + (params.problem.columns() > 1 ? row : 0));
  Accumulator<T> sums[kLoads] = {};
#pragma unroll 1
  for (int first = lane * kWidth; first < depth; first += kLoads * stride) {
    Pack<T, kWidth> left[kLoads] = {}, right[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int k = first + i * stride;
      if (k < depth) left[i] = load_pack<kWidth>(tall + k), right[i] = load_pack<kWidth>(vector + k);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      for (int e = 0; e < kWidth; ++e) sums[i] += widen(left[i])[e] * widen(right[i])[e];
    }
  }
  for (int i = 1; i < kLoads; ++i) sums[0] += sums[i];

  const Values<T, 1> sum{ThreadGroup(lanes, group).sum(sums[0]) + widen(bias)[0]};
  if (!writes) return;
  if (params.preactivation) store_values(static_cast<T*>(params.preactivation) + row, sum);
  store_values(static_cast<T*>(params.output) + row, activate(params.problem.activation, sum));
}

}  // namespace

void run_dots(Context& context, const ForwardParams& params, const Plan& plan) {
  const DotOperands operands(params.problem);
  with_float_type(params.problem.dtype, [&]<class T>() {
    with_constant<1, kPackWidth<T>>(operands.width, [&]<int kWidth>() {
      launch(context, "fc_dots", dots<T, kWidth>, plan.shape, params, operands, plan.lanes, plan.prefetches);
    });
  });
}

}  // namespace paddle_ops::fc
