// The main loop of a wgmma kernel: a ring of stages in shared memory, each 128 bytes of the depth.
//
// One producer thread fills a stage with the input's rows and kBoxes boxes of the weight. Each of the block's
// first kGroups warpgroups multiplies 64 of those rows by all the boxes. A stage has two mailboxes: one
// counts the bytes that arrive, and one the warps that are done with them. Sharing the weight between two
// blocks by multicast gained nothing at any size.
#pragma once

#include "device/tma.cuh"
#include "device/wgmma.cuh"

namespace paddle_ops {

template <class T, int kGroups, int kBoxes, bool kDepthMajor = true>
class TilePipeline {
 public:
  static constexpr int kDepth = kBoxRowBytes / sizeof(T), kConsumers = kGroups * kWarpgroupThreads;
  using Sums = float[kBoxes * kBoxRows / 8][4];

  // By every thread of the block.
  __device__ explicit TilePipeline(int stages)
      : memory_(uniform_shared(dynamic_shared() + -shared_address(dynamic_shared()) % kSwizzleBytes)),
        mailboxes_(uniform_shared(mailboxes())),
        warp_(uniform(threadIdx.x / kWarpSize)),
        stages_(stages) {
    Mailbox::open_all(&filled(0), stages);
    Mailbox::open_all(&emptied(0), stages, kConsumers / kWarpSize);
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
    emptied(stage_).receive(round_ - 1);  // in the first round, at once
    Mailbox& mailbox = filled(stage_);
    char* stage = memory_ + stage_ * kStageBytes;
    mailbox.expect(input_rows * kBoxRowBytes + kBoxes * kBoxBytes);
#pragma unroll
    for (int i = 0; i < kBoxes; ++i) weight(i).copy_to(stage + (kGroups + i) * kBoxBytes, mailbox);
    input.copy_to(stage, mailbox);
    turn();
  }

  // Adds the products of the next `count` stages, at least one, to the sums.
  __device__ void multiply(Sums& sums, int count) {
    constexpr int kInputStep = 32 / 16, kWeightStep = kDepthMajor ? kInputStep : kBoxRowBytes;  // in places
    const uint32_t first_input = place_of(memory_ + warp_ / 4 * kBoxBytes),
                   first_weight = place_of(memory_ + kGroups * kBoxBytes);
    int previous = 0;
    hold_in_place(sums);
#pragma unroll 1
    for (int done = 0; done < count; ++done) {
      filled(stage_).receive(round_);
      const uint32_t stage = stage_ * (kStageBytes / 16);
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < 4; ++k) {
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

  __device__ static Mailbox* mailboxes() {
    __shared__ Mailbox all[2 * kMaxPipelineStages];
    return all;
  }
  __device__ Mailbox& filled(int stage) const { return mailboxes_[stage]; }
  __device__ Mailbox& emptied(int stage) const { return mailboxes_[kMaxPipelineStages + stage]; }

  __device__ void release(int stage) const {
    if (threadIdx.x % kWarpSize == 0) emptied(stage).arrive();
  }

  __device__ void turn() {
    if (++stage_ == stages_) stage_ = 0, ++round_;
  }

  char* memory_;
  Mailbox* mailboxes_;
  int warp_;
  int stages_;
  int stage_ = 0;
  unsigned round_ = 0;
};

}  // namespace paddle_ops
