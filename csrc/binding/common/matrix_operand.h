#pragma once

#include "api/matrix.h"
#include "binding/common/arguments.h"

namespace paddle_ops::binding {

// A tensor as a matrix over its last axis, in place if its strides allow.
class MatrixOperand {
 public:
  explicit MatrixOperand(const Tensor& tensor) : tensor_(tensor) {
    if (!tensor.defined()) return;
    const int64_t columns = tensor.size(-1),
                  rows = c10::multiply_integers(tensor.sizes().slice(0, tensor.dim() - 1));
    matrix = {nullptr, rows, columns, std::max<int64_t>(columns, 1)};
    if (!tensor.is_contiguous()) {
      tensor_ = tensor.reshape({rows, columns});
      if (rows > 1 && tensor_.stride(1) == 1 && tensor_.stride(0) >= columns) {
        matrix.stride = tensor_.stride(0);
      } else if (columns > 1 && tensor_.stride(0) == 1 && tensor_.stride(1) >= rows) {
        matrix = {nullptr, rows, columns, tensor_.stride(1), true};
      } else {
        tensor_ = aligned(tensor_);
      }
    }
    matrix.data = data(tensor_);
  }

  MatrixView matrix{};

 private:
  Tensor tensor_;
};

}  // namespace paddle_ops::binding
