// The cast of a dense tensor. The wider type moves 16 bytes an access, and a warp is contiguous on both
// sides. Nothing synchronises. Any size and offset stay vectorised, but for a tail of under two packs.
#include "device/ptx.cuh"
#include "ops/cast/convert.cuh"
#include "ops/cast/plan.h"
#include "runtime/launch.cuh"

namespace paddle_ops::cast {
namespace {

template <class From, class To>
__global__ void __launch_bounds__(kThreads) flat(Params params, int64_t packs) {
  constexpr int kWidth = kPackWidth<From, To>;
  const From* input = static_cast<const From*>(params.input);
  To* output = static_cast<To*>(params.output);
  const int64_t first = int64_t(blockIdx.x) * kThreads * kInFlight + threadIdx.x;
  await_previous_kernel();

  Pack<From, kWidth> loaded[kInFlight] = {};
  if (reinterpret_cast<uintptr_t>(input) % sizeof(loaded[0]) == 0) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t pack = first + i * kThreads;
      if (pack < packs) loaded[i] = load_pack<kWidth>(input + pack * kWidth);
    }
  } else if (packs > 0) {
    // Clamped, not branched, so that all loads are in flight before the first is shifted into place.
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      loaded[i] = load_unaligned_pack<kWidth>(input + min(first + i * kThreads, packs - 1) * kWidth);
    }
  }
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int64_t pack = first + i * kThreads;
    if (pack < packs) store_pack(output + pack * kWidth, convert<To>(loaded[i], params.saturate_e4m3));
  }

  const int64_t tail = packs * kWidth + threadIdx.x;
  if (blockIdx.x == 0 && tail < params.count) output[tail] = convert<To>(input[tail], params.saturate_e4m3);
}

}  // namespace

void run_flat(Context& context, const Params& params) {
  const Plan plan = plan_flat(params);
  with_type(params.from, [&]<class From>() {
    with_type(params.to, [&]<class To>() {
      if constexpr (!std::is_same_v<From, To> || (std::is_integral_v<From> && sizeof(From) > 1))
        launch(context, "cast_flat", flat<From, To>, plan.shape, params, plan.packs);
    });
  });
}

}  // namespace paddle_ops::cast
