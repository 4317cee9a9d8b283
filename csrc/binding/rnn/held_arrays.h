// Checks the arrays of a recurrent call, and keeps alive the aligned copies that some of them need.
#pragma once

#include "binding/common/arguments.h"

namespace paddle_ops::binding {

class HeldArrays {
 public:
  HeldArrays(const Checks& check, const Tensor& input) : check_(check), input_(input) {}

  // The address for the kernels, which is null for an absent tensor.
  const void* hold(const MaybeTensor& tensor) { return data(held_.emplace_back(aligned(tensor))); }

  const void* hold(const char* name, const MaybeTensor& tensor, at::ScalarType dtype, int64_t count) {
    if (!present(tensor)) return nullptr;
    check_.holds(name, tensor, input_, dtype, count);
    return hold(tensor);
  }

  // In the input's dtype.
  const void* hold(const char* name, const MaybeTensor& tensor, int64_t count) {
    return hold(name, tensor, input_.scalar_type(), count);
  }

 protected:
  Checks check_;

 private:
  const Tensor& input_;
  c10::SmallVector<Tensor, 16> held_;
};

}  // namespace paddle_ops::binding
