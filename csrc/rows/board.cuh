// Where the blocks of a RowStrategy::Grid team post their summaries of each round's row, in L2. Each word
// goes in one store with the round's number, so no fence is needed, which would wait for the last row's
// output.
#pragma once

#include "device/pack.cuh"
#include "rows/plan.h"

namespace paddle_ops {

template <class Summary>
class RowBoard {
 public:
  static_assert(sizeof(Summary) % 4 == 0, "it is posted word by word");

  // A block may post round r + 1 before it reads round r. A peer that has read that post goes on to post
  // r + 3, so four rounds can be in use at once.
  static constexpr int kRounds = 4, kWords = sizeof(Summary) / 4;
  static constexpr size_t kBytesPerBlock = kRounds * kWords * sizeof(uint64_t);
  using Entry = std::array<uint64_t, kWords>;

  __device__ RowBoard(const RowPlan& plan, uint64_t* boards)
      : slices_(plan.slices),
        words_(boards + plan.by_slices.divide(blockIdx.x) * (kRounds * kWords * slices_)) {}

  __device__ void post(unsigned round, const Summary& of_slice, int slice) const {
    const auto words = bit_cast<std::array<uint32_t, kWords>>(of_slice);
    for (int i = 0; i < kWords && threadIdx.x == 0; ++i)
      entry(round, slice)[i] = uint64_t(round + 1) << 32 | words[i];
    __syncwarp();
  }

  // Thread i starts to read the entry of slice i, posted or not. `total` reads again until it is.
  __device__ Entry look(unsigned round) const {
    Entry seen;
    for (int i = 0; i < kWords; ++i)
      seen[i] = threadIdx.x < slices_ ? entry(round, threadIdx.x)[i] : uint64_t(round + 1) << 32;
    return seen;
  }

  template <class Group>
  __device__ Summary total(unsigned round, Entry seen, Group& block) const {
    std::array<uint32_t, kWords> words;
    while (true) {
      bool posted = true;
      for (int i = 0; i < kWords; ++i) words[i] = seen[i], posted &= seen[i] >> 32 == round + 1;
      if (posted) break;
      seen = look(round);
    }
    return Summary::combine(threadIdx.x < slices_ ? bit_cast<Summary>(words) : Summary::empty(), block);
  }

 private:
  __device__ volatile uint64_t* entry(unsigned round, int slice) const {
    return words_ + (round % kRounds * slices_ + slice) * kWords;
  }

  int slices_;
  uint64_t* words_;
};

}  // namespace paddle_ops
