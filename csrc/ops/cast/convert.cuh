// One element from any type to any other, by the route that torch takes.
#pragma once

#include <cuda_fp8.h>

#include "device/pack.cuh"

namespace paddle_ops::cast {

// Distinct types for the one-byte formats that C++ lacks. Any non-zero byte is a true Bool.
enum class Bool : uint8_t {};
enum class E4M3 : uint8_t {};
enum class E5M2 : uint8_t {};

template <class Body>
void with_type(DType type, Body&& body) {
  switch (type) {
    case DType::Bool: return body.template operator()<Bool>();
    case DType::UInt8: return body.template operator()<uint8_t>();
    case DType::Int8: return body.template operator()<int8_t>();
    case DType::Int16: return body.template operator()<int16_t>();
    case DType::Int32: return body.template operator()<int32_t>();
    case DType::Int64: return body.template operator()<int64_t>();
    case DType::E4M3: return body.template operator()<E4M3>();
    case DType::E5M2: return body.template operator()<E5M2>();
    default: return with_float_type(type, body);
  }
}

// The element's exact value, in a type that C++ can convert.
template <class T>
__device__ auto decode(T element) {
  if constexpr (std::is_same_v<T, Bool>) {
    return uint8_t(element) != 0;
  } else if constexpr (std::is_same_v<T, E4M3>) {
    return __half2float(__nv_cvt_fp8_to_halfraw(uint8_t(element), __NV_E4M3));
  } else if constexpr (std::is_same_v<T, E5M2>) {
    return __half2float(__ushort_as_half(uint8_t(element) << 8));  // the top byte of a half
  } else if constexpr (std::is_arithmetic_v<T>) {
    return element;
  } else {
    return widen(element);
  }
}

// The hardware conversions saturate. In both formats the code after the largest finite one is what
// overflow gives otherwise: NaN in e4m3fn, and infinity in e5m2.
__device__ inline uint8_t encode_e4m3(float value, bool saturate) {
  constexpr float kLastToRoundDown = 464;
  const bool overflows = !saturate && fabsf(value) > kLastToRoundDown;
  return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3) + overflows;
}

__device__ inline uint8_t encode_e5m2(float value) {
  constexpr float kFirstToRoundUp = 61440;
  return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E5M2) + (fabsf(value) >= kFirstToRoundUp);
}

template <class T>
constexpr bool kIsFloat8 = std::is_same_v<T, E4M3> || std::is_same_v<T, E5M2>;

// The hardware's conversions lose the sign of a NaN, which torch keeps to and from 8 bits. This is that sign
// as the top bit of a byte. An integer is never NaN.
template <class T>
__device__ uint8_t sign_to_keep(T element) {
  constexpr int kSign = 0x80;
  if constexpr (kIsFloat8<T>) {
    return uint8_t(element) & kSign;
  } else if constexpr (std::is_integral_v<decltype(decode(element))>) {
    return 0;
  } else {
    return __float_as_uint(decode(element)) >> 24 & kSign;
  }
}

template <class To, class From>
__device__ To convert(From element, bool saturate_e4m3) {
  const auto value = decode(element);
  if constexpr (std::is_same_v<To, Bool>) {
    return Bool(value != 0);
  } else if constexpr (std::is_same_v<To, uint8_t>) {
    return uint8_t(int64_t(value));  // so that negative floats wrap
  } else if constexpr (std::is_floating_point_v<To> && kIsFloat8<From>) {
    return __uint_as_float(__float_as_uint(value) | uint32_t(sign_to_keep(element)) << 24);
  } else if constexpr (std::is_arithmetic_v<To>) {
    return To(value);
  } else if constexpr (std::is_same_v<To, E4M3>) {
    return E4M3(encode_e4m3(value, saturate_e4m3) | sign_to_keep(element));
  } else if constexpr (std::is_same_v<To, E5M2>) {
    return E5M2(encode_e5m2(value) | sign_to_keep(element));
  } else {
    return narrow<To>(float(value));
  }
}

template <class To, class From, int kWidth>
__device__ Pack<To, kWidth> convert(const Pack<From, kWidth>& from, bool saturate_e4m3) {
  if constexpr (std::is_same_v<To, half> || std::is_same_v<To, bfloat16>) {
    std::array<float, kWidth> values;  // narrowed two to an instruction
#pragma unroll
    for (int e = 0; e < kWidth; ++e) values[e] = decode(from.get(e));
    return narrow<To>(values);
  } else {
    Pack<To, kWidth> to{};
#pragma unroll
    for (int e = 0; e < kWidth; ++e) to.set(e, convert<To>(from.get(e), saturate_e4m3));
    return to;
  }
}

}  // namespace paddle_ops::cast
