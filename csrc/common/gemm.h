// Plain large matrix products, through cuBLASLt.
#pragma once

#include <memory>

#include "common/context.h"
#include "common/dtype.h"

namespace paddle_ops {

// A view of device memory, row-major unless `transposed`.
struct Matrix {
  const void* data;
  int64_t rows, columns;
  int64_t stride;  // between rows, or between columns if transposed
  bool transposed = false;
  int64_t batch_stride = 0;

  Matrix t() const { return {data, columns, rows, stride, !transposed, batch_stride}; }

  bool starts_on_packs(DType dtype) const {
    return is_aligned(data) && stride % pack_width(dtype, dtype) == 0;
  }
  bool moves_in_packs(DType dtype) const {
    return starts_on_packs(dtype) && (transposed ? rows : columns) % pack_width(dtype, dtype) == 0;
  }
};

struct GemmOptions {
  DType dtype;
  bool allow_tf32;
  bool wide_result = false;  // the result has the accumulator's type
  bool accumulate = false;   // add to the result instead of replacing it
  const void* bias = nullptr;
  int batches = 1;
};

// result = a @ b, for a row-major result and a.columns > 0. The kernel is chosen once, and can run often.
class Gemm {
 public:
  Gemm(Context& context, const Matrix& a, const Matrix& b, const Matrix& result, const GemmOptions& options);
  ~Gemm();

  // False if cuBLASLt has no kernel for these operands.
  bool supported() const;
  void run() const;

 private:
  struct Call;
  std::unique_ptr<Call> call_;
};

// result = a @ b, for any sizes.
void multiply(Context& context, const Matrix& a, const Matrix& b, const Matrix& result,
              const GemmOptions& options);

}  // namespace paddle_ops
