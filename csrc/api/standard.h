// All that kernels use of the standard library. NVRTC has none, so there it is written out.
#pragma once

#ifndef __CUDACC_RTC__

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#else

using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;

namespace std {

template <class A, class B>
constexpr bool is_same_v = false;
template <class A>
constexpr bool is_same_v<A, A> = true;

template <class T>
constexpr bool is_class_v = __is_class(T);

template <bool kCondition, class IfTrue, class IfFalse>
struct conditional {
  using type = IfTrue;
};
template <class IfTrue, class IfFalse>
struct conditional<false, IfTrue, IfFalse> {
  using type = IfFalse;
};
template <bool kCondition, class IfTrue, class IfFalse>
using conditional_t = typename conditional<kCondition, IfTrue, IfFalse>::type;

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}
template <class T>
constexpr T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

template <class T, size_t kSize>
struct array {
  T elements[kSize ? kSize : 1];

  constexpr T& operator[](size_t i) { return elements[i]; }
  constexpr const T& operator[](size_t i) const { return elements[i]; }
  constexpr T* begin() { return elements; }
  constexpr T* end() { return elements + kSize; }
  constexpr const T* begin() const { return elements; }
  constexpr const T* end() const { return elements + kSize; }
  constexpr const T& front() const { return elements[0]; }
  constexpr const T& back() const { return elements[kSize - 1]; }
  constexpr size_t size() const { return kSize; }
  constexpr void fill(const T& value) {
    for (T& element : elements) element = value;
  }
};
template <class T, class... Others>
array(T, Others...) -> array<T, 1 + sizeof...(Others)>;

// For structured bindings.
template <class T>
struct tuple_size;
template <class T, size_t kSize>
struct tuple_size<array<T, kSize> > {
  static constexpr size_t value = kSize;
};
template <class T, size_t kSize>
struct tuple_size<const array<T, kSize> > : tuple_size<array<T, kSize> > {};
template <size_t kIndex, class T>
struct tuple_element {
  using type = decltype(T{}.elements[0]);
};
template <size_t kIndex, class T>
struct tuple_element<kIndex, const T> {
  using type = decltype(T{}.front());
};
template <size_t kIndex, class Array>
constexpr auto& get(Array&& values) {
  return values[kIndex];
}

}  // namespace std

#endif
