// Conversion between any two DTypes, with the results of torch's `Tensor.to`. From a floating type to itself
// it is a copy, which puts a permuted tensor in order, or aligns a misaligned one.
#pragma once

#include <stdexcept>

#include "api/context.h"
#include "api/dtype.h"

namespace paddle_ops::cast {

constexpr int kMaxAxes = 25;  // torch's own limit for an elementwise kernel

// Where the input's elements are, in the order of the output's. Innermost axis first.
struct Layout {
  int axes = 0;
  int64_t sizes[kMaxAxes], strides[kMaxAxes];

  // Adds the next axis outwards, merged with the last where the input allows.
  void append(int64_t size, int64_t stride) {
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

  bool is_flat() const { return axes == 0 || (axes == 1 && strides[0] == 1); }
};

struct Params {
  const void* input;  // at any element's address
  void* output;       // dense and 16-byte aligned
  DType from, to;
  int64_t count;
  bool saturate_e4m3;  // overflow gives 448 instead of NaN; torch changed this between releases
};

void run(Context& context, const Params& params, const Layout& layout);

}  // namespace paddle_ops::cast
