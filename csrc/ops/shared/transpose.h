#pragma once

#include "api/context.h"
#include "api/matrix.h"

namespace paddle_ops {

// What `to_column_major` writes for each matrix.
constexpr size_t column_major_bytes(int64_t rows, int64_t columns, DType dtype) {
  return round_up(rows * size_of(dtype), kPackBytes) * columns;
}

// Copies a row-major matrix of 2- or 4-byte elements, or a batch of them, so that its columns are contiguous
// and start on packs. Returns the copy, which is in `room`.
Matrix to_column_major(Context& context, DType dtype, const Matrix& matrix, void* room, int batches = 1);

}  // namespace paddle_ops
