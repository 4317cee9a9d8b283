// What fc shares with its gated form.
#pragma once

#include "binding/context.h"
#include "binding/routing.h"

namespace paddle_ops::binding {

// A tensor as a matrix over its last axis, in place if its strides allow.
class MatrixView {
 public:
  explicit MatrixView(const Tensor& tensor) : tensor_(tensor) {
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
        tensor_ = packed(tensor_);
      }
    }
    matrix.data = data(tensor_);
  }

  Matrix matrix{};

 private:
  Tensor tensor_;
};

inline c10::SymDimVector with_last_size(const Tensor& tensor, const c10::SymInt& size) {
  c10::SymDimVector sizes(tensor.sym_sizes());
  sizes.back() = size;
  return sizes;
}

inline Activation activation_named(const Checks& check, MaybeName name) {
  return check.activation("activation", name.value_or("identity"), Activation::Silu);
}

// torch also takes a vector for a weight, and any bias that can be added to the result.
inline bool has_usual_operands(const Tensor& weight, const MaybeTensor& bias) {
  return weight.dim() == 2 &&
         (!present(bias) || (bias->dim() == 1 && bias->sym_size(0) == weight.sym_size(0) &&
                             (bias->dtype() == weight.dtype() || autocast_dtype(*bias))));
}

Tensor activate_in_torch(const Tensor& sums, Activation activation);

// Selective checkpointing and FLOP counters look for torch's matmuls. In a checkpoint they get them below
// autograd, where that does not change what is saved.
inline bool must_show_matmuls() { return has_dispatch_mode() && may_be_recomputed(); }

// Returns the output, and the preactivation if it is to be kept.
TensorPair fc_forward_below_autograd(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                                     int64_t activation, bool keep);

// The input is given if the weight's gradient is wanted, and the weight if the input's is. That one is added
// to `grad_input_so_far` in place, unless this is undefined.
TensorTriple fc_gradients(const Tensor& grad_output, const MaybeTensor& input, const MaybeTensor& weight,
                          const MaybeTensor& saved, Activation activation, bool column_major, bool wants_bias,
                          const Tensor& grad_input_so_far);

}  // namespace paddle_ops::binding
