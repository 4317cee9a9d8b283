// The MMA grid strategy's kernel, for both passes. shape.h describes the team.
#pragma once

#include "ops/rnn/mma/grid/owners.cuh"

namespace paddle_ops::rnn {

constexpr int kProductRegisters = 168, kOwnerRegisters = 2 * 128 - kProductRegisters;  // all start with 128

template <class Cell, class Recurrence, int kDepth, Split kSplit>
__global__ void __launch_bounds__(kGridThreads, 1)
    mma_grid(PADDLE_OPS_GRID_CONSTANT Recurrence params, PADDLE_OPS_GRID_CONSTANT Plan plan,
             unsigned first_job, char* exchange) {
  constexpr MmaGridShape kShape{Cell::shape(), std::is_same_v<Recurrence, BackwardRecurrence>, kDepth,
                                kSplit};
  if constexpr (kHasAsyncCopy) {
    await_previous_kernel();
    const GridTeam<kShape> team(params.layer, plan, first_job, exchange);
    const float weight_unscale = team.stage_weights();
    const DType dtype = kSplit == Split::None ? params.layer.dtype : DType::Float32;
    const int first_thread = __shfl_sync(kAllLanes, threadIdx.x, 0);
    if (first_thread < kProductThreads) {
      if constexpr (kHasSm90a) grow_registers<kProductRegisters>();
      with_narrow_type(dtype, [&]<class T>() { run_products<T>(team, weight_unscale); });
    } else {
      if constexpr (kHasSm90a) shrink_registers<kOwnerRegisters>();
      team.meet();
      const int group = (first_thread - kProductThreads) / kOwnerThreads;
      if (!team.has_owners() || group >= plan.owner_groups) return;
      with_narrow_type(dtype, [&]<class T>() { TileOwner<Cell, kShape, T>(params, team, group).run(); });
    }
  }
}

}  // namespace paddle_ops::rnn
