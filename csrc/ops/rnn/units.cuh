// Arithmetic on "units": the values of the few neighbouring hidden units that one thread computes.
#pragma once

#include "device/pack.cuh"
#include "device/ptx.cuh"

namespace paddle_ops::rnn {

template <class Real, size_t kWidth>
__device__ std::array<Real, kWidth> operator+(std::array<Real, kWidth> a, const std::array<Real, kWidth>& b) {
  for (int i = 0; i < kWidth; ++i) a[i] += b[i];
  return a;
}

template <class Real, size_t kWidth>
__device__ std::array<Real, kWidth> operator*(std::array<Real, kWidth> a, const std::array<Real, kWidth>& b) {
  for (int i = 0; i < kWidth; ++i) a[i] *= b[i];
  return a;
}

template <class Units>
__device__ Units zero_if(bool condition, Units units) {
  for (auto& unit : units) unit = condition ? 0 : unit;
  return units;
}

template <class Units>
__device__ Units choose(bool condition, Units if_true, const Units& if_false) {
  for (int i = 0; i < if_true.size(); ++i) if_true[i] = condition ? if_true[i] : if_false[i];
  return if_true;
}

// {element(kFirst), ..., element(kEnd - 1)}
template <int kFirst, int kEnd, class Element>
__device__ auto array_of(Element element) {
  std::array<decltype(element(0)), kEnd - kFirst> elements;
#pragma unroll
  for (int i = kFirst; i < kEnd; ++i) elements[i - kFirst] = element(i);
  return elements;
}

template <class T, int kWidth>
__device__ Values<T, kWidth> load_or_zero(const void* array, int64_t offset) {
  return array ? load_values<kWidth>(static_cast<const T*>(array) + offset) : Values<T, kWidth>{};
}

template <class T, class Units>
__device__ void store_values_if(bool condition, T* destination, const Units& values) {
  if constexpr (sizeof(T) <= 4) {
    store_if(condition, destination, narrow<T>(values));
  } else if (condition) {
    store_values(destination, values);
  }
}

}  // namespace paddle_ops::rnn
