#pragma once

#include "api/context.h"
#include "api/matrix.h"

namespace paddle_ops {

// Matrices from row-major to column-major. Strides count elements, of 2, 4 or 8 bytes.
struct Transposition {
  struct Axis {
    int64_t size = 1, from_stride, to_stride;
  };
  static constexpr int kMaxBatchAxes = 3;

  const void* from;
  void* to;
  int64_t rows, columns, from_stride, to_stride;
  Axis batch[kMaxBatchAxes];
};

constexpr int kTransposedSide = 64;  // the side of a block's square tile

void transpose(Context& context, int element_bytes, const Transposition& job);

// What `to_column_major` writes for each matrix.
constexpr size_t column_major_bytes(int64_t rows, int64_t columns, DType dtype) {
  return round_up(rows * size_of(dtype), kPackBytes) * columns;
}

// Copies a row-major matrix, or a batch of them, so that its columns are contiguous
// and start on packs. Returns the copy, which is in `room`.
MatrixView to_column_major(Context& context, DType dtype, const MatrixView& matrix, void* room,
                           int batches = 1);

}  // namespace paddle_ops
