// The inputs of a thread's next few steps, on their way through shared memory. A step is far shorter than a
// read from DRAM, and the registers are full of weights. Only the thread itself touches its slots, so
// nothing synchronises.
#pragma once

#include "common/pack.cuh"
#include "common/ptx.cuh"

namespace paddle_ops::gru {

// A stage holds kValues packs and one flag.
template <class T, int kWidth, int kValues, int kStages>
class InputRing {
 public:
  static constexpr int kAhead = kStages - 1;

  __device__ InputRing(char* memory, int threads)
      : slots_(memory + threadIdx.x * kSlotBytes),
        flags_(reinterpret_cast<int32_t*>(memory + kStages * kValues * threads * kSlotBytes) + threadIdx.x),
        threads_(threads) {}

  __device__ void fetch(unsigned turn, int value, const T* source) {
    // A lone 16-bit element comes with its neighbour: the smallest copy is a word.
    copy_async<kSlotBytes>(slot(turn, value), source - (kPaired ? threadIdx.x % 2 : 0));
  }

  __device__ void fetch_flag(unsigned turn, const int32_t* source) { copy_async<4>(flag_slot(turn), source); }

  // Once a turn, after fetching the one kAhead later, whether or not there was anything to fetch.
  __device__ void commit() { commit_copies(); }
  __device__ void await() { await_copies<kAhead>(); }

  __device__ Values<T, kWidth> read(unsigned turn, int value) const {
    return load_values<kWidth>(reinterpret_cast<const T*>(slot(turn, value)) + (kPaired ? threadIdx.x % 2 : 0));
  }

  __device__ bool flag(unsigned turn) const { return *flag_slot(turn); }

 private:
  static constexpr bool kPaired = kWidth * sizeof(T) < 4;
  static constexpr int kSlotBytes = kPaired ? 4 : kWidth * sizeof(T);

  __device__ char* slot(unsigned turn, int value) const {
    return slots_ + (turn % kStages * kValues + value) * threads_ * kSlotBytes;
  }
  __device__ int32_t* flag_slot(unsigned turn) const { return flags_ + turn % kStages * threads_; }

  char* slots_;
  int32_t* flags_;
  int threads_;
};

}  // namespace paddle_ops::gru
