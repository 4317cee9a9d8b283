// What linear shares with its gated form.
#pragma once

#include "binding/common/context.h"
#include "binding/common/matrix_operand.h"
#include "binding/common/routing.h"
#include "binding/common/snapshot.h"

namespace paddle_ops::binding {

inline c10::SymDimVector with_last_size(const Tensor& tensor, const c10::SymInt& size) {
  c10::SymDimVector sizes(tensor.sym_sizes());
  sizes.back() = size;
  return sizes;
}

// torch also takes sparse and integer operands, a vector for a weight, and any bias that it can add.
inline bool is_for_torchs_linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias) {
  if (is_opaque(input, weight, bias) || input.layout() != at::kStrided || weight.layout() != at::kStrided ||
      !is_floating(input.scalar_type()) || weight.dim() == 1)
    return true;
  if (!present(bias)) return false;
  const bool is_broadcast =
      bias->dim() != 1 || (bias->sym_size(0) == 1 && weight.dim() == 2 && weight.sym_size(0) != 1);
  return is_broadcast || (bias->dtype() != weight.dtype() && !autocast_dtype(*bias));
}

inline bool gradient_suits_gemms(const Tensor& grad) {
  return backward_suits_kernels(grad) && !needs_torchs_matmul(grad.scalar_type());
}

// Selective checkpointing and FLOP counters look for torch's matmuls. In a checkpoint they get the formula
// below autograd, where that does not change what is saved.
inline bool must_show_matmuls() { return has_dispatch_mode() && may_be_recomputed(); }

// torch copies an input whose rows it cannot step through, and saves that copy in its place.
inline Tensor as_torch_saves_it(const Tensor& input) {
  return input.dim() > 2 && !input.is_contiguous() ? snapshot(input) : input;
}

// The input is given if the weight's gradient is wanted, and the weight if the input's is. That one is added
// to `grad_input_so_far` in place, unless this is undefined.
TensorTriple fc_gradients(const Tensor& grad_output, const MaybeTensor& input, const MaybeTensor& weight,
                          const MaybeTensor& saved, Activation activation, bool column_major, bool wants_bias,
                          const Tensor& grad_input_so_far);

}  // namespace paddle_ops::binding
