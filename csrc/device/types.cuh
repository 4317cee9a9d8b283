// The C++ types behind DType, and conversions to and from the type that arithmetic runs in.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <stdexcept>
#include <type_traits>

#include "api/dtype.h"

namespace paddle_ops {

using bfloat16 = __nv_bfloat16;

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class A, class B = A>
constexpr int kPackWidth = kPackBytes / std::max(sizeof(A), sizeof(B));

template <class T>
__device__ Accumulator<T> widen(T value) {
  if constexpr (std::is_same_v<T, half>) {
    return __half2float(value);
  } else if constexpr (std::is_same_v<T, bfloat16>) {
    return __bfloat162float(value);
  } else {
    return value;
  }
}

template <class T>
__device__ T narrow(Accumulator<T> value) {
  if constexpr (std::is_same_v<T, half>) {
    return __float2half_rn(value);
  } else if constexpr (std::is_same_v<T, bfloat16>) {
    return __float2bfloat16_rn(value);
  } else {
    return value;
  }
}

// One multiply and one ex2. Its error grows with |x|, that is, only where the result is negligible.
__device__ inline float exponential(float x) { return __expf(x); }
__device__ inline double exponential(double x) { return exp(x); }

// Flushing subnormal results to zero saves three instructions, where they are too small to count.
__device__ inline float flushed_power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}
constexpr float kLog2E = 1.4426950408889634f;
__device__ inline float flushed_exponential(float x) { return flushed_power_of_two(x * kLog2E); }
__device__ inline double flushed_exponential(double x) { return exp(x); }

// Calls `body.operator()<T>()` with the type that `type` names.
template <class Body>
void with_float_type(DType type, Body&& body) {
  switch (type) {
    case DType::Float16: return body.template operator()<half>();
    case DType::BFloat16: return body.template operator()<bfloat16>();
    case DType::Float32: return body.template operator()<float>();
    case DType::Float64: return body.template operator()<double>();
    default: throw std::logic_error("paddle_ops: not a floating type");
  }
}

// The same within a kernel, for a type that is not float64.
template <class Body>
__device__ void with_narrow_type(DType type, Body&& body) {
  if (type == DType::Float16) return body.template operator()<half>();
  if (type == DType::BFloat16) return body.template operator()<bfloat16>();
  body.template operator()<float>();
}

// Calls `body.operator()<T, U>()`, where `other` is `type` itself, or float32 beside a 16-bit `type`.
template <class Body>
void with_float_types(DType type, DType other, Body&& body) {
  with_float_type(type, [&]<class T>() {
    if (other == type) return body.template operator()<T, T>();
    body.template operator()<T, Accumulator<T>>();
  });
}

// Calls `body.operator()<kValue>()` with the listed constant that equals `value`.
template <auto... kValues, class Body>
void with_constant(std::common_type_t<decltype(kValues)...> value, Body&& body) {
  const bool found = ((value == kValues && (body.template operator()<kValues>(), true)) || ...);
  if (!found) throw std::logic_error("paddle_ops: a plan chose a kernel that is not built");
}

}  // namespace paddle_ops
