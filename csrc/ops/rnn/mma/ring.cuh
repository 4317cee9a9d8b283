// The ring in shared memory between a block's two roles. It holds two chunks of steps, as floats.
//
// While the cell warps work through one chunk, and overwrite its inputs with its results, the movers store
// the results of the chunk before and load the next in its place. Both roles meet at one barrier a chunk.
// Only the movers know of types, lengths, packing and the direction.
#pragma once

#include "ops/rnn/mma/shape.h"
#include "ops/rnn/persistent/owner.cuh"

namespace paddle_ops::rnn {

// A `position` counts steps in the order in which a pass takes them.
template <MmaShape kShape>
class Ring {
 public:
  static constexpr int kChunk = kShape.chunk_steps();
  // The values that follow the slots.
  static constexpr int kOutput = kShape.cell.slots, kGradOutput = kOutput + 1;

  // A cell thread's further sequence lies kMmaQuadLanes columns on.
  __device__ Ring(int column, int unit)
      : first_(dynamic_shared() + kShape.ring_at() + column * kShape.ring_stride() * sizeof(float)),
        unit_(pin(unit)) {}

  __device__ float* at(int position, int value, int sequence = 0) const {
    return row(position, sequence) + value * kMmaUnits + unit_;
  }
  __device__ int32_t* flag(int position, int sequence = 0) const {
    return reinterpret_cast<int32_t*>(row(position, sequence) + kShape.ring_values() * kMmaUnits);
  }

  // For the cell warps: a value of each of the thread's sequences.
  using Units = std::array<float, kShape.width>;
  __device__ Units read(int position, int value) const {
    return array_of<0, kShape.width>([&](int e) { return *at(position, value, e); });
  }
  __device__ void write(int position, int value, const Units& units) const {
    for (int e = 0; e < kShape.width; ++e) *at(position, value, e) = units[e];
  }

  // The cell warps' loop.
  template <class Step>
  __device__ static void consume(int steps, Step step) {
    for (int position = 0;;) {
      meet();
      if (position == steps) return;
      const int end = min(steps, position + kChunk);
#pragma unroll 1
      for (; position < end; ++position) step(position);
    }
  }

  // The movers' loop. `fetch` starts a position's copies, and `finish` follows once they have arrived.
  template <class Fetch, class Finish, class Store>
  __device__ static void serve(int steps, Fetch fetch, Finish finish, Store store) {
    constexpr int kAtOnce = kChunk / 2;
    const auto for_own_positions = [&](int chunk, auto body) {
      const int own = threadIdx.x % kCellThreads / (kCellThreads / kAtOnce);
      for (int i = 0; i < kChunk; i += kAtOnce) body(chunk * kChunk + i + own);
    };
    const int chunks = ceil_div(steps, kChunk);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks + 2; ++chunk) {
      if (chunk >= 2) for_own_positions(chunk - 2, store);
      if (chunk < chunks) {
        for_own_positions(chunk, fetch);
        commit_copies();
        await_copies<0>();
        for_own_positions(chunk, finish);
      }
      if (chunk <= chunks) meet();
    }
  }

 private:
  __device__ static void meet() { sync_threads<1, kMmaThreads>(); }

  __device__ float* row(unsigned position, int sequence) const {
    const int index = position % (2 * kChunk) * kShape.columns() + sequence * kMmaQuadLanes;
    return first_.at<float>() + index * kShape.ring_stride();
  }

  PinnedShared first_;
  int unit_;
};

// A thread that moves four units of one sequence.
template <MmaShape kShape, class T>
struct Mover {
  static constexpr int kWidth = 4, kPerSequence = kMmaUnits / kWidth;

  __device__ static int column() { return threadIdx.x / kPerSequence % kShape.columns(); }
  __device__ static int unit() { return threadIdx.x % kPerSequence * kWidth; }

  Owner owner;
  Ring<kShape> ring{column(), unit()};

  // What is not `wanted` is not touched, and becomes zero.
  __device__ void fetch(int position, int value, const T* source, bool wanted) const {
    copy_async<kWidth * sizeof(T)>(ring.at(position, value), source, wanted);
  }
  __device__ void fetch_flag(int position, const int32_t* resets, int step) const {
    if (unit() == 0)
      copy_async<4>(ring.flag(position), resets + owner.row(step, nullptr), resets && owner.has(step));
  }

  // Turns a value that has arrived into floats, in place.
  __device__ void widen(int position, int value) const {
    float* at = ring.at(position, value);
    if constexpr (sizeof(T) < sizeof(float)) store_values(at, load_values<kWidth>(reinterpret_cast<T*>(at)));
  }

  __device__ void store(int position, int value, T* destination, bool wanted) const {
    store_values_if(wanted, destination, load_values<kWidth>(ring.at(position, value)));
  }
};

}  // namespace paddle_ops::rnn
