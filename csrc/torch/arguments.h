// From torch's arguments to a kernel's: checks, autocast, types and pointers.
#pragma once

#include "common/activation.h"
#include "common/dtype.h"
#include "torch/ops.h"

namespace paddle_ops::ops {

// Checks whose messages name the operator and the argument, what was expected and what came.
struct Checks {
  const char* op;

  void dense(const char* name, const Tensor& tensor) const;
  void dense_floating(const char* name, const Tensor& tensor) const;
  void rank(const char* name, const Tensor& tensor, int64_t expected) const;
  void shape(const char* name, const Tensor& tensor, c10::SymIntArrayRef expected) const;
  void dtype(const char* name, const Tensor& tensor, at::ScalarType expected) const;
  void dense_on_device(const char* name, const Tensor& tensor, const Tensor& input) const;
  // Dense, with the input's device and dtype, and this shape.
  void operand(const char* name, const Tensor& tensor, const Tensor& input,
               c10::SymIntArrayRef expected) const;
  // A weight [N, K] beside an input [..., K]. Either may be the wrong one, so the message names both.
  void features(const char* name, const Tensor& weight, const Tensor& input) const;
  // Counted from the front.
  int64_t axis(const char* name, int64_t axis, int64_t rank) const;
  // One of the activations up to `last`.
  Activation activation(const char* name, std::string_view value, Activation last) const;
};

std::string_view name_of(Activation activation);

std::optional<DType> dtype_of(at::ScalarType type);
inline DType dtype_of(const Tensor& tensor) { return dtype_of(tensor.scalar_type()).value(); }

inline bool is_half_precision(at::ScalarType type) { return type == at::kHalf || type == at::kBFloat16; }
inline bool is_floating(at::ScalarType type) {
  return type == at::kFloat || type == at::kDouble || is_half_precision(type);
}
inline bool present(const MaybeTensor& tensor) { return tensor && tensor->defined(); }
inline MaybeTensor maybe(const Tensor& tensor) {
  return tensor.defined() ? MaybeTensor(tensor) : std::nullopt;
}

// Whether autocast asks for float32 results from this input, as it does of torch's softmax and layer_norm.
bool autocasts_to_float(const Tensor& input);
// The tensor in autocast's low precision if autocast is on, as torch's linear would take it.
Tensor autocast_down(const Tensor& tensor);
MaybeTensor autocast_down(const MaybeTensor& tensor);

// Contiguous and 16-byte aligned, by a copy if need be. An absent tensor becomes an undefined one.
Tensor packed(const MaybeTensor& tensor);

// Contiguous and uninitialised, on the device of `like`.
Tensor allocate(const Tensor& like, c10::SymIntArrayRef sizes, at::ScalarType dtype);

// Null for an undefined tensor.
inline const void* data(const Tensor& tensor) { return tensor.defined() ? tensor.const_data_ptr() : nullptr; }
inline void* mutable_data(const Tensor& tensor) {
  return tensor.defined() ? tensor.mutable_data_ptr() : nullptr;
}

}  // namespace paddle_ops::ops
