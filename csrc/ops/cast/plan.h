#pragma once

#include "api/cast.h"

namespace paddle_ops::cast {

constexpr int kThreads = 128;
constexpr int kInFlight = 4;  // loads of a thread before its first store

struct Plan {
  int64_t packs;  // whole packs in a flat cast; the elements after them go one by one
  LaunchShape shape;
};

Plan plan_flat(const Params& params);
Plan plan_strided(const Params& params, const Layout& layout);

// The array itself if it starts on a pack, or else a copy in scratch.
const void* aligned(Context& context, const void* array, DType dtype, int64_t count);

void run_flat(Context& context, const Params& params);
void run_strided(Context& context, const Params& params, const Layout& layout);
void run_strided_copy(Context& context, Params params, Layout layout);

}  // namespace paddle_ops::cast
