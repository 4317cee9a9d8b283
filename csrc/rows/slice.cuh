// A thread's share of a row under a RowPlan: which elements it owns, and how to move them.
//
// Tensors are contiguous and, but for `load_at_any_address`, 16-byte aligned. The share comes in parts:
// kPacks whole packs and, if rows are ragged, one more that holds just an element of each of the row's two
// edges.
#pragma once

#include "device/pack.cuh"
#include "device/ptx.cuh"
#include "rows/plan.h"

namespace paddle_ops {

template <class T, int kWidth, size_t kParts>
__device__ std::array<Values<T, kWidth>, kParts> widen(const std::array<Pack<T, kWidth>, kParts>& parts) {
  std::array<Values<T, kWidth>, kParts> values;
#pragma unroll
  for (int part = 0; part < kParts; ++part) values[part] = widen(parts[part]);
  return values;
}

template <int kPackWidth, int kPackCount, bool kIsRagged>
class RowSlice {
 public:
  static constexpr int kWidth = kPackWidth, kPacks = kPackCount, kParts = kPacks + kIsRagged, kEdges = 2;
  static constexpr bool kRagged = kIsRagged;

  template <class T>
  using Parts = std::array<Pack<T, kWidth>, kParts>;

  int64_t row;
  int index;  // this slice's place in its row
  int row_in_block, lane;

  // The grid's first team starts after `rows_before` rows.
  __device__ explicit RowSlice(const RowPlan& plan, int64_t rows_before = 0, int thread = threadIdx.x)
      : plan_(plan) {
    const unsigned team = plan.by_slices.divide(blockIdx.x);
    take_seat(thread);
    move_to(rows_before + int64_t(team) * plan.rows_per_block, blockIdx.x - team * plan.slices);
  }

  // To this slice of the block's rows, which start after `rows_before`.
  __device__ void move_to(int64_t rows_before, int slice) {
    const RowPlan& plan = plan_;
    row = rows_before + row_in_block, index = slice;
    if (plan.reversed) row = plan.matrix.rows - 1 - row, index = plan.slices - 1 - index;

    const unsigned columns = plan.matrix.columns, head = kRagged ? -unsigned(row) * columns % kWidth : 0;
    const bool is_last = index == plan.slices - 1, long_head = kRagged && head > columns % kWidth;
    packs_ = is_last ? plan.last_slice_packs - long_head : plan.slice_packs;
    if (kRagged)
      edge_sizes_[0] = index == 0 ? head : 0, edge_sizes_[1] = is_last ? (columns - head) % kWidth : 0;
    column_ = int64_t(index) * (plan.slice_packs * kWidth) + (head + lane * kWidth);
    offset_ = row * plan.matrix.columns + column_;
  }

  // Tensors are the tile's copies. The block's rows start at number `first` of the tile's `count`.
  __device__ static RowSlice in_tile(const RowPlan& plan, int64_t tile_row, int first, int count) {
    return {plan, tile_row, first, count};
  }

  // To a row that starts at the same place within a pack, so that the thread's columns stay.
  __device__ void skip(int64_t rows) {
    if (plan_.reversed) rows = -rows;
    row += rows;
    offset_ += rows * plan_.matrix.columns;
  }

  __device__ bool exists() const { return uint64_t(row) < uint64_t(plan_.matrix.rows); }
  __device__ bool leads_row() const { return exists() && index == 0 && lane == 0; }
  __device__ int size() const { return packs_ * kWidth + edge_sizes_[0] + edge_sizes_[1]; }

  __device__ static constexpr int width(int part) { return part < kPacks ? kWidth : kEdges; }
  __device__ bool owns(int part, int element = 0) const {
    return part < kPacks ? part * plan_.lanes < packs_ - lane : lane < edge_sizes_[element];
  }
  __device__ bool holds(int part, int element = 0) const { return exists() && owns(part, element); }

  // Calls `body(part, element)` for every element of every part, held or not.
  template <class Body>
  __device__ static void for_each(Body body) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
#pragma unroll
      for (int element = 0; element < width(part); ++element) body(part, element);
    }
  }

  // Folds `term(part, element)` over the thread's elements. Each part is folded first, so that the parts go
  // side by side.
  template <class Term, class Operation>
  __device__ static auto reduce(Term term, Operation operation) {
    decltype(term(0, 0)) total, of_part;
    for_each([&](int part, int element) {
      of_part = element == 0 ? term(part, element) : operation(of_part, term(part, element));
      if (element == width(part) - 1) total = part == 0 ? of_part : operation(total, of_part);
    });
    return total;
  }

  template <class Term>
  __device__ static auto sum(Term term) {
    return reduce(term, [](auto a, auto b) { return a + b; });
  }

  __device__ int64_t first_column() const { return column_; }

  // From the thread's first pack. The head lies before the slice's packs, and the tail after them.
  __device__ int distance(int part, int element) const {
    if (kWidth == 1) return part * plan_.lanes * plan_.matrix.inner;
    if (part < kPacks) return part * plan_.lanes * kWidth + element;
    return (element == 0 ? -1 - lane : packs_ * kWidth + lane) - lane * kWidth;
  }

  template <class T>
  __device__ T* at(T* tensor, int part, int element = 0) const {
    return tensor + offset_ + distance(part, element);
  }

  template <class T>
  __device__ void prefetch(const T* tensor) const {
#pragma unroll
    for (int part = 0; part < kPacks; ++part) {
      if (holds(part)) prefetch_to_l2(at(tensor, part));
    }
  }

  // Only issues the loads: using a value here would wait for it. What the thread does not hold becomes
  // `fill`.
  template <class T>
  __device__ Parts<T> load(const T* tensor, Accumulator<T> fill) const {
    Parts<T> parts;
#pragma unroll
    for (int part = 0; part < kParts; ++part) parts[part] = load(tensor, part, fill);
    return parts;
  }

  // Loads the slice under a plan whose matrix may be misaligned. L1 gathers the elements' sectors.
  template <class T>
  __device__ Parts<T> load_at_any_address(const T* tensor, Accumulator<T> fill) const {
    if constexpr (kRagged) {
      if (reinterpret_cast<uintptr_t>(tensor) % sizeof(Pack<T, kWidth>) != 0) {
        Parts<T> parts;
#pragma unroll
        for (int part = 0; part < kPacks; ++part) {
          parts[part] = Pack<T, kWidth>::filled(narrow<T>(fill));
          if (holds(part)) parts[part] = load_elements<kWidth>(at(tensor, part), kWidth);
        }
        parts[kPacks] = load(tensor, kPacks, fill);
        return parts;
      }
    }
    return load(tensor, fill);
  }

  template <class T>
  __device__ Pack<T, kWidth> load(const T* tensor, int part, Accumulator<T> fill) const {
    if (part == kPacks) return load_edges(tensor + offset_, exists(), fill);
    auto pack = Pack<T, kWidth>::filled(narrow<T>(fill));
    if (holds(part)) pack = load_pack<kWidth>(at(tensor, part));
    return pack;
  }

  template <class T>
  __device__ void store(T* tensor, int part, const Values<T, kWidth>& values) const {
    if (part < kPacks && holds(part)) store_values(at(tensor, part), values);
    for (int edge = 0; part == kPacks && edge < kEdges; ++edge) {
      if (holds(part, edge)) *at(tensor, part, edge) = narrow<T>(values[edge]);
    }
  }

  // From a vector with an entry for each column, such as a weight. Ragged rows meet it at any offset.
  template <class T>
  __device__ Pack<T, kWidth> load_columns(const T* vector, int part, Accumulator<T> if_absent) const {
    if (part == kPacks) return load_edges(vector + column_, vector, if_absent);
    if (!vector || !owns(part)) return Pack<T, kWidth>::filled(narrow<T>(if_absent));
    const T* first = in_columns(vector, part);
    if constexpr (!kRagged) {
      return load_pack<kWidth>(first);
    } else if constexpr (sizeof(T) * kWidth > kPackBytes) {
      return load_elements<kWidth>(first, kWidth);
    } else {
      const bool at_end = first + 2 * kWidth > vector + plan_.matrix.columns;
      return at_end ? load_elements<kWidth>(first, kWidth) : load_unaligned_pack<kWidth>(first);
    }
  }

  template <class Real>
  __device__ void store_columns(Real* vector, int part,
                                const std::array<Real, size_t(kWidth)>& values) const {
    if (!kRagged && owns(part)) store_values(in_columns(vector, part), values);
    for (int e = 0; kRagged && e < width(part); ++e) {
      if (owns(part, e)) *in_columns(vector, part, e) = values[e];
    }
  }

 private:
  __device__ RowSlice(const RowPlan& plan, int64_t tile_row, int first, int count)
      : index(0), plan_(plan), packs_(plan.slice_packs) {
    take_seat(threadIdx.x);
    const int own = first + row_in_block, outer = plan.by_inner.divide(own);
    row = own < count ? tile_row + own : -1;
    column_ = lane;
    offset_ = own + (outer * (packs_ - 1) + lane) * plan.matrix.inner;
  }

  __device__ void take_seat(int thread) {
    row_in_block = plan_.by_lanes.divide(thread);
    lane = thread - row_in_block * plan_.lanes;
  }

  template <class T>
  __device__ T* in_columns(T* vector, int part, int element = 0) const {
    return vector + column_ + distance(part, element);
  }

  template <class T>
  __device__ Pack<T, kWidth> load_edges(const T* first_pack, bool wanted, Accumulator<T> fill) const {
    T loaded[kEdges] = {narrow<T>(fill), narrow<T>(fill)};
    for (int edge = 0; edge < kEdges; ++edge) {
      if (wanted && owns(kPacks, edge)) loaded[edge] = first_pack[distance(kPacks, edge)];
    }
    Pack<T, kWidth> edges{};
    if constexpr (kRagged) edges.set(0, loaded[0]), edges.set(1, loaded[1]);
    return edges;
  }

  const RowPlan& plan_;
  int64_t column_, offset_;  // where the thread's first pack lies, in its row and in a tensor
  int packs_;
  int edge_sizes_[kEdges] = {};
};

}  // namespace paddle_ops
