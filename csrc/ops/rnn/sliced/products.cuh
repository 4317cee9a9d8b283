// Two ways for a block to hold its units' recurrent weights in registers and multiply by them. Both cut each
// dot product into `plan.slices` slices, read operand vectors from shared memory, and write partial sums
// there.
//
// Operands are [columns, slices, vectors, kSliceBytes], and partial sums [slices, columns, units / kGroup,
// places, kGroup]: whatever one thread touches in a step lies at constant offsets from one address.
#pragma once

#include "device/mma.cuh"
#include "ops/rnn/common/layout.cuh"
#include "ops/rnn/common/plan.h"

namespace paddle_ops::rnn {

// True float32, or float64. A thread holds one slice of one unit, and a warp's lanes read the same operands.
template <class T, int kWords, MatrixShape kShape>
class FmaProduct {
 public:
  using Real = Accumulator<T>;
  using Operand = Real;
  static constexpr int kWeightWords = kWords, kSliceBytes = kShape.slice_bytes(false, kWords), kGroup = 1;

  __device__ explicit FmaProduct(const Plan& plan)
      : unit_(threadIdx.x % plan.units),
        slice_(threadIdx.x / plan.units),
        operands_(dynamic_shared() + slice_ * kVectors * kSliceBytes),
        partials_(dynamic_shared() + plan.partials_at + slice_ * plan.partial_slice_stride +
                  unit_ * kPlaces * sizeof(Real)) {}

  template <size_t kWidth>
  __device__ static Pack<Real, kWidth> to_operand(const std::array<Real, kWidth>& values) {
    return narrow<Real>(values);
  }

  __device__ void load(const Gates& gates, const T* weight, int first_unit) {
    const int unit = first_unit + unit_;
#pragma unroll
    for (int gate = 0; gate < kShape.gates; ++gate) {
      const T* row = weight + int64_t(gates.offset(gate) + unit) * gates.hidden + slice_ * kDepth;
#pragma unroll
      for (int k = 0; k < kDepth; k += kLoaded) {
        Pack<T, kLoaded> pack{};
        if (unit < gates.hidden && slice_ * kDepth + k < gates.hidden) pack = load_pack<kLoaded>(row + k);
        weights_[gate][k / kLoaded] = widen(pack);
      }
    }
  }

  template <int kFirst, int kCount>
  __device__ void multiply(const Plan& plan, int buffer) const {
    // Each addition waits for the last one into the same sum, and a lone gate has no others to run meanwhile.
    constexpr int kChains = kShape.gates == 1 ? 4 : 1;
    if (slice_ >= plan.slices) return;
    int column = 0;
#pragma unroll 1
    do {
      const Real* operands = operands_.at<Real>(buffer + column * plan.operand_stride);
      Real sums[kCount * kChains] = {};
#pragma unroll
      for (int k = 0; k < kDepth; k += kLoaded) {
#pragma unroll
        for (int g = 0; g < kCount; ++g) {
          const auto operand = load_values<kLoaded>(operands + (kShape.backward ? g : 0) * kDepth + k);
          for (int e = 0; e < kLoaded; ++e)
            sums[g + (k + e) % kChains * kCount] += weights_[kFirst + g][k / kLoaded][e] * operand[e];
        }
      }
      for (int chain = kCount; chain < kCount * kChains; ++chain) sums[chain % kCount] += sums[chain];
      Real* partials = partials_.at<Real>(column * plan.partial_stride);
      if constexpr (kShape.backward) {
        for (int g = 1; g < kCount; ++g) sums[0] += sums[g];
        partials[0] = sums[0];
      } else {
        for (int g = 0; g < kCount; ++g) partials[kFirst + g] = sums[g];
      }
    } while (++column < plan.columns);
  }

 private:
  static constexpr int kDepth = kSliceBytes / sizeof(Real), kVectors = kShape.vectors(),
                       kPlaces = kShape.sum_places(), kLoaded = kPackWidth<Real>;
  static_assert(kDepth % kLoaded == 0 && kShape.gates * kSliceBytes == kWords * sizeof(uint32_t),
                "each gate gets whole packs");

  Values<T, kLoaded> weights_[kShape.gates][kDepth / kLoaded];
  int unit_, slice_;
  PinnedShared operands_, partials_;
};

// Tensor cores, in T or, for float, in TF32. A warp holds one slice of 16 units as the MMA's tall operand,
// and sequences are its 8 columns. The order of a sum is free, so each lane takes 16 neighbouring bytes of
// both operands for a pair of MMAs, and every load is a whole pack.
template <class T, int kWords, MatrixShape kShape>
class MmaProduct {
 public:
  using Operand = T;
  static constexpr int kWeightWords = kWords, kSliceBytes = kShape.slice_bytes(true, kWords), kGroup = 2;

  __device__ explicit MmaProduct(const Plan& plan)
      : unit_(threadIdx.x / kWarpSize % (plan.units / 16) * 16 + 2 * quad()),
        slice_(threadIdx.x / kWarpSize / (plan.units / 16)),
        loaded_column_(pin(quad())),
        stored_column_(pin(2 * lane_in_quad())),
        operands_(dynamic_shared() + slice_ * kVectors * kSliceBytes + lane_in_quad() * kPackBytes),
        partials_(dynamic_shared() + plan.partials_at + slice_ * plan.partial_slice_stride +
                  unit_ * kPlaces * sizeof(float)) {}

  template <size_t kWidth>
  __device__ static Pack<T, kWidth> to_operand(const std::array<float, kWidth>& values) {
    return as_mma_operand(narrow<T>(values));
  }

  __device__ void load(const Gates& gates, const T* weight, int first_unit) {
    const int unit = first_unit + unit_, first = (slice_ * kChunks * 4 + lane_in_quad()) * kPackWidth<T>;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int k = first + chunk * 4 * kPackWidth<T>;
      const bool inside = unit < gates.hidden && k < gates.hidden;
      // A mask instead of a branch: it also moves each word to the register where the MMA wants it, which the
      // compiler would otherwise do again at every step.
      const uint32_t mask = pin(inside ? ~0 : 0);
      const T* source = weight + (inside ? int64_t(unit) * gates.hidden + k : 0);
#pragma unroll
      for (int gate = 0; gate < kShape.gates; ++gate) {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const auto pack = as_mma_operand(
              load_pack<kPackWidth<T>>(source + int64_t(gates.offset(gate) + row) * gates.hidden));
          for (int word = 0; word < 4; ++word)
            fragments_[gate][chunk][word / 2][word % 2 * 2 + row] = pack.words[word] & mask;
        }
      }
    }
  }

  template <int kFirst, int kCount>
  __device__ void multiply(const Plan& plan, int buffer) const {
    // Each MMA waits for the last one into the same sums, so keep as many chains as registers allow.
    constexpr int kChains = kWords < kMostWeightRegisters || kCount == 1 ? 2 : 1,
                  kResults = kShape.backward ? 1 : kCount;
    if (slice_ >= plan.slices) return;
    int first = 0;
#pragma unroll 1
    do {
      const uint4* operands =
          operands_.at<uint4>(buffer + min(first + loaded_column_, plan.columns - 1) * plan.operand_stride);
      float sums[kCount * kChains][4] = {};
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
        for (int g = 0; g < kCount; ++g) {
          const uint4 operand = operands[((kShape.backward ? g : 0) * kChunks + chunk) * 4];
          mma<T>(sums[g], fragments_[kFirst + g][chunk][0], operand.x, operand.y);
          mma<T>(sums[g + (kChains - 1) * kCount], fragments_[kFirst + g][chunk][1], operand.z, operand.w);
        }
      }
#pragma unroll
      for (int chain = kResults; chain < kCount * kChains; ++chain) {
        for (int i = 0; i < 4; ++i) sums[chain % kResults][i] += sums[chain][i];
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int column = first + stored_column_ + i;
        float2* partials =
            partials_.at<float2>(column * plan.partial_stride) + (kShape.backward ? 0 : kFirst);
        for (int g = 0; g < kResults; ++g) {
          if (column < plan.columns) partials[g] = {sums[g][i], sums[g][i + 2]};
        }
      }
    } while ((first += 8) < plan.columns);
  }

 private:
  // A chunk is the depth of one pair of MMAs: a pack from each lane of a quad.
  static constexpr int kChunks = kSliceBytes / (4 * kPackBytes), kVectors = kShape.vectors(),
                       kPlaces = kShape.sum_places();
  static_assert(kShape.gates * kChunks * 2 * 4 == kWords,
                "each gate gets whole pairs of four-word fragments");

  __device__ static int quad() { return threadIdx.x % kWarpSize / 4; }
  __device__ static int lane_in_quad() { return threadIdx.x % 4; }

  uint32_t fragments_[kShape.gates][kChunks][2][4];
  int unit_;  // this and the next are the lane's two rows of the MMA
  int slice_, loaded_column_, stored_column_;
  PinnedShared operands_, partials_;
};

}  // namespace paddle_ops::rnn
