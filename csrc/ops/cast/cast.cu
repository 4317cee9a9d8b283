#include <optional>

#include "ops/cast/plan.h"
#include "ops/shared/transpose.h"

namespace paddle_ops::cast {
namespace {

// If the input is contiguous along another axis than the output is.
std::optional<Transposition> as_transposition(const Params& params, const Layout& layout) {
  // An emptier tile leaves most of its threads idle: 9 x 9 takes six times as long as a strided copy.
  constexpr int kFewestInTile = kTransposedSide * kTransposedSide / 8;
  const auto side = [&](int axis) { return std::min<int64_t>(layout.sizes[axis], kTransposedSide); };
  const int other = std::find(layout.strides, layout.strides + layout.axes, 1) - layout.strides;
  if (other == 0 || other == layout.axes || layout.axes > 2 + Transposition::kMaxBatchAxes ||
      side(0) * side(other) < kFewestInTile)
    return std::nullopt;
  Transposition job{params.input, params.output, layout.sizes[0], layout.sizes[other], layout.strides[0]};
  int64_t stride = layout.sizes[0];
  for (int axis = 1, batch = 0; axis < layout.axes; stride *= layout.sizes[axis++]) {
    if (axis == other) {
      job.to_stride = stride;
    } else {
      job.batch[batch++] = {layout.sizes[axis], layout.strides[axis], stride};
    }
  }
  return job;
}

// A copy of floats is one of integers of their size, which keeps the bits of a NaN.
Params as_integers(Params params) {
  const int bytes = size_of(params.from);
  params.from = params.to = bytes == 2 ? DType::Int16 : bytes == 4 ? DType::Int32 : DType::Int64;
  return params;
}

}  // namespace

void run(Context& context, const Params& params, const Layout& layout) {
  if (params.from != params.to)
    return layout.is_flat() ? run_flat(context, params) : run_strided(context, params, layout);
  if (layout.is_flat()) return run_flat(context, as_integers(params));
  if (const auto job = as_transposition(params, layout))
    return transpose(context, size_of(params.from), *job);
  run_strided_copy(context, params, layout);
}

const void* aligned(Context& context, const void* array, DType dtype, int64_t count) {
  if (is_aligned(array)) return array;
  void* copy = context.scratch(count * size_of(dtype));
  run_flat(context, as_integers({array, copy, dtype, dtype, count}));
  return copy;
}

}  // namespace paddle_ops::cast
