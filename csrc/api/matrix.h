#pragma once

#include "api/dtype.h"

namespace paddle_ops {

// A view of device memory, row-major unless `transposed`.
struct MatrixView {
  const void* data;
  int64_t rows, columns;
  int64_t stride;  // between rows, or between columns if transposed
  bool transposed = false;
  int64_t batch_stride = 0;

  MatrixView t() const { return {data, columns, rows, stride, !transposed, batch_stride}; }

  bool starts_on_packs(DType dtype) const {
    return is_aligned(data) && stride % pack_width(dtype, dtype) == 0;
  }
  bool moves_in_packs(DType dtype) const {
    return starts_on_packs(dtype) && (transposed ? rows : columns) % pack_width(dtype, dtype) == 0;
  }
};

}  // namespace paddle_ops
