// The recurrent weights for H up to a warp. A thread owns one unit of one sequence, and holds that unit's
// three rows whole. Vectors pass through shared memory under a warp barrier; warps never meet.
#pragma once

#include "common/ptx.cuh"
#include "gru/cell.cuh"
#include "gru/plan.h"

namespace paddle_ops::gru {

template <class T, int kUnits, bool kBackward>
class WarpMatrix {
 public:
  static constexpr int kWidth = 1, kMaxThreads = kWarpStrategyThreads, kStages = ring_stages(true, 1, kBackward);
  using Units = std::array<float, 1>;

  __device__ WarpMatrix(const Plan&, int, char*) {}

  __device__ int column() const { return threadIdx.x / kUnits; }
  __device__ int unit() const { return threadIdx.x % kUnits; }

  __device__ void load(const Layer& layer, const T* weight) {
    owner_ = unit() < layer.hidden;
#pragma unroll
    for (int gate = 0; gate < 3; ++gate) {
      const T* row = weight + (gate_offset(layer, gate) + unit()) * layer.hidden;
#pragma unroll
      for (int k = 0; k < kUnits; k += 4) {
        weights_[gate][k / 4] = owner_ && k < layer.hidden ? load_values<4>(row + k) : Values<T, 4>{};
      }
    }
  }

  template <size_t kVectors>
  __device__ void send(const std::array<Units, kVectors>& vectors) {
    __syncwarp();
    for (int v = 0; v < kVectors; ++v) operands(v)[threadIdx.x] = owner_ ? vectors[v][0] : 0;
  }

  template <int kFirst, int kCount>
  __device__ std::array<Units, kBackward ? 1 : kCount> receive() {
    __syncwarp();
    float sums[kCount][2] = {};  // two chains a gate halve the latency
#pragma unroll
    for (int k = 0; k < kUnits; k += 4) {
#pragma unroll
      for (int g = 0; g < kCount; ++g) {
        const auto operand = load_values<4>(operands(kBackward ? g : 0) + column() * kUnits + k);
        for (int e = 0; e < 4; ++e) sums[g][e % 2] += weights_[kFirst + g][k / 4][e] * operand[e];
      }
    }
    std::array<Units, kBackward ? 1 : kCount> results;
    for (int g = 0; g < kCount; ++g) {
      const float sum = sums[g][0] + sums[g][1];
      results[kBackward ? 0 : g][0] = kBackward && g > 0 ? results[0][0] + sum : sum;
    }
    return results;
  }

 private:
  __device__ static float* operands(int vector) { return reinterpret_cast<float*>(dynamic_shared()) + vector * kMaxThreads; }

  Values<T, 4> weights_[3][kUnits / 4];
  bool owner_;
};

}  // namespace paddle_ops::gru
