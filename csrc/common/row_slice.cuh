// A thread's share of a row under a RowPlan: which packs it owns, and how to move them.
//
// Tensors are contiguous and 16-byte aligned. Rows are ragged if the width does not divide them. Their first
// and last packs then overlap their neighbours: those are loaded whole and masked, and stored element by
// element. That code would double the cost of other rows, so it is chosen at compile time.
#pragma once

#include "common/pack.cuh"
#include "common/ptx.cuh"
#include "common/row_plan.h"

namespace paddle_ops {

template <int kWidth, bool kRagged>
class RowSlice {
 public:
  int64_t row;
  int index;  // of this slice in its row
  int row_in_block, lane;

  __device__ explicit RowSlice(const RowPlan& plan) : plan_(plan) {
    const unsigned team = plan.by_slices.divide(blockIdx.x);
    index = blockIdx.x - team * plan.slices;
    row_in_block = plan.by_lanes.divide(threadIdx.x);
    lane = threadIdx.x - row_in_block * plan.lanes;
    row = int64_t(team) * plan.rows_per_block + row_in_block;

    const int span = plan.slice_packs * kWidth;
    const int start = start_in_pack(plan, row);
    first_column_ = int64_t(index) * span - start;
    begin_ = index == 0 ? start : 0;
    end_ = min(int64_t(span), plan.matrix.columns - first_column_);
    origin_ = row * plan.matrix.columns + first_column_;
    if (!exists()) end_ = 0;
  }

  __device__ static int start_in_pack(const RowPlan& plan, int64_t row) {
    return kRagged ? unsigned(row) * unsigned(plan.matrix.columns) % kWidth : 0;
  }

  // To a row that starts at the same place within a pack, so that the thread's columns stay.
  __device__ void skip(int64_t rows) {
    row += rows;
    origin_ += rows * plan_.matrix.columns;
    if (!exists()) end_ = 0;
  }

  __device__ bool exists() const { return row < plan_.matrix.rows; }
  __device__ bool leads_row() const { return exists() && index == 0 && lane == 0; }
  __device__ int size() const { return max(0, end_ - begin_); }

  // Places count elements from the start of the slice's first pack.
  __device__ int place(int pack) const { return (pack * plan_.lanes + lane) * kWidth; }
  __device__ bool holds(int pack, int element) const {
    return unsigned(place(pack) - begin_ + element) < size();
  }
  __device__ bool is_empty(int pack) const { return place(pack) >= end_; }
  // For a pack that is not empty.
  __device__ bool is_cut(int pack) const {
    return kRagged && ((pack == 0 && place(0) < begin_) || place(pack) + kWidth > end_);
  }

  // Issues every load, and looks at none. Empty packs become `fill`; `mask` does the same for cut ones.
  template <class T, int kPacks>
  __device__ void load(const T* tensor, Pack<T, kWidth> (&packs)[kPacks], Accumulator<T> fill) const {
    const int loadable = kRagged ? min(end_, readable() & -kWidth) : end_;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      packs[i] = Pack<T, kWidth>::filled(narrow<T>(fill));
      if (place(i) < loadable) packs[i] = load_pack<kWidth>(at(tensor, i));
    }
    if (loadable >= end_) return;
    // The tensor ends inside this slice's last pack.
    Pack<T, kWidth> tail{};
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      if (loadable + e < end_) tail.set(e, tensor[origin_ + loadable + e]);
    }
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (place(i) == loadable) packs[i] = tail;
    }
  }

  template <class T, int kPacks>
  __device__ void mask(Pack<T, kWidth> (&packs)[kPacks], Accumulator<T> fill) const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (is_empty(i) || !is_cut(i)) continue;
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        if (!holds(i, e)) packs[i].set(e, narrow<T>(fill));
      }
    }
  }

  // Starts copying one pack to shared memory, unmasked.
  template <class T>
  __device__ void stage(const T* tensor, int pack, void* shared) const {
    if (is_empty(pack)) return;
    const int elements = kRagged ? readable() - place(pack) : kWidth;
    if (elements >= kWidth) return copy_async<kWidth * sizeof(T)>(shared, at(tensor, pack));
    // The tensor ends inside this pack.
#pragma unroll 1
    for (int e = 0; e < elements; ++e) static_cast<T*>(shared)[e] = at(tensor, pack)[e];
  }

  // The entries of a vector with one for each column, such as a weight. Unspecified outside the row.
  template <class T>
  __device__ Pack<T, kWidth> load_columns(const T* vector, int pack, Accumulator<T> if_absent) const {
    auto elements = Pack<T, kWidth>::filled(narrow<T>(if_absent));
    if (!vector || is_empty(pack)) return elements;
    const int64_t first = first_column_ + place(pack);
    if (!kRagged) return load_pack<kWidth>(vector + first);
    if constexpr (kRagged && sizeof(elements) <= kPackBytes) {
      if (first >= 0 && first + 2 * kWidth <= plan_.matrix.columns)
        return load_unaligned_pack<kWidth>(vector + first);
    }
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      if (holds(pack, e)) elements.set(e, vector[first + e]);
    }
    return elements;
  }

  template <class T>
  __device__ void store(T* tensor, int pack, const Values<T, kWidth>& values) const {
    const Pack<T, kWidth> elements = narrow<T>(values);
    if (is_empty(pack)) return;
    if (!is_cut(pack)) return store_pack(at(tensor, pack), elements);
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      if (holds(pack, e)) at(tensor, pack)[e] = elements.get(e);
    }
  }

 private:
  template <class T>
  __device__ T* at(T* tensor, int pack) const {
    return tensor + origin_ + unsigned(place(pack));
  }

  // The places before the end of the tensor, or enough of them to cover the slice's packs.
  __device__ int readable() const {
    return max(int64_t(0), min(int64_t(end_ + kWidth), plan_.matrix.rows * plan_.matrix.columns - origin_));
  }

  const RowPlan& plan_;
  int64_t first_column_;  // of place 0; negative if the first pack starts in the row before
  int64_t origin_;        // the offset of place 0 in the tensor
  int begin_, end_;       // the places that belong to the row; none past the last row
};

// Calls `body.operator()<kPacks, kRagged>()` with the plan's, for threads that keep kValues values a pack.
template <int kValues, class Body>
void with_row_constants(const RowPlan& plan, Body&& body) {
  with_constant<false, true>(plan.matrix.is_ragged(), [&]<bool kRagged>() {
    with_constant<2, std::min(4, max_row_packs(kValues)), max_row_packs(kValues)>(
        plan.packs, [&]<int kPacks>() { body.template operator()<kPacks, kRagged>(); });
  });
}

}  // namespace paddle_ops
