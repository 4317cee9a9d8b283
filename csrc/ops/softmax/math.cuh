// The arithmetic that the row and column kernels share.
#pragma once

#include <array>

#include "device/types.cuh"

namespace paddle_ops::softmax {

// What to subtract before exponentiating. A part that is all -inf must sum to 0, not to NaN.
template <class Real>
__device__ Real pivot_of(Real max) {
  return max == -INFINITY ? 0 : max;
}

// exp(x), as far as Out can hold it. Flushing results under 1e-38 takes a quarter off softmax's arithmetic.
// bfloat16 reaches below that, and one squaring gives it those results back.
template <class Out, class Real>
__device__ Real exponential_for(Real x) {
  if constexpr (std::is_same_v<Out, bfloat16>) {
    const float root = flushed_power_of_two(x * (kLog2E / 2));
    return root * root;
  } else {
    return std::is_same_v<Out, half> ? flushed_exponential(x) : exponential(x);
  }
}

// This reciprocal is off by up to 1 ulp, for a sum that is at least 1, or 0, or NaN. A division would add a
// branch.
__device__ inline float reciprocal(float sum) { return __fdividef(1, sum); }
__device__ inline double reciprocal(double sum) { return 1 / sum; }

// The maximum of some elements, and their sum of exp(x - max).
template <class Real>
struct Normalizer {
  Real max, sum;

  __device__ static Normalizer empty() { return {-INFINITY, 0}; }

  __device__ Real sum_against(Real larger_max) const { return sum * exponential(max - pivot_of(larger_max)); }

  template <size_t kCount>
  __device__ void add(const std::array<Real, kCount>& values) {
    Real larger = max, added = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) larger = fmax(larger, values[i]);
#pragma unroll
    for (int i = 0; i < kCount; ++i) added += flushed_exponential(values[i] - pivot_of(larger));
    *this = {larger, sum_against(larger) + added};
  }

  __device__ Normalizer merged(const Normalizer& other) const {
    const Real larger = fmax(max, other.max);
    return {larger, sum_against(larger) + other.sum_against(larger)};
  }

  template <class Group>
  __device__ static Normalizer combine(const Normalizer& part, Group& group) {
    const Real max = group.max(part.max);
    return {max, group.sum(part.sum_against(max))};
  }
};

// The sum over some elements of dy * y, or of dy for log_softmax.
template <class Real>
struct GradientSum {
  Real sum;

  __device__ static GradientSum empty() { return {0}; }
  __device__ void add(bool log, Real dy, Real y) { sum += dy * (log ? 1 : y); }
  __device__ GradientSum merged(const GradientSum& other) const { return {sum + other.sum}; }

  template <class Group>
  __device__ static GradientSum combine(const GradientSum& part, Group& group) {
    return {group.sum(part.sum)};
  }

  __device__ Real softmax_gradient(Real dy, Real y) const { return y * (dy - sum); }
  __device__ Real log_softmax_gradient(Real dy, Real y) const { return dy - exponential(y) * sum; }
};

}  // namespace paddle_ops::softmax
