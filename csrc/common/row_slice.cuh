// A thread's share of a row under a RowPlan: which packs it owns, and how to move them.
//
// Tensors are contiguous and 16-byte aligned. Where the width does not divide the row, its first and last
// packs overlap its neighbours: they are loaded whole and masked, and stored element by element.
#pragma once

#include "common/pack.cuh"
#include "common/ptx.cuh"
#include "common/row_plan.h"

// Holds a kernel that keeps `values` values a thread to 64 registers, or to 128 if they are many.
#define PADDLE_OPS_ROW_BOUNDS(values) \
  __launch_bounds__(max_row_threads(values), max_row_threads(values) == 1024 ? 1 : 2)

namespace paddle_ops {

template <int kWidth>
class RowSlice {
 public:
  int64_t row;
  int index;  // of this slice in its row
  int lane;

  __device__ explicit RowSlice(const RowPlan& plan) : plan_(plan) {
    const unsigned team = blockIdx.x / plan.slices;
    index = blockIdx.x % plan.slices;
    lane = threadIdx.x % plan.lanes;
    row = int64_t(team) * plan.rows_per_block + threadIdx.x / plan.lanes;

    const int span = plan.slice_packs * kWidth;
    first_column_ = int64_t(index) * span - uint64_t(row * plan.matrix.columns) % kWidth;
    begin_ = first_column_ < 0 ? -first_column_ : 0;
    end_ = max(int64_t(0), min(int64_t(span), plan.matrix.columns - first_column_));
    move_to(row);
  }

  // For a row that starts at the same place within a pack, so that the thread's columns stay.
  __device__ void move_to(int64_t new_row) {
    row = new_row;
    origin_ = row * plan_.matrix.columns + first_column_;
    live_end_ = exists() ? end_ : 0;
    const int64_t remaining = plan_.matrix.rows * plan_.matrix.columns - origin_;
    readable_ = max(int64_t(0), min(int64_t(end_ + kWidth), remaining));
  }

  __device__ bool exists() const { return row < plan_.matrix.rows; }
  __device__ bool leads_row() const { return exists() && index == 0 && lane == 0; }
  __device__ int size() const { return max(0, live_end_ - begin_); }

  // Places count elements from the start of the slice's first pack.
  __device__ int place(int pack) const { return (pack * plan_.lanes + lane) * kWidth; }
  __device__ int64_t column(int place) const { return first_column_ + place; }
  __device__ bool holds(int place) const { return place >= begin_ && place < live_end_; }
  __device__ bool is_empty(int pack) const { return place(pack) >= live_end_; }
  __device__ bool is_whole(int pack) const { return place(pack) >= begin_ && place(pack) + kWidth <= live_end_; }

  // Loads every pack before it looks at any. Elements outside the row become `fill`.
  template <class T, int kPacks>
  __device__ void load(const T* tensor, Pack<T, kWidth> (&packs)[kPacks], Accumulator<T> fill) const {
    fetch(tensor, packs, fill);
    mask(packs, fill);
  }

  template <class T, int kPacks>
  __device__ void fetch(const T* tensor, Pack<T, kWidth> (&packs)[kPacks], Accumulator<T> fill) const {
    const T* source = tensor + origin_;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      packs[i] = Pack<T, kWidth>::filled(narrow<T>(fill));
      if (!is_empty(i) && place(i) + kWidth <= readable_) packs[i] = load_pack<kWidth>(source + place(i));
    }
    if (readable_ >= round_up(live_end_, kWidth)) return;
    // The tensor ends inside this slice's last pack.
    const int last = readable_ / kWidth * kWidth;
    Pack<T, kWidth> tail{};
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      if (last + e < readable_) tail.set(e, source[last + e]);
    }
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (place(i) == last) packs[i] = tail;
    }
  }

  template <class T, int kPacks>
  __device__ void mask(Pack<T, kWidth> (&packs)[kPacks], Accumulator<T> fill) const {
    if (!is_ragged()) return;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (!is_whole(i) && !is_empty(i)) packs[i] = masked(i, packs[i], fill);
    }
  }

  template <class T>
  __device__ Pack<T, kWidth> masked(int pack, Pack<T, kWidth> elements, Accumulator<T> fill) const {
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      if (!holds(place(pack) + e)) elements.set(e, narrow<T>(fill));
    }
    return elements;
  }

  // Starts copying one pack to shared memory, unmasked.
  template <class T>
  __device__ void stage(const T* tensor, int pack, void* shared) const {
    if (is_empty(pack)) return;
    const int elements = min(kWidth, readable_ - place(pack));
    copy_async<kWidth * sizeof(T)>(shared, tensor + origin_ + place(pack), elements * sizeof(T));
  }

  // The entries of a vector with one for each column, such as a weight. Unspecified outside the row.
  template <class T>
  __device__ Pack<T, kWidth> load_columns(const T* vector, int pack, Accumulator<T> if_absent) const {
    auto elements = Pack<T, kWidth>::filled(narrow<T>(if_absent));
    if (!vector || is_empty(pack)) return elements;
    const int64_t first = column(place(pack));
    if (!is_ragged()) return load_pack<kWidth>(vector + first);
    if constexpr (sizeof(elements) <= kPackBytes) {
      if (first >= 0 && first + 2 * kWidth <= plan_.matrix.columns) return load_unaligned_pack<kWidth>(vector + first);
    }
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      if (holds(place(pack) + e)) elements.set(e, vector[first + e]);
    }
    return elements;
  }

  template <class T>
  __device__ void store(T* tensor, int pack, const Values<T, kWidth>& values) const {
    T* destination = tensor + origin_ + place(pack);
    const Pack<T, kWidth> elements = narrow<T>(values);
    if (is_whole(pack)) return store_pack(destination, elements);
    if (is_empty(pack)) return;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      if (holds(place(pack) + e)) destination[e] = elements.get(e);
    }
  }

 private:
  __device__ bool is_ragged() const { return uint64_t(plan_.matrix.columns) % kWidth != 0; }

  const RowPlan& plan_;
  int64_t first_column_;  // of place 0; negative if the first pack starts in the row before
  int64_t origin_;        // the offset of place 0 in the tensor
  int begin_, end_;       // the places that belong to the row
  int live_end_;          // end_, or 0 past the last row
  int readable_;          // places before the end of the tensor
};

}  // namespace paddle_ops
