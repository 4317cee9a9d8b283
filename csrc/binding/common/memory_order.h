// Tensors whose axes lie in memory in another order than their own.
#pragma once

#include <algorithm>
#include <numeric>

#include "binding/ops/ops.h"

namespace paddle_ops::binding {

// The permutation that makes a tensor contiguous, which for one with gaps or repeats is none.
class MemoryOrder {
 public:
  explicit MemoryOrder(const Tensor& tensor) {
    if (tensor.is_contiguous()) return;
    c10::DimVector axes(tensor.dim());
    std::iota(axes.begin(), axes.end(), 0);
    std::ranges::stable_sort(
        axes, [&](int64_t a, int64_t b) { return tensor.sym_stride(a) > tensor.sym_stride(b); });
    c10::SymInt stride = 1;
    for (auto axis = axes.rbegin(); axis != axes.rend(); stride *= tensor.sym_size(*axis++)) {
      if (tensor.sym_size(*axis) != 1 && tensor.sym_stride(*axis) != stride) return;
    }
    axes_ = axes;
  }

  // `axes` are outermost first. None means their own order.
  explicit MemoryOrder(at::IntArrayRef axes) : axes_(axes) {}

  bool permutes() const { return !axes_.empty(); }
  int64_t position(int64_t axis) const {
    return permutes() ? std::ranges::find(axes_, axis) - axes_.begin() : axis;
  }

  // The order of a tensor that lacks this axis.
  MemoryOrder without(int64_t axis) const {
    MemoryOrder others = *this;
    if (permutes()) others.axes_.erase(others.axes_.begin() + position(axis));
    for (int64_t& other : others.axes_) other -= other > axis;
    return others;
  }

  Tensor apply(const Tensor& tensor) const { return permutes() ? tensor.permute(axes_) : tensor; }

  Tensor undo(const Tensor& tensor) const {
    c10::DimVector positions;
    for (size_t axis = 0; axis < axes_.size(); ++axis) positions.push_back(position(axis));
    return permutes() ? tensor.permute(positions) : tensor;
  }

 private:
  c10::DimVector axes_;  // outermost first
};

// Writes each element of `input` to a dense `output` of its sizes, on the GPU.
void convert_elements(const Tensor& input, const Tensor& output);

}  // namespace paddle_ops::binding
