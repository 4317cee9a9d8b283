// The movers' product of a chunk's rows with weight_ih, for the block's own units.
//
// Forward the rows are the layer's input, and give a sum for each gate. Backward they are the gradients of
// the gates of the layer above, and give the gradient of the output. They may hold any values, so they keep
// their type: a float32 is one TF32, or two if it must be exact.
#pragma once

#include "device/mma.cuh"
#include "ops/rnn/mma/cluster/team.cuh"

namespace paddle_ops::rnn {

// The movers that share a row. With four, a warp's copies took three times as many turns of shared memory.
constexpr int kRowMovers = 8;

// Calls `body(row)` for this mover's rows.
template <class Body>
__device__ void for_own_rows(int rows, Body body) {
#pragma unroll 1
  for (int row = threadIdx.x % kMoverThreads / kRowMovers; row < rows; row += kMoverThreads / kRowMovers)
    body(row);
}

// A matrix in shared memory, whose rows have a multiple of kProjectedBytes.
template <class T>
struct SharedRows {
  PinnedShared first;
  int stride, bytes;

  __device__ T* at(int row, int byte) const { return first.at<T>(row * stride + byte); }

  // A row's movers call this. Zeros follow the first `count` elements.
  __device__ void fetch(int row, const T* source, int count, bool is_whole = true) const {
    const int own = threadIdx.x % kRowMovers * kPackWidth<T>, end = bytes / int(sizeof(T)) - own;
    T* to = at(row, 0) + own;
    source += own, count -= own;
#pragma unroll 1
    for (int element = 0; element < end; element += kRowMovers * kPackWidth<T>)
      copy_elements_async<kPackWidth<T>>(to + element, source + element, count - element, is_whole);
  }

  // As `load_fragments`, but a float32 is not rounded.
  template <bool kTransposed = false>
  __device__ auto fragments(int row, int byte) const {
    return bit_cast<Pack<T, kPackWidth<T>>>(
        load_fragments<kTransposed>(reinterpret_cast<const half*>(at(row, byte))));
  }
};

template <MmaShape kShape, class T>
class Projection {
 public:
  // `size` counts the elements of a row.
  __device__ Projection(const Team<kShape>& team, int size)
      : size_(size),
        bytes_(round_up(size * int(sizeof(T)), kProjectedBytes)),
        is_exact_(kIsFloat && kShape.kernel.split == Split::Both && team.plan.mma.projects_exactly &&
                  (team.stage == 0 || !team.params.layer.allow_tf32)),
        is_whole_(kShape.backward || team.params.layer.input_padding == 0),
        sources_{PinnedShared(dynamic_shared() + kShape.sources_at(team.plan.mma)),
                 padded_source_stride(bytes_), bytes_},
        weights_{PinnedShared(dynamic_shared() + kShape.source_weights_at(team.plan.mma)),
                 kShape.backward ? (kUnits + kCoreSide) * int(sizeof(T)) : sources_.stride,
                 kShape.backward ? kUnits * int(sizeof(T)) : bytes_} {}

  __device__ void fetch_weights(const T* weight, int hidden, int first_unit) const {
    for_own_rows(kShape.backward ? bytes_ / sizeof(T) : kShape.cell.gates * kUnits, [&](int row) {
      if constexpr (kShape.backward) {
        weights_.fetch(row, weight + row * hidden + first_unit, row < size_ ? hidden - first_unit : 0);
      } else {
        const int unit = first_unit + row % kUnits;
        weights_.fetch(row, weight + (row / kUnits * hidden + unit) * size_, unit < hidden ? size_ : 0);
      }
    });
    commit_copies();
  }

  __device__ void fetch(int row, const T* source, int count) const {
    sources_.fetch(row, source, count, is_whole_);
  }

  // All movers call this once their copies have arrived. `store(row, sum, unit, pair)` takes two units'
  // results.
  template <class Store>
  __device__ void multiply(int rows, Store store) const {
    sync_threads<3, kMoverThreads>();
#pragma unroll 1
    for (int tile = 0; tile < rows / kFragmentSide * kSpans; ++tile) {
      const int row = tile / kSpans * kFragmentSide;
      const int unit = tile % kSpans * kWarpSize + threadIdx.x % kMoverThreads / kWarpSize * kCoreSide;
      is_exact_ ? multiply_tile<true>(row, unit, store) : multiply_tile<false>(row, unit, store);
    }
  }

 private:
  static constexpr bool kIsFloat = std::is_same_v<T, float>;
  static constexpr int kUnits = kShape.kernel.units, kSpans = kUnits / kWarpSize;
  using Words = Pack<T, kPackWidth<T>>;

  // Eight units' weights for kProjectedBytes of a row.
  __device__ Words load_weights(int sum, int unit, int byte) const {
    if constexpr (!kShape.backward) {
      return weights_.fragments(sum * kUnits + unit + lane_index() % kCoreSide,
                                byte + lane_index() / kCoreSide * kPackBytes);
    } else if constexpr (!kIsFloat) {
      return weights_.template fragments<true>(byte / sizeof(T) + lane_index(), unit * sizeof(T));
    } else {
      return bit_cast<Words>(array_of<0, 4>([&](int i) {
        return weights_.at(byte / sizeof(T) + i * kQuadLanes + lane_index() % kQuadLanes,
                           0)[unit + lane_index() / kQuadLanes];
      }));
    }
  }

  // What rounding to TF32 leaves of each element.
  __device__ static Words low_part(const Words& exact) {
    const auto values = widen(exact), high = widen(as_mma_operand(exact));
    return narrow<T>(array_of<0, kPackWidth<T>>([&](int i) { return values[i] - high[i]; }));
  }

  // An exact product has a second chain of MMAs for its small terms, which an infinity makes NaN. Otherwise
  // only a lone sum has one, since an MMA waits for the one before it.
  template <bool kExact, class Store>
  __device__ void multiply_tile(int row, int unit, Store store) const {
    constexpr int kSums = kShape.sums(), kChains = kExact || kSums == 1 ? 2 : 1;
    float sums[kSums][kChains][4] = {};
#pragma unroll(kSums == 1 && !kExact ? 4 : 1)
    for (int byte = 0; byte < bytes_; byte += kProjectedBytes) {
      const auto rows = array_of<0, 2>([&](int j) {
        return sources_.fragments(row + lane_index() % kFragmentSide,
                                  byte + (2 * j + lane_index() / kFragmentSide) * kPackBytes);
      });
      const auto weights = array_of<0, kSums>([&](int sum) { return load_weights(sum, unit, byte); });
#pragma unroll
      for (int i = 0; i < 2 * kSums; ++i) {
        const int sum = i % kSums, j = i / kSums;
        const Words &a = rows[j], &b = weights[sum];
        const auto add = [&](int chain, const Words& left, const Words& right) {
          mma<T>(sums[sum][chain], left.words, right.words[2 * j], right.words[2 * j + 1]);
        };
        add(kExact ? 0 : j % kChains, as_mma_operand(a), as_mma_operand(b));
        if constexpr (kExact) add(1, low_part(a), as_mma_operand(b)), add(1, as_mma_operand(a), low_part(b));
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kSums; ++i) {
      const auto pair = array_of<0, 2>([&](int e) {
        const float first = sums[i / 2][0][i % 2 * 2 + e], second = sums[i / 2][kChains - 1][i % 2 * 2 + e];
        return kChains == 1 || (kExact && !isfinite(second)) ? first : first + second;
      });
      store(row + i % 2 * kCoreSide + lane_index() / kQuadLanes, i / 2, unit + lane_index() % kQuadLanes * 2,
            pair);
    }
  }

  int size_, bytes_;
  bool is_exact_, is_whole_;
  SharedRows<T> sources_, weights_;
};

}  // namespace paddle_ops::rnn
