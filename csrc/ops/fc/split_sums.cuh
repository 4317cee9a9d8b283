// The end of a kernel whose blocks may split K: from each block's sums to the output.
//
// The blocks of a cluster share out the tile's rows. Each sends its sums to their owner's inbox, and the
// owner adds them in the order of the senders' ranks, so equal inputs give equal bits. A thread keeps four
// columns.
#pragma once

#include "device/activation.cuh"
#include "device/ptx.cuh"
#include "ops/fc/plan.h"

namespace paddle_ops::fc {

using Four = std::array<float, 4>;

__device__ inline Four sum_fours(const float* first, int count, int stride) {
  Four total{};
#pragma unroll 4
  for (int part = 0; part < count; ++part) {
    const Four four = load_values<4>(first + part * stride);
    for (int i = 0; i < 4; ++i) total[i] += four[i];
  }
  return total;
}

// The part of the output that a tile covers. If `mirrored`, its rows are the output's columns.
struct TileExtent {
  int first_row, first_column, rows, columns;
  bool mirrored = false;
};

// In the gated form a tile's even columns are the gate's, and its odd ones the up projection's.
template <class Params>
constexpr bool kIsGated = std::is_same_v<Params, GatedParams>;

// Every thread of the cluster must make every call.
template <class T, class Params = ForwardParams>
class SplitSums {
 public:
  __device__ SplitSums(const Params& params, const Plan& plan, const TileExtent& tile)
      : params_(params),
        plan_(plan),
        tile_(tile),
        column_(threadIdx.x * 4 & (plan.tile_columns - 1)),
        count_(tile.columns - column_) {
    if (params.bias && !tile.mirrored && count_ > 0) prefetch_to_l2(bias_of_column(0));
    if (plan.splits == 1) return;
    if (threadIdx.x == 0) mbarrier().init();
    cluster_arrive();
  }

  // Call it any time before `finish`. Early, its latency hides behind the operands' loads.
  __device__ void load_bias() {
    for (int i = 0; i < 4; ++i) {
      if (bias(i) && !tile_.mirrored && i < count_) bias_[i] = load_pack<1>(bias_of_column(i));
    }
  }

  // The block's sums are those of `parts` arrays [rows, sums_stride] in shared memory.
  __device__ void finish(const float* staged, int parts, char* inbox_memory) const {
    const int stride = sums_stride(plan_.tile_columns);
    // A row takes tile_columns / 4 threads, which is a power of two.
    const int log2_across = exact_log2(plan_.tile_columns) - 2;
    const int first = threadIdx.x >> log2_across, step = blockDim.x >> log2_across;
    const auto own = [&](int row) {
      return sum_fours(staged + row * stride + column_, parts, tile_.rows * stride);
    };
    int first_owned = 0, owned = tile_.rows;
    float* inbox = reinterpret_cast<float*>(inbox_memory) + column_;
    if (plan_.splits > 1) {
      const int rank = cluster_rank();
      first_owned = rank * plan_.owned_rows;
      owned = max(0, min(plan_.owned_rows, tile_.rows - first_owned));
      cluster_wait();
      if (threadIdx.x == 0)
        mbarrier().expect_bytes(plan_.splits * owned * plan_.tile_columns * sizeof(float));
#pragma unroll 2
      for (int row = first; row < tile_.rows; row += step) {
        const int owner = plan_.by_owned_rows.divide(row);
        mbarrier().store_async(owner, inbox + (row + (rank - owner) * plan_.owned_rows) * plan_.tile_columns,
                               own(row));
      }
      mbarrier().wait_for_cluster(0);
    }
#pragma unroll 1
    for (int row = first; row < owned && count_ > 0; row += step) {
      write(tile_.first_row + first_owned + row,
            plan_.splits == 1 ? own(row)
                              : sum_fours(inbox + row * plan_.tile_columns, plan_.splits,
                                          plan_.owned_rows * plan_.tile_columns));
    }
  }

 private:
  __device__ static Mbarrier& mbarrier() {
    __shared__ Mbarrier mbarrier;
    return mbarrier;
  }

  // The bias of the thread's i-th column.
  __device__ const T* bias(int i = 0) const {
    if constexpr (kIsGated<Params>) return static_cast<const T*>(i % 2 ? params_.up_bias : params_.bias);
    return static_cast<const T*>(params_.bias);
  }
  __device__ const T* bias_of_column(int i) const {
    return bias(i) + ((tile_.first_column + column_ + i) >> kIsGated<Params>);
  }

  __device__ void write(int row, Four sums) const
    requires kIsGated<Params>
  {
    for (int i = 0; i < 4; ++i) sums[i] += widen(bias_[i])[0];
    const auto gates = activate(params_.problem.activation, std::array{sums[0], sums[2]});
    const int64_t first = row * params_.problem.columns() + (tile_.first_column + column_) / 2;
    for (int i = 0; i < 2 && 2 * i < count_; ++i) {
      const auto store = [&](void* matrix, float value) {
        static_cast<T*>(matrix)[first + i] = narrow<T>(value);
      };
      if (params_.preactivation)
        store(params_.preactivation, sums[2 * i]), store(params_.up_output, sums[2 * i + 1]);
      store(params_.output, gates[i] * sums[2 * i + 1]);
    }
  }

  __device__ void write(int row, Four sums) const {
    const int width = params_.problem.columns(), column = tile_.first_column + column_;
    const int64_t at = tile_.mirrored ? int64_t(column) * width + row : int64_t(row) * width + column;
    const int64_t step = tile_.mirrored ? width : 1;
    const float of_row = params_.bias && tile_.mirrored ? widen(bias()[row]) : 0;
    for (int i = 0; i < 4; ++i) sums[i] += widen(bias_[i])[0] + of_row;
    const auto store = [&](void* matrix, const Four& values) {
      T* first = static_cast<T*>(matrix) + at;
      if (step == 1 && count_ >= 4 && at % 4 == 0) return store_values(first, values);
      for (int i = 0; i < 4; ++i) store_if(i < count_, first + i * step, narrow<T>(std::array{values[i]}));
    };
    if (params_.preactivation) store(params_.preactivation, sums);
    store(params_.output, activate(params_.problem.activation, sums));
  }

  const Params& params_;
  const Plan& plan_;
  TileExtent tile_;
  int column_, count_;  // the thread's first in the tile, and how many exist from there on
  Pack<T, 1> bias_[4] = {};
};

// Which tile and which part of K a block takes.
struct BlockPlace {
  int row_tile, column_tile, split;

  __device__ explicit BlockPlace(const Plan& plan) {
    const int tile = plan.by_splits.divide(blockIdx.x);
    split = blockIdx.x - tile * plan.splits;
    column_tile = plan.by_row_tiles.divide(tile);
    row_tile = tile - column_tile * int(plan.row_tiles);
  }
};

}  // namespace paddle_ops::fc
