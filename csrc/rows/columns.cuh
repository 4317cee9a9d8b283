// The kernel for a pass over any axis but the last. Neighbouring threads take neighbouring columns, so
// accesses coalesce, and `along` threads share a column's slice of the axis. They summarise it chunk by
// chunk, merge through shared memory, and walk back to write, so a short axis is read once and a long one
// starts in the cache. With too few columns to fill the card the axis is cut into slices, whose summaries
// meet in global memory: across a cluster's barrier, or between two runs of the kernel.
//
// A Pass names its Params, its kWork, and the kBytes that it reads for an element. Its `Thread<Slice>` is
// built from the params and a slice, and holds one chunk after `load(slice)`. One that reduces names a
// Summary with `empty` and `merged`, takes a chunk in by `add(slice, summaries)`, and is then given the
// totals by `finish(slice, totals)`. One that writes has `store(slice)`. Every thread of the block makes
// every call.
#pragma once

#include <climits>

#include "device/pack.cuh"
#include "device/ptx.cuh"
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
  int tile, index;  // of the block, over the columns and over the axis
  int64_t column;   // the thread's first, of outer * inner

  __device__ explicit ColumnSlice(const ColumnPlan& plan)
      : plan(plan), y(plan.by_across.divide(threadIdx.x)), tile(plan.by_slices.divide(blockIdx.x)) {
    const ColumnShape& tensor = plan.tensor;
    x = threadIdx.x - y * plan.across, index = blockIdx.x - tile * plan.slices;
    column = (int64_t(tile) * plan.across + x) * kWidth;
    const int64_t outer = tensor.columns() <= INT_MAX ? plan.by_inner.divide(column) : column / tensor.inner;
    top_ = column + outer * (tensor.length - 1) * tensor.inner;
    chunk_start_ = index * plan.slice_length;
    end_ = min(tensor.length, chunk_start_ + plan.slice_length);
  }

  // These move the whole block alike, and return false where there is no such chunk.
  __device__ bool to_next_chunk() {
    const bool found = chunk_start_ + chunk_length() < end_;
    if (found) chunk_start_ += chunk_length();
    return found;
  }
  __device__ bool to_previous_chunk() {
    const bool found = chunk_start_ > index * plan.slice_length;
    if (found) chunk_start_ -= chunk_length();
    return found;
  }
  __device__ void to_last_chunk() {
    chunk_start_ += (end_ - 1 - chunk_start_) / chunk_length() * chunk_length();
  }

  __device__ bool exists() const { return column < plan.tensor.columns(); }
  __device__ bool leads_columns() const { return exists() && index == 0 && y == 0; }
  __device__ int64_t position(int step) const { return chunk_start_ + y + step * plan.along; }
  __device__ bool owns(int step) const {
    return step * plan.along < int(min(end_ - position(0), int64_t(chunk_length())));
  }
  __device__ bool holds(int step) const { return exists() && owns(step); }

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
    if (holds(step)) pack = load_pack<kWidth>(static_cast<const T*>(tensor) + offset(step));
    return pack;
  }

  template <class T>
  __device__ void store(void* tensor, int step, const Values<T, kWidth>& values) const {
    if (holds(step)) store_values(static_cast<T*>(tensor) + offset(step), values);
  }

  // From a vector with an entry for each position on the axis, such as a weight.
  template <class T>
  __device__ Pack<T, 1> load_position(const void* vector, int step, Accumulator<T> if_absent) const {
    if (!vector || !owns(step)) return Pack<T, 1>::filled(narrow<T>(if_absent));
    return load_pack<1>(static_cast<const T*>(vector) + position(step));
  }

  // The element at any position of one of the thread's columns.
  template <class T>
  __device__ T element(const void* tensor, int64_t position, int e) const {
    return static_cast<const T*>(tensor)[top_ + position * plan.tensor.inner + e];
  }

 private:
  __device__ int chunk_length() const { return plan.along * kDepth; }
  __device__ int64_t offset(int step) const {
    return top_ + position(0) * plan.tensor.inner + step * (plan.along * plan.tensor.inner);
  }

  int64_t top_;  // the offset of the column's first element
  int64_t chunk_start_, end_;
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

// Merges the threads that share a column, and gives each of them the result.
template <class Summaries, class Slice>
__device__ void merge_along(Summaries& own, const Slice& slice) {
  if (slice.plan.along == 1) return;
  __shared__ Summaries staged[kColumnThreads];
  for (int remaining = slice.plan.along; remaining > 1;) {
    const int kept = ceil_div(remaining, 2);
    if (slice.y >= kept && slice.y < remaining) staged[threadIdx.x] = own;
    __syncthreads();
    if (slice.y + kept < remaining) merge(own, staged[threadIdx.x + kept * slice.plan.across]);
    remaining = kept;
  }
  if (slice.y == 0) staged[slice.x] = own;
  __syncthreads();
  own = staged[slice.x];
}

// The compiler fills whatever registers it may. An SM's loads flow only if several blocks are at different
// stages.
// Many steps of single elements need the registers for their addresses.
template <class Pass, class Slice, int kHeldBytes = Slice::kDepth * Slice::kWidth * Pass::kBytes>
constexpr int kColumnBlocksPerSm = Slice::kDepth == column_depth(1) || kHeldBytes > 128 ? 2
                                   : kHeldBytes > 64                                    ? 3
                                                                                        : 4;

enum class ColumnLaunch { Only, First, Second };

template <class Pass, class Slice, class Summaries = std::array<typename Pass::Summary, Slice::kWidth>>
__global__ void __launch_bounds__(kColumnThreads, kColumnBlocksPerSm<Pass, Slice>)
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
    for (thread.store(slice); slice.to_previous_chunk(); thread.store(slice)) thread.load(slice);
  }
}

template <class Pass, class Slice>
__global__ void __launch_bounds__(kColumnThreads, kColumnBlocksPerSm<Pass, Slice>)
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
      const auto take = [&](ColumnLaunch turn) {
        launch(context, name, columns<Pass, Slice>, plan.shape, params, plan, turn, of_slices);
      };
      if (plan.slices == plan.shape.cluster) return take(ColumnLaunch::Only);
      take(ColumnLaunch::First);
      take(ColumnLaunch::Second);
    }
  };
  if (plan.width == kColumnPackWidth)
    return run.template operator()<ColumnSlice<kColumnPackWidth, column_depth(kColumnPackWidth)>>();
  with_constant<kShortColumnDepth, column_depth(1)>(
      plan.depth, [&]<int kDepth>() { run.template operator()<ColumnSlice<1, kDepth>>(); });
}

}  // namespace paddle_ops
