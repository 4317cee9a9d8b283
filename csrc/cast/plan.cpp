#include <stdexcept>

#include "cast/cast.h"

namespace paddle_ops::cast {

void Layout::append(int64_t size, int64_t stride) {
  if (size == 1) return;
  if (axes > 0 && stride == sizes[axes - 1] * strides[axes - 1]) {
    sizes[axes - 1] *= size;
    return;
  }
  if (axes == kMaxAxes)
    throw std::invalid_argument("cast: input has more than 25 axes that cannot be merged");
  sizes[axes] = size;
  strides[axes++] = stride;
}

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
