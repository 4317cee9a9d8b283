#include "ops/cast/plan.h"

namespace paddle_ops::cast {

Plan plan_flat(const Params& params) {
  const int width = pack_width(params.from, params.to);
  // An unaligned load reads on into the next pack, so the last one is left to the tail.
  const bool aligned = is_aligned(params.input, width * size_of(params.from));
  const int64_t packs = std::max<int64_t>(0, params.count / width - (aligned ? 0 : 1));
  return {packs, {.grid = std::max<int64_t>(1, ceil_div(packs, kThreads * kInFlight)), .block = kThreads}};
}

Plan plan_strided(const Params& params, const Layout& layout) {
  const int64_t threads = params.count / layout.sizes[0] * ceil_div(layout.sizes[0], kInFlight);
  return {0, {.grid = ceil_div(threads, kThreads), .block = kThreads}};
}

}  // namespace paddle_ops::cast
