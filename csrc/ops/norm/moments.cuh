// The arithmetic that the forward kernels share.
#pragma once

#include "device/pack.cuh"
#include "ops/norm/types.cuh"

namespace paddle_ops::norm {

// Off by up to 2 ulp, which is enough for a mean that is corrected afterwards, and for its correction.
__device__ inline float roughly_divide(float sum, float count) { return __fdividef(sum, fmaxf(count, 1)); }
__device__ inline double roughly_divide(double sum, double count) { return sum / fmax(count, 1.0); }

// The count of some elements, their mean, and the sum of their squared distances from it.
template <class Real>
struct Moments {
  Real count, mean, squares;

  __device__ static Moments empty() { return {}; }

  // From sums of the distances to a rough mean. The first sum is that mean's rounding error, and taking it
  // out keeps a row far from zero as exact as one near it.
  __device__ static Moments around(Real rough_mean, Real count, const std::array<Real, 2>& sums) {
    const Real error = roughly_divide(sums[0], count), squares = sums[1] - error * sums[0];
    return {count, rough_mean + error, squares < 0 ? 0 : squares};
  }

  __device__ Moments merged(const Moments& other) const {
    // Beside nothing, a mean must come through exactly: it may be far larger than the deviation.
    const Real distance = other.mean - mean,
               share = count == 0 ? 1 : roughly_divide(other.count, count + other.count);
    return {count + other.count, mean + distance * share,
            squares + other.squares + distance * count * share * distance};
  }

  __device__ Real variance() const { return squares / fmax(count, Real(1)); }

  template <class Group>
  __device__ static Moments combine(const Moments& part, Group& group) {
    const auto [count, sum] = group.sum(part.count, part.count * part.mean);
    const Real rough_mean = roughly_divide(sum, count), distance = part.mean - rough_mean;
    const Real weighted = part.count * distance;
    return around(rough_mean, count, group.sum(weighted, part.squares + weighted * distance));
  }
};

// Returns 1 / sqrt(variance + eps). If `keeps`, leaves the row's statistics for the backward pass.
template <class Real>
__device__ Real finish_row(const ForwardParams& params, const Moments<Real>& moments, int64_t row,
                           bool keeps) {
  const Real variance = moments.variance(), inverse_deviation = rsqrt(variance + Real(params.problem.eps));
  if (params.mean && keeps) {
    static_cast<Real*>(params.mean)[row] = moments.mean;
    static_cast<Real*>(params.variance)[row] =
        params.problem.stores_inverse_deviation ? inverse_deviation : variance;
  }
  return inverse_deviation;
}

// Calls `body(round)`, where `round` acts on normalised values. As a test beside each use it would be
// predicated, and cost every call 3%.
template <class In, class Body>
__device__ void with_rounding(const ForwardParams& params, Body body) {
  if constexpr (sizeof(In) == 2) {
    if (params.rounds_normalized) return body([](const auto& values) { return widen(narrow<In>(values)); });
  }
  body([](const auto& values) { return values; });
}

}  // namespace paddle_ops::norm
