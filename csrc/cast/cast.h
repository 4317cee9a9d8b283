// Conversion between any two DTypes, with the results of torch's `Tensor.to`.
#pragma once

#include "common/context.h"
#include "common/dtype.h"

namespace paddle_ops::cast {

constexpr int kMaxAxes = 25;  // torch's own limit for an elementwise kernel

// Where the input's elements are, in the order of the output's. Innermost axis first.
struct Layout {
  int axes = 0;
  int64_t sizes[kMaxAxes], strides[kMaxAxes];

  // Adds the next axis outwards, merged with the last where the input allows.
  void append(int64_t size, int64_t stride);
  bool is_flat() const { return axes == 0 || (axes == 1 && strides[0] == 1); }
};

struct Params {
  const void* input;  // at any element's address
  void* output;       // dense and 16-byte aligned
  DType from, to;
  int64_t count;
  bool saturate_e4m3;  // overflow gives 448 instead of NaN; torch changed this between releases
};

constexpr int kThreads = 128;
constexpr int kInFlight = 4;  // loads of a thread before its first store

struct Plan {
  int64_t packs;  // whole packs in a flat cast; the elements after them go one by one
  LaunchShape shape;
};

Plan plan_flat(const Params& params);
Plan plan_strided(const Params& params, const Layout& layout);

void run_flat(Context& context, const Params& params);
void run_strided(Context& context, const Params& params, const Layout& layout);

}  // namespace paddle_ops::cast
