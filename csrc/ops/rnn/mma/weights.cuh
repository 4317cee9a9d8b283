// A block's recurrent weights, on their way to the registers of its cell warps.
//
// They become float16, which has TF32's mantissa in half the registers. A power of two brings any float32 or
// bfloat16 weights into its range.
#pragma once

#include "device/mma.cuh"
#include "ops/rnn/mma/shape.h"

namespace paddle_ops::rnn {

constexpr int kExponentBias = 127, kMantissaBits = 23, kInfiniteExponent = 255;

// The biased exponent of a finite number, and 0 for the others.
__device__ inline int finite_exponent(float value) {
  const int exponent = __float_as_uint(fabsf(value)) >> kMantissaBits;
  return exponent == kInfiniteExponent ? 0 : exponent;
}

// A power of two that takes numbers of one biased exponent to about 2^kTarget, and its inverse.
struct Scale {
  float factor, inverse;

  template <int kTarget>
  __device__ static Scale for_exponent(int exponent) {
    constexpr int kOne = 2 * kExponentBias;  // the sum of the two biased exponents
    const int own = max(1, min(kOne + kTarget - exponent, kOne - 1));
    return {__int_as_float(own << kMantissaBits), __int_as_float((kOne - own) << kMantissaBits)};
  }
};

template <MmaShape kShape>
__device__ half* staged_weights() {
  return reinterpret_cast<half*>(dynamic_shared() + kShape.weights_at());
}

// Returns the largest exponent that this thread met. Rows and columns past H are zero.
template <MmaShape kShape, class T>
__device__ int convert_weights(const T* weight, int hidden, int first_unit, float factor) {
  constexpr int kWidth = kPackWidth<T>, kRowPacks = kShape.blocks * kMmaUnits / kWidth;
  constexpr int kPacks = kShape.cell.gates * kMmaUnits * kRowPacks / kMmaThreads;  // of each thread
  constexpr int kInFlight = kPacks % 8 == 0 ? 8 : kPacks % 6 == 0 ? 6 : 2;
  static_assert(kPacks % kInFlight == 0);
  int largest = 0;
#pragma unroll 1
  for (int first = threadIdx.x; first < kPacks * kMmaThreads; first += kInFlight * kMmaThreads) {
    Pack<T, kWidth> packs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const unsigned at = first + i * kMmaThreads, row = at / kRowPacks, column = at % kRowPacks * kWidth;
      const int unit = first_unit + row % kMmaUnits;
      packs[i] = {};
      if (unit < hidden && column < hidden)
        packs[i] = load_pack<kWidth>(weight + (row / kMmaUnits * hidden + unit) * hidden + column);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const unsigned at = first + i * kMmaThreads;
      half* to = staged_weights<kShape>() + at / kRowPacks * kShape.weight_stride() + at % kRowPacks * kWidth;
      Values<T, kWidth> rest = widen(packs[i]);
      for (float& value : rest) largest = max(largest, finite_exponent(value)), value *= factor;
      for (int part = 0; part < kShape.parts; ++part) {
        const Pack<half, kWidth> rounded = narrow<half>(rest);
        store_pack(to + part * kShape.part_size(), rounded);
        for (int e = 0; e < kWidth; ++e) rest[e] = isfinite(rest[e]) ? rest[e] - widen(rounded.get(e)) : 0;
      }
    }
  }
  return largest;
}

// The whole block calls this. Returns the inverse of the scale. A guess suits nearly all layers, and only the
// others are read twice.
template <MmaShape kShape>
__device__ float stage_weights(const Layer& layer, int direction, int first_unit) {
  // The largest weight goes to 2^kTarget or, with the guess, to within kSlack binades of that.
  constexpr int kTarget = 6, kSlack = 8, kGuess = kExponentBias - 2;
  __shared__ int largest_of_warp[2][kMmaThreads / kWarpSize];
  for (int round = 0, exponent = kGuess;; ++round) {
    const Scale scale = Scale::for_exponent<kTarget>(exponent);
    int largest = 0;
    with_narrow_type(layer.dtype, [&]<class T>() {
      const T* weight = static_cast<const T*>(layer.parameters[direction].weight_hh);
      largest = convert_weights<kShape>(weight, layer.hidden, first_unit, scale.factor);
    });
    largest = warp_max(largest);
    if (threadIdx.x % kWarpSize == 0) largest_of_warp[round][threadIdx.x / kWarpSize] = largest;
    __syncthreads();
    for (int other : largest_of_warp[round]) largest = max(largest, other);
    if (abs(largest - exponent) <= kSlack) return scale.inverse;
    exponent = largest;
  }
}

// A warp's kCount operands of 16 x 16 weights. `load(staged, i)` reads one from shared memory, where those
// stay that the registers have no room for.
template <MmaShape kShape, int kCount, class Load>
class WeightFragments {
 public:
  __device__ explicit WeightFragments(Load load) : load_(load) {
#pragma unroll
    for (int i = 0; i < kResident; ++i) resident_[i] = from_shared(i);
  }

  __device__ void multiply(float (&sums)[4], int fragment, uint32_t b0, uint32_t b1) const {
#pragma unroll
    for (int i = fragment; i < kShape.parts * kCount; i += kCount)
      mma<half>(sums, (i < kResident ? resident_[i] : from_shared(i)).words, b0, b1);
  }

 private:
  // With four registers each, these are the most that leave no kernel spilling.
  static constexpr int kMostResident = 40;
  static constexpr int kResident = std::min(kShape.parts * kCount, kMostResident);

  __device__ Pack<half, 8> from_shared(int i) const {
    return load_(staged_weights<kShape>() + i / kCount * kShape.part_size(), i % kCount);
  }

  Load load_;
  Pack<half, 8> resident_[kResident];
};

template <MmaShape kShape, int kCount, class Load>
__device__ auto load_weight_fragments(Load load) {
  return WeightFragments<kShape, kCount, Load>(load);
}

}  // namespace paddle_ops::rnn
