// The main loop of a wgmma kernel: a ring of stages in shared memory, each 128 bytes of the depth.
//
// One producer thread fills a stage with the input's rows and kBoxes boxes of the weight. Each of the block's
// first kGroups warpgroups multiplies 64 of those rows by all the boxes. A stage has two mbarriers: one
// counts the bytes that arrive, and one the warps that are done with them. Sharing the weight between two
// blocks by multicast gained nothing at any size.
#pragma once

#include "device/tma.cuh"
#include "device/wgmma.cuh"

namespace paddle_ops {

template <class T, int kGroups, int kBoxes, bool kDepthMajor = true>
class TilePipeline {
  static_assert(kBoxes >= 1 && kBoxes <= 4, "a wgmma has at most 256 columns");
  static_assert(kDepthMajor || sizeof(T) == 2, "wgmma transposes only 16-bit operands");

 public:
  static constexpr int kDepth = kBoxRowBytes / sizeof(T), kConsumers = kGroups * kWarpgroupThreads;
  using Sums = float[kBoxes * kBoxRows / 8][4];

  // Every thread of the block constructs this, with at most kMaxPipelineStages stages.
  __device__ explicit TilePipeline(int stages)
      : memory_(uniform_shared(dynamic_shared() + -shared_address(dynamic_shared()) % kSwizzleBytes)),
        mbarriers_(uniform_shared(mbarriers())),
        warp_(uniform(threadIdx.x / kWarpSize)),
        stages_(stages) {
    Mbarrier::init_all(&filled(0), stages);
    Mbarrier::init_all(&emptied(0), stages, kConsumers / kWarpSize);
    __syncthreads();
  }

  // The warps after the producer's are the kernel's own. `is_producer` is for whole warps to call.
  __device__ int warp() const { return warp_; }
  __device__ bool is_consumer() const { return warp_ < kConsumers / kWarpSize; }
  __device__ bool is_producer() const { return warp_ == kConsumers / kWarpSize && is_elected(); }

  __device__ char* memory() const { return memory_; }
  __device__ char* memory_after() const { return memory_ + stages_ * kStageBytes; }

  // Fills the next stage. `input` has `input_rows` rows: the stage's others keep what they held, which
  // reaches only their own rows of the sums. `weight(i)` is the weight's i-th Box.
  template <class Weight>
  __device__ void fill(const Box& input, int input_rows, Weight weight) {
    emptied(stage_).wait(round_ - 1);  // the consumers are done with what it held
    Mbarrier& mbarrier = filled(stage_);
    char* stage = memory_ + stage_ * kStageBytes;
    mbarrier.expect_bytes(input_rows * kBoxRowBytes + kBoxes * kBoxBytes);
#pragma unroll
    for (int i = 0; i < kBoxes; ++i) weight(i).copy_to(stage + (kGroups + i) * kBoxBytes, mbarrier);
    input.copy_to(stage, mbarrier);
    turn();
  }

  // Adds the products of the next `count` stages, at least one, to the sums.
  __device__ void multiply(Sums& sums, int count) {
    // One wgmma takes 32 bytes of the depth: a piece of each row, or in the other layout 16 whole rows.
    constexpr int kInputStep = kWgmmaDepthBytes / kDescriptorUnit,
                  kWeightStep = kDepthMajor ? kInputStep : 16 * kBoxRowBytes / kDescriptorUnit;
    const uint32_t first_input = descriptor_address(memory_ + warp_ / 4 * kBoxBytes),
                   first_weight = descriptor_address(memory_ + kGroups * kBoxBytes);
    int previous = 0;
    hold_in_place(sums);
#pragma unroll 1
    for (int done = 0; done < count; ++done) {
      filled(stage_).wait(round_);
      const uint32_t stage = stage_ * (kStageBytes / kDescriptorUnit);
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < kBoxRowBytes / kWgmmaDepthBytes; ++k) {
        wgmma<T, kDepthMajor>(sums, describe_boxes(first_input + stage + k * kInputStep),
                              describe_boxes(first_weight + stage + k * kWeightStep));
      }
      wgmma_commit();
      wgmma_await<1>();
      if (done > 0) release(previous);
      previous = stage_;
      turn();
    }
    wgmma_await<0>();
    hold_in_place(sums);
    release(previous);
  }

  // In a consumer, sums[tile][2 * half + i] is of row `first_row() + 8 * half`, and of column
  // `8 * tile + first_column() + i`.
  __device__ static int first_row() { return threadIdx.x / kWarpSize * 16 + threadIdx.x % kWarpSize / 4; }
  __device__ static int first_column() { return threadIdx.x % 4 * 2; }

 private:
  static constexpr int kStageBytes = (kGroups + kBoxes) * kBoxBytes;

  __device__ static Mbarrier* mbarriers() {
    __shared__ Mbarrier all[2 * kMaxPipelineStages];
    return all;
  }
  __device__ Mbarrier& filled(int stage) const { return mbarriers_[stage]; }
  __device__ Mbarrier& emptied(int stage) const { return mbarriers_[kMaxPipelineStages + stage]; }

  __device__ void release(int stage) const {
    if (threadIdx.x % kWarpSize == 0) emptied(stage).arrive();
  }

  __device__ void turn() {
    if (++stage_ == stages_) stage_ = 0, ++round_;
  }

  char* memory_;
  Mbarrier* mbarriers_;
  int warp_;
  int stages_;
  int stage_ = 0;
  unsigned round_ = 0;
};

}  // namespace paddle_ops
