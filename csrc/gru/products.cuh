// Two ways for a block to hold its units' recurrent weights in registers and multiply by them. Both cut each
// dot product into `plan.slices` slices, read operand vectors from shared memory, and write partial sums
// there. Forward, the gates share one operand and give a sum each; backward, each has its own operand, and
// they add up to one sum.
#pragma once

#include "common/ptx.cuh"
#include "gru/cell.cuh"
#include "gru/plan.h"

namespace paddle_ops::gru {

// In shared memory, [slices, sums, columns, units + kPartialPadding].
__device__ inline float* partial_sums(const Plan& plan, int sums, int slice, int sum, int column, int unit) {
  return reinterpret_cast<float*>(dynamic_shared() + plan.partials_at) +
         ((slice * sums + sum) * plan.columns + column) * (plan.units + kPartialPadding) + unit;
}

// True float32. A thread holds one slice of one unit, and a warp's lanes read the same operands.
template <class T, int kWords>
class FmaProduct {
 public:
  __device__ explicit FmaProduct(const Plan& plan) : unit_(threadIdx.x % plan.units), slice_(threadIdx.x / plan.units) {}

  template <size_t kWidth>
  __device__ static Pack<float, kWidth> to_operand(const std::array<float, kWidth>& values) {
    return narrow<float>(values);
  }

  __device__ void load(const Layer& layer, const T* weight, int first_unit) {
    const int unit = first_unit + unit_;
#pragma unroll
    for (int gate = 0; gate < 3; ++gate) {
      const T* row = weight + int64_t(gate_offset(layer, gate) + unit) * layer.hidden + slice_ * kDepth;
#pragma unroll
      for (int k = 0; k < kDepth; k += 4) {
        Pack<T, 4> pack{};
        if (unit < layer.hidden && slice_ * kDepth + k < layer.hidden) pack = load_pack<4>(row + k);
        weights_[gate][k / 4] = widen(pack);
      }
    }
  }

  template <int kFirst, int kCount, bool kBackward>
  __device__ void multiply(const Plan& plan, const char* operands) const {
    if (slice_ >= plan.slices) return;
#pragma unroll 1
    for (int column = 0; column < plan.columns; ++column) {
      float sums[kCount] = {};
#pragma unroll
      for (int k = 0; k < kDepth; k += 4) {
#pragma unroll
        for (int g = 0; g < kCount; ++g) {
          const char* vector = operands + ((kBackward ? g : 0) * plan.columns + column) * plan.operand_stride;
          const auto operand = load_values<4>(reinterpret_cast<const float*>(vector) + slice_ * kDepth + k);
          for (int e = 0; e < 4; ++e) sums[g] += weights_[kFirst + g][k / 4][e] * operand[e];
        }
      }
      constexpr int kSums = kBackward ? 1 : kCount;
      for (int g = kSums; g < kCount; ++g) sums[0] += sums[g];
      for (int g = 0; g < kSums; ++g) *partial_sums(plan, kSums, slice_, g, column, unit_) = sums[g];
    }
  }

 private:
  static constexpr int kDepth = kWords / 3;

  Values<T, 4> weights_[3][kDepth / 4];
  int unit_, slice_;
};

// Tensor cores, in T or, for float, in TF32. A warp holds one slice of 16 units as the MMA's tall operand,
// and sequences are its 8 columns. The order of a sum is free, so each lane takes 16 neighbouring bytes of
// both operands for a pair of MMAs, and every load is a whole pack.
template <class T, int kWords>
class MmaProduct {
 public:
  __device__ explicit MmaProduct(const Plan& plan) {
    const int warp = threadIdx.x / kWarpSize, tiles = plan.units / 16;
    unit_ = warp % tiles * 16 + 2 * quad();  // this and the next are the lane's two rows of the MMA
    slice_ = warp / tiles;
  }

  template <size_t kWidth>
  __device__ static Pack<T, kWidth> to_operand(const std::array<float, kWidth>& values) {
    return rounded(narrow<T>(values));
  }

  __device__ void load(const Layer& layer, const T* weight, int first_unit) {
    const int unit = first_unit + unit_, first = (slice_ * kChunks * 4 + lane_in_quad()) * kPackWidth<T>;
#pragma unroll
    for (int gate = 0; gate < 3; ++gate) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int k = first + chunk * 4 * kPackWidth<T>;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const T* source = weight + int64_t(gate_offset(layer, gate) + unit + row) * layer.hidden + k;
          Pack<T, kPackWidth<T>> pack{};
          if (unit < layer.hidden && k < layer.hidden) pack = load_pack<kPackWidth<T>>(source);
          pack = rounded(pack);
          for (int word = 0; word < 4; ++word) fragments_[gate][chunk][word / 2][word % 2 * 2 + row] = pack.words[word];
        }
      }
    }
  }

  template <int kFirst, int kCount, bool kBackward>
  __device__ void multiply(const Plan& plan, const char* operands) const {
    // Each MMA waits for the last one into the same sums, so keep as many chains as registers allow.
    constexpr int kChains = kWords == kLightWords || kCount == 1 ? 2 : 1, kSums = kBackward ? 1 : kCount;
    if (slice_ >= plan.slices) return;
    operands += (slice_ * kChunks * 4 + lane_in_quad()) * kPackBytes;
#pragma unroll 1
    for (int first = 0; first < plan.columns; first += 8) {
      const int loaded_column = min(first + quad(), plan.columns - 1);
      float sums[kCount * kChains][4] = {};
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
        for (int g = 0; g < kCount; ++g) {
          const char* vector = operands + ((kBackward ? g : 0) * plan.columns + loaded_column) * plan.operand_stride;
          const uint4 operand = reinterpret_cast<const uint4*>(vector)[chunk * 4];
          mma<T>(sums[g], fragments_[kFirst + g][chunk][0], operand.x, operand.y);
          mma<T>(sums[g + (kChains - 1) * kCount], fragments_[kFirst + g][chunk][1], operand.z, operand.w);
        }
      }
#pragma unroll
      for (int chain = kSums; chain < kCount * kChains; ++chain) {
        for (int i = 0; i < 4; ++i) sums[chain % kSums][i] += sums[chain][i];
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int column = first + 2 * lane_in_quad() + i;
        if (column >= plan.columns) break;
        for (int g = 0; g < kSums; ++g) {
          store_values(partial_sums(plan, kSums, slice_, g, column, unit_), std::array{sums[g][i], sums[g][i + 2]});
        }
      }
    }
  }

 private:
  static constexpr int kChunks = kWords / 3 / 8;  // of 64 bytes, in a slice

  __device__ static int quad() { return threadIdx.x % kWarpSize / 4; }
  __device__ static int lane_in_quad() { return threadIdx.x % 4; }

  // The MMA would truncate to TF32.
  template <int kWidth>
  __device__ static Pack<T, kWidth> rounded(Pack<T, kWidth> pack) {
    if constexpr (std::is_same_v<T, float>) {
      for (int i = 0; i < kWidth; ++i) pack.words[i] = round_to_tf32(pack.get(i));
    }
    return pack;
  }

  uint32_t fragments_[3][kChunks][2][4];
  int unit_, slice_;
};

}  // namespace paddle_ops::gru
