// Sums over all units of a sequence, for a cell that has a norm.
//
// Each warp sends the sum of its own units to every block, whose warps then add up all parts in one order.
// A warp can be one sum ahead of another and no more, so two copies suffice.
#pragma once

#include "ops/rnn/mma/cluster/cells.cuh"

namespace paddle_ops::rnn {

template <MmaShape kShape>
class UnitSums {
 public:
  __device__ UnitSums(const Team<kShape>& team, int column, int unit)
      : mbarrier_(dynamic_shared() + sizeof(Mbarrier)),
        sent_(part(column, (team.first_unit() + unit) / kPeers)),
        received_(part(column, peer())),
        blocks_(team.plan.blocks),
        expected_bytes_(
            threadIdx.x == 0 ? blocks_ * kShape.kernel.units / kPeers * kShape.columns() * sizeof(float) : 0),
        has_unit_(team.first_unit() + unit < team.params.layer.hidden) {}

  __device__ void sum(UnitsOf<kShape>& units) {
    ++count_, copy_ ^= kShape.exchange_bytes();
    exchange(over_peers(zero_if(!has_unit_, units)));
    units = {};
#pragma unroll
    for (int first = 0; first < kParts; first += kPeers) {
      if (kParts % kPeers == 0 || first + peer() < kParts)
        units = units + load_values<kWidth>(received_.at<float>(copy_) + first * kWidth);
    }
    units = over_peers(units);
  }

 private:
  // Peers are the lanes of a warp that have the same sequences.
  static constexpr int kPeers = kShape.gathers() ? kCoreSide : kWarpSize, kPeersApart = kWarpSize / kPeers;
  static constexpr int kWidth = kShape.kernel.width, kParts = kShape.kernel.depth / kPeers;

  __device__ static int peer() { return lane_index() / kPeersApart; }
  __device__ static float* part(int column, int index) {
    return reinterpret_cast<float*>(dynamic_shared() + kShape.unit_sums_at()) +
           (column * kShape.unit_sums_stride() + index) * kWidth;
  }

  __device__ static UnitsOf<kShape> over_peers(UnitsOf<kShape> units) {
#pragma unroll
    for (int distance = kPeersApart; distance < kWarpSize; distance *= 2)
      units = units + map(units, [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); });
    return units;
  }

  __device__ void exchange(const UnitsOf<kShape>& own) {
    if constexpr (kShape.kernel.is_lone()) {
      if (peer() == 0) store_values(sent_.at<float>(copy_), own);
      sync_threads<2, kShape.cell_threads()>();
    } else {
      Mbarrier& mbarrier = *mbarrier_.at<Mbarrier>(copy_);
#pragma unroll
      for (int first = 0; first < kShape.kernel.depth / kShape.kernel.units; first += kPeers) {
        if (first + peer() < blocks_) mbarrier.store_async(first + peer(), sent_.at<float>(copy_), own);
      }
      mbarrier.expect_bytes(expected_bytes_, expected_bytes_ != 0);
      mbarrier.wait_for_cluster(count_ / 2);
    }
  }

  PinnedShared mbarrier_, sent_, received_;
  int blocks_, expected_bytes_;
  bool has_unit_;
  unsigned count_ = ~0u;  // the number of the last sum
  int copy_ = 0;
};

}  // namespace paddle_ops::rnn
