// The one reduction under softmax and the norms.
//
// Within a block: shuffles, then shared memory and one barrier if a row has several warps. Across the
// blocks of a row, each sends a Summary of its slice, once: to its cluster's mbarriers, to a board in L2 that
// the others poll, or to global memory between two passes. A Summary is a small struct with
// `static Summary empty()` and `static Summary combine(Summary part, Group& group)`, written with the group's
// `sum` and `max`. Every thread of the block must make every call.
#pragma once

#include "device/pack.cuh"
#include "device/reduce.cuh"
#include "rows/board.cuh"

namespace paddle_ops {

// The global memory through which a row's blocks meet, if they are not a cluster.
template <class Summary>
struct Summaries {
  Summary* of_slices = nullptr;  // TwoPass: [rows, slices]
  // TwoPass: their totals, if a row has more slices than a block has threads.
  const Summary* of_rows = nullptr;
  bool measuring = false;     // TwoPass: the first pass
  uint64_t* board = nullptr;  // Grid: a RowBoard for each team, zeroed
};

// Only kernels that can run RowStrategy::Grid carry its code.
template <class Summary, bool kCooperates = false>
class RowTeam : public ThreadGroup {
 public:
  __device__ RowTeam(const RowPlan& plan, const Summaries<Summary>& summaries)
      : ThreadGroup(plan.lanes, plan.by_lanes.divide(threadIdx.x)), plan_(plan), summaries_(summaries) {
    if (plan.strategy != RowStrategy::Cluster) return;
    Mbarrier::init_all(inbox().mbarriers, 2);
    cluster_arrive();  // awaited before the first send, with the row's loads in between
  }

  // True in the first of two passes, where `whole_row` only records its argument.
  __device__ bool only_measures() const { return summaries_.measuring; }

  __device__ Summary whole_row(const Summary& of_slice, int64_t row, int slice) {
    if (plan_.slices == 1) return of_slice;
    if (plan_.strategy == RowStrategy::Cluster) return through_mbarriers(of_slice, slice);
    if (only_measures()) {
      if (threadIdx.x == 0) summaries_.of_slices[row * plan_.slices + slice] = of_slice;
      return of_slice;
    }
    if (summaries_.of_rows) return summaries_.of_rows[row];

    if (kCooperates && plan_.strategy == RowStrategy::Grid) {
      const RowBoard<Summary> board(plan_, summaries_.board);
      const unsigned round = exchanges_++;
      board.post(round, of_slice, slice);
      return board.total(round, board.look(round), *this);
    }
    return Summary::combine(threadIdx.x < plan_.slices
                                ? summaries_.of_slices[row * plan_.slices + threadIdx.x]
                                : Summary::empty(),
                            *this);
  }

 private:
  struct Inbox {
    Mbarrier mbarriers[2];
    alignas(kPackBytes) Summary slots[2][kMaxClusterSize];
  };

  __device__ static Inbox& inbox() {
    __shared__ Inbox inbox;
    return inbox;
  }

  // A peer is at most one exchange ahead, so two sets of slots are enough.
  __device__ Summary through_mbarriers(const Summary& of_slice, int slice) {
    if (exchanges_ == 0) {
      cluster_wait();
    } else {
      __syncthreads();  // this block has read the slots that its next send lets a peer reuse
    }
    Mbarrier& mbarrier = inbox().mbarriers[exchanges_ % 2];
    Summary* slots = inbox().slots[exchanges_ % 2];
    if (threadIdx.x == 0) mbarrier.expect_bytes(plan_.slices * sizeof(Summary));
    if (threadIdx.x < plan_.slices) mbarrier.store_async(threadIdx.x, &slots[slice], of_slice);
    mbarrier.wait_for_cluster(exchanges_++ / 2);

    const int peer = threadIdx.x % kMaxClusterSize;
    ThreadGroup peers(kMaxClusterSize);
    return Summary::combine(peer < plan_.slices ? slots[peer] : Summary::empty(), peers);
  }

  const RowPlan& plan_;
  const Summaries<Summary>& summaries_;
  unsigned exchanges_ = 0;
};

// The team of a row in a tile, which is within a warp.
struct TileTeam : ThreadGroup {
  __device__ explicit TileTeam(const RowPlan& plan) : ThreadGroup(min(plan.lanes, kWarpSize)) {}

  __device__ static bool only_measures() { return false; }

  template <class Summary>
  __device__ static Summary whole_row(const Summary& of_slice, int64_t, int) {
    return of_slice;
  }
};

}  // namespace paddle_ops
