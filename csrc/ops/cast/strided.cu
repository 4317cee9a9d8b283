// The cast of a tensor with gaps or repeats, read in place. A thread finds one run along the innermost axis
// and converts a few of its elements, spaced so that neighbouring threads stay side by side. Nothing
// synchronises.
#include "device/ptx.cuh"
#include "ops/cast/convert.cuh"
#include "ops/cast/plan.h"
#include "runtime/launch.cuh"

namespace paddle_ops::cast {
namespace {

struct Position {
  int64_t input, output;  // offsets of the run
  int64_t element;        // the thread's first in it
};

// Not inlined: its divisions would be most of each of the 132 kernels.
__device__ __noinline__ Position locate(const Layout& layout, int64_t spacing) {
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  int64_t run = thread / spacing;
  Position position{0, run * layout.sizes[0], thread - run * spacing};
  for (int axis = 1; axis < layout.axes - 1; ++axis) {
    position.input += run % layout.sizes[axis] * layout.strides[axis];
    run /= layout.sizes[axis];
  }
  if (layout.axes > 1) position.input += run * layout.strides[layout.axes - 1];
  return position;
}

template <class From, class To>
__global__ void __launch_bounds__(kThreads) strided(Params params, PADDLE_OPS_GRID_CONSTANT Layout layout) {
  const int64_t length = layout.sizes[0], spacing = ceil_div(length, kInFlight);
  const Position position = locate(layout, spacing);
  await_previous_kernel();
  if (position.output >= params.count) return;

  const From* input = static_cast<const From*>(params.input) + position.input;
  To* output = static_cast<To*>(params.output) + position.output;
  From loaded[kInFlight];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i)
    loaded[i] = input[min(position.element + i * spacing, length - 1) * layout.strides[0]];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int64_t element = position.element + i * spacing;
    if constexpr (std::is_same_v<From, To>) {
      if (element < length) output[element] = loaded[i];
    } else {
      if (element < length) output[element] = convert<To>(loaded[i], params.saturate_e4m3);
    }
  }
}

}  // namespace

void run_strided(Context& context, const Params& params, const Layout& layout) {
  const Plan plan = plan_strided(params, layout);
  with_type(params.from, [&]<class From>() {
    with_type(params.to, [&]<class To>() {
      if constexpr (!std::is_same_v<From, To>)
        launch(context, "cast_strided", strided<From, To>, plan.shape, params, layout);
    });
  });
}

// Contiguous runs move in the widest units that they and their places allow.
void run_strided_copy(Context& context, Params params, Layout layout) {
  int bytes = size_of(params.from);
  const auto can_pair = [&] {
    return layout.strides[0] == 1 && layout.sizes[0] % 2 == 0 && is_aligned(params.input, 2 * bytes) &&
           std::all_of(layout.strides + 1, layout.strides + layout.axes,
                       [](int64_t stride) { return stride % 2 == 0; });
  };
  for (; bytes < kPackBytes && can_pair(); bytes *= 2) {
    params.count /= 2, layout.sizes[0] /= 2;
    for (int axis = 1; axis < layout.axes; ++axis) layout.strides[axis] /= 2;
  }
  with_constant<2, 4, 8, kPackBytes>(bytes, [&]<int kBytes>() {
    using Unit = Pack<uint16_t, kBytes / 2>;
    launch(context, "copy_strided", strided<Unit, Unit>, plan_strided(params, layout).shape, params, layout);
  });
}

}  // namespace paddle_ops::cast
