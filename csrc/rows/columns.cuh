// The kernel for a pass over any axis but the last. Neighbouring threads take neighbouring columns, so
// accesses coalesce, and `along` threads share a column's slice of the axis. They summarise it chunk by
// chunk, merge through shared memory, and walk back to write, so a short axis is read once and a long one
// starts in the cache. With too few columns to fill the card the axis is cut into slices, whose summaries
// meet in global memory: across a cluster's barrier, or between two runs of the kernel.
//
// With `batch_invariant` it also takes long ragged rows, as columns with an inner size of 1.
//
// A Pass names its Params, Input, kWork and kRegisters. Its `Thread<Slice>` is built from the params and a
// slice, and holds one chunk after `load(slice)`. One that reduces names a Summary as in team.cuh, which has
// `merged` too. It takes a chunk in by `add(slice, summaries)`, and is then given the totals by
// `finish(slice, totals)`. One that writes has `store(slice)`. Every thread of the block makes every call.
#pragma once

#include <climits>

#include "device/pack.cuh"
#include "device/reduce.cuh"
#include "rows/column_plan.h"
#include "runtime/launch.cuh"

namespace paddle_ops {

// A thread's share of kWidth columns: kDepth steps of each chunk of its block's slice.
template <int kPackWidth, int kSteps>
class ColumnSlice {
 public:
  static constexpr int kWidth = kPackWidth, kDepth = kSteps;

  template <class T>
  using Steps = std::array<Pack<T, kWidth>, kDepth>;

  const ColumnPlan& plan;
  int x, y;         // across and along, in the block
  int tile, index;  // the block's place over the columns, and over the axis
  int64_t column;   // the thread's first, of outer * inner

  __device__ explicit ColumnSlice(const ColumnPlan& plan)
      : plan(plan), y(plan.by_across.divide(threadIdx.x)), tile(plan.by_slices.divide(blockIdx.x)) {
    const ColumnShape& tensor = plan.tensor;
    x = threadIdx.x - y * plan.across, index = blockIdx.x - tile * plan.slices;
    column = (int64_t(tile) * plan.across + x) * kWidth;
    const int64_t outer = tensor.columns() <= INT_MAX ? plan.by_inner.divide(column) : column / tensor.inner;
    position_ = index * plan.slice_length + y;
    offset_ = column + (outer * (tensor.length - 1) + position_) * tensor.inner;
    length_ = min(tensor.length - index * plan.slice_length, plan.slice_length);
    move_to(0);
  }

  // These move the whole block alike, and return false where there is no such chunk.
  __device__ bool to_next_chunk() {
    const bool found = chunk_start_ + chunk_length() < length_;
    if (found) move_to(chunk_start_ + chunk_length());
    return found;
  }
  __device__ bool to_previous_chunk() {
    const bool found = chunk_start_ > 0;
    if (found) move_to(chunk_start_ - chunk_length());
    return found;
  }
  __device__ void to_last_chunk() { move_to((length_ - 1) / chunk_length() * chunk_length()); }

  __device__ bool exists() const { return column < plan.tensor.columns(); }
  __device__ bool leads_columns() const { return exists() && index == 0 && y == 0; }
  __device__ int64_t first_position() const { return position_; }
  __device__ int distance(int step) const { return step * plan.along; }  // from that
  __device__ bool owns(int step) const { return distance(step) < owned_; }
  __device__ bool holds(int step) const { return distance(step) < held_; }

  // What the thread does not hold becomes `fill`.
  template <class T>
  __device__ Steps<T> load(const void* tensor, Accumulator<T> fill) const {
    Steps<T> steps;
#pragma unroll
    for (int step = 0; step < kDepth; ++step) steps[step] = load<T>(tensor, step, fill);
    return steps;
  }

  template <class T>
  __device__ Pack<T, kWidth> load(const void* tensor, int step, Accumulator<T> fill) const {
    auto pack = Pack<T, kWidth>::filled(narrow<T>(fill));
    load_if(holds(step), at(static_cast<const T*>(tensor), step), pack);
    return pack;
  }

  // From a plain store here, nvcc 13 makes one for each word.
  template <class T>
  __device__ void store(void* tensor, int step, const Values<T, kWidth>& values) const {
    using Piece = Pack<uint16_t, std::min<int>(sizeof(T) * kWidth, kPackBytes) / 2>;
    const auto pieces = bit_cast<std::array<Piece, sizeof(T) * kWidth / sizeof(Piece)>>(narrow<T>(values));
    for (int i = 0; i < pieces.size(); ++i)
      store_if(holds(step), reinterpret_cast<Piece*>(at(static_cast<T*>(tensor), step)) + i, pieces[i]);
  }

  // From a vector with an entry for each position on the axis, such as a weight.
  template <class T>
  __device__ Pack<T, 1> load_position(const void* vector, int step, Accumulator<T> if_absent) const {
    auto entry = Pack<T, 1>::filled(narrow<T>(if_absent));
    load_if(vector && owns(step), at_position(static_cast<const T*>(vector), step), entry);
    return entry;
  }

  template <class T>
  __device__ T* at_position(T* vector, int step) const {
    return opaque(vector + first_position()) + unsigned(distance(step));
  }

  // The element at any position of one of the thread's columns.
  template <class T>
  __device__ T element(const void* tensor, int64_t position, int e) const {
    return static_cast<const T*>(tensor)[offset_ + (position - position_) * plan.tensor.inner + e];
  }

 private:
  __device__ int chunk_length() const { return plan.along * kDepth; }

  __device__ void move_to(int chunk_start) {
    position_ += chunk_start - chunk_start_, offset_ += (chunk_start - chunk_start_) * plan.tensor.inner;
    chunk_start_ = chunk_start;
    owned_ = length_ - chunk_start - y, held_ = exists() ? owned_ : 0;
  }

  template <class T>
  __device__ T* at(T* tensor, int step) const {
    tensor = opaque(tensor + offset_);
#pragma unroll
    for (int i = 0; i < step; ++i) tensor = opaque(tensor + plan.step_stride);
    return tensor;
  }

  // Or the compiler would derive each step's address from the start, in twenty instructions.
  template <class T>
  __device__ static T* opaque(T* global) {
    asm("" : "+l"(global));
    __builtin_assume(__isGlobal(global));
    return global;
  }

  int64_t position_, offset_;  // of the thread's first element of the chunk: on the axis, and in the tensor
  int length_, chunk_start_ = 0;  // within the block's slice
  int owned_, held_;              // the positions from the thread's first to the slice's end
};

// One column of a chunk.
template <class T, int kWidth, size_t kDepth>
__device__ Values<T, kDepth> column_of(const std::array<Pack<T, kWidth>, kDepth>& steps, int e) {
  Values<T, kDepth> values;
#pragma unroll
  for (int step = 0; step < kDepth; ++step) values[step] = widen(steps[step])[e];
  return values;
}

template <class Summaries>
__device__ void merge(Summaries& into, const Summaries& other) {
  for (int e = 0; e < into.size(); ++e) into[e] = into[e].merged(other[e]);
}

// Merges the threads that share a column, and gives each of them the result. Across a barrier the block
// regroups, so that a few neighbouring lanes take each single column.
template <class Summary, size_t kWidth, class Slice>
__device__ void merge_along(std::array<Summary, kWidth>& own, const Slice& slice) {
  const ColumnPlan& plan = slice.plan;
  if (plan.along == 1) return;
  Summary* staged = reinterpret_cast<Summary*>(dynamic_shared());  // [kWidth, threads]
  for (int e = 0; e < kWidth; ++e) staged[e * blockDim.x + threadIdx.x] = own[e];
  __syncthreads();
  ThreadGroup group(min(plan.merging_lanes, kWarpSize));
  const int lane = threadIdx.x & (plan.merging_lanes - 1), log2_lanes = exact_log2(plan.merging_lanes);
  const int count = kWidth * plan.across, warp_start = threadIdx.x / kWarpSize * kWarpSize >> log2_lanes;
#pragma unroll 1
  for (int done = 0; done + warp_start < count; done += blockDim.x >> log2_lanes) {
    const int column = done + (threadIdx.x >> log2_lanes);
    Summary* parts = staged + plan.by_across.divide(column) * blockDim.x + (column & (plan.across - 1));
    Summary total = Summary::empty();
#pragma unroll 1
    for (int y = lane; y < plan.along && column < count; y += plan.merging_lanes)
      total = total.merged(parts[y * plan.across]);
    total = Summary::combine(total, group);
    if (lane == 0 && column < count) parts[0] = total;
  }
  __syncthreads();
  for (int e = 0; e < kWidth; ++e) own[e] = staged[e * blockDim.x + slice.x];
}

// The launch bound for a Pass's kRegisters, which are the fewest that it needs not to spill. The compiler
// fills whatever it may, but an SM's loads flow only if several blocks are at different stages.
template <class T>
constexpr int registers_by_size(int of_two_bytes, int of_four_bytes) {
  return sizeof(T) == 2 ? of_two_bytes : sizeof(T) == 4 ? of_four_bytes : 128;
}

// Many steps of single elements need more, for their addresses.
template <class Pass, class Slice>
constexpr int kColumnRegisters = [] {
  if constexpr (requires { Pass::kDeepRegisters; }) {
    if (Slice::kDepth == column_depth(1)) return Pass::kDeepRegisters;
  }
  return Slice::kDepth == column_depth(1) ? 128 : Pass::kRegisters;
}();

enum class ColumnLaunch { Only, First, Second };

template <class Pass, class Slice, class Summaries = std::array<typename Pass::Summary, Slice::kWidth>>
__global__ void __maxnreg__((kColumnRegisters<Pass, Slice>))
    columns(PADDLE_OPS_GRID_CONSTANT typename Pass::Params params, PADDLE_OPS_GRID_CONSTANT ColumnPlan plan,
            ColumnLaunch turn, Summaries* of_slices) {
  constexpr bool kWrites = Pass::kWork == ColumnWork::Both;
  Slice slice(plan);
  const auto stored = [&](int index) -> Summaries& {
    return of_slices[(index * plan.tensor.columns() + slice.column) / Slice::kWidth];
  };
  await_previous_kernel();

  typename Pass::Thread<Slice> thread(params, slice);
  Summaries summaries;
  for (auto& summary : summaries) summary = Pass::Summary::empty();
  if (turn != ColumnLaunch::Second) {
#pragma unroll 1
    do {
      thread.load(slice);
      thread.add(slice, summaries);
    } while (slice.to_next_chunk());
    merge_along(summaries, slice);
    if (plan.slices > 1 && slice.y == 0 && slice.exists()) stored(slice.index) = summaries;
    if (turn == ColumnLaunch::First) return;
  } else if (kWrites) {
    slice.to_last_chunk();
    thread.load(slice);
  }
  if (plan.slices > 1) {
    if (turn == ColumnLaunch::Only) cluster_sync();
    for (auto& summary : summaries) summary = Pass::Summary::empty();
    for (int other = slice.y; other < plan.slices && slice.exists(); other += plan.along)
      merge(summaries, stored(other));
    merge_along(summaries, slice);
  }

  thread.finish(slice, summaries);
  if constexpr (kWrites) {
#pragma unroll 1
    while (true) {
      thread.store(slice);
      if (!slice.to_previous_chunk()) break;
      thread.load(slice);
    }
  }
}

template <class Pass, class Slice>
__global__ void __maxnreg__((kColumnRegisters<Pass, Slice>))
    write_columns(PADDLE_OPS_GRID_CONSTANT typename Pass::Params params,
                  PADDLE_OPS_GRID_CONSTANT ColumnPlan plan) {
  Slice slice(plan);
  await_previous_kernel();
  typename Pass::Thread<Slice> thread(params, slice);
  do {
    thread.load(slice);
    thread.store(slice);
  } while (slice.to_next_chunk());
}

template <class Pass>
void run_column_pass(Context& context, const char* name, const ColumnPlan& plan,
                     const typename Pass::Params& params) {
  const auto run = [&]<class Slice>() {
    if constexpr (Pass::kWork == ColumnWork::Writes) {
      launch(context, name, write_columns<Pass, Slice>, plan.shape, params, plan);
    } else {
      using Summaries = std::array<typename Pass::Summary, Slice::kWidth>;
      const int64_t stored = plan.slices > 1 ? plan.slices * plan.tensor.columns() / Slice::kWidth : 0;
      auto* of_slices = static_cast<Summaries*>(context.scratch(stored * sizeof(Summaries)));
      LaunchShape shape = plan.shape;
      shape.shared_bytes = plan.along > 1 ? shape.block * sizeof(Summaries) : 0;
      const auto take = [&](ColumnLaunch turn) {
        launch(context, name, columns<Pass, Slice>, shape, params, plan, turn, of_slices);
      };
      if (plan.slices == plan.shape.cluster) return take(ColumnLaunch::Only);
      take(ColumnLaunch::First);
      take(ColumnLaunch::Second);
    }
  };
  constexpr int kWidest = column_pack_width(sizeof(typename Pass::Input));
  if constexpr (kWidest > 1) {
    if (plan.width > 1) return run.template operator()<ColumnSlice<kWidest, column_depth(kWidest)>>();
  }
  with_constant<kShortColumnDepth, column_depth(1)>(
      plan.depth, [&]<int kDepth>() { run.template operator()<ColumnSlice<1, kDepth>>(); });
}

}  // namespace paddle_ops
