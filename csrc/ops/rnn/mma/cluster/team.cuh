// A block's start: its place in the launch, and its weights.
#pragma once

#include "ops/rnn/mma/cluster/shape.h"
#include "ops/rnn/mma/steps.cuh"
#include "ops/rnn/mma/weights.cuh"

namespace paddle_ops::rnn {

// A stack's counters, which start at zero. Each team has a line of them, after one for the tickets.
constexpr int kCountersPerTeam = 32;

// See weights.cuh. A gathering warp has its own eight units, and a fragment's two halves are two of their
// gates, the two parts of one, or folded. A scattering warp has 16 units of every second block.
template <MmaShape kShape>
struct WeightLayout {
  static constexpr bool kKeepsBfloat16 = false;
  static constexpr int kGates = kShape.cell.gates, kUnits = kShape.kernel.units,
                       kColumns = kShape.kernel.depth;
  static constexpr int kParts = kShape.parts();
  static constexpr bool kTransposed = kShape.backward;
  static constexpr Fragments kFragments = kShape.fragments();

  __device__ static Place place(int part, int gate, int row, int column) {
    constexpr int kTiles = kShape.tiles(), kWarps = kShape.cell_warps();
    const int depth = kShape.backward ? gate * kWarps + row : column;
    if constexpr (kShape.gathers()) {
      const int warp = kShape.backward ? column : row, sum = kShape.backward ? 0 : gate,
                half = sum * kParts + part;
      if constexpr (kShape.folds()) return {warp, depth / 4 * kTiles + sum, depth % 4};
      return {warp, depth / 2 * kTiles + half / 2, depth % 2 * 2 + half % 2};
    }
    return {column / 2 % kWarps, (depth / 2 * kParts + part) * kTiles + column / 2 / kWarps,
            depth % 2 * 2 + column % 2};
  }
};

// A team has one job of one layer: a tile of the batch, in one direction.
template <MmaShape kShape>
struct Team {
  static constexpr bool kIsLone = kShape.kernel.is_lone();
  using Recurrence = std::conditional_t<kShape.backward, BackwardRecurrence, ForwardRecurrence>;

  const Pipeline<Recurrence>& pipeline;
  const Plan& plan;
  int rank;
  unsigned ticket, stage, job;
  const Recurrence& params;
  float weight_unscale;

  // The whole block calls this.
  __device__ Team(const Pipeline<Recurrence>& pipeline, const Plan& plan)
      : pipeline(pipeline),
        plan(plan),
        rank(kIsLone ? 0 : cluster_rank()),
        ticket(take_ticket()),
        stage(ticket % plan.layers),
        job(ticket / plan.layers),
        params(pipeline.stages[stage]) {
    // Nobody sends for the blocks and sequences that a team lacks.
    for (int at = threadIdx.x * kPackBytes; at < kShape.staged_at(); at += kShape.threads() * kPackBytes)
      *reinterpret_cast<uint4*>(dynamic_shared() + at) = {};
    weight_unscale = stage_weights<WeightLayout<kShape>, kShape.threads()>(
        params.layer, {.direction = int(job % params.layer.directions), .unit = first_unit()}, staged());
    if constexpr (!kIsLone) {
      for (int copy = 0; copy < 2; ++copy)
        Mbarrier::init_all(reinterpret_cast<Mbarrier*>(dynamic_shared() + copy * kShape.exchange_bytes()),
                           1 + kShape.cell.reduces);
      cluster_sync();
    }
  }

  __device__ static char* staged() { return dynamic_shared() + kShape.staged_at(); }
  // Both roles meet once the weights have left the ring's room, and then between chunks. They do so twice
  // for racecheck, which overlooks one barrier of all threads if it follows a barrier of one role.
  __device__ static void meet() { sync_roles<kShape.threads()>(1), sync_roles<kShape.threads()>(1); }

  __device__ int first_unit() const { return rank * kShape.kernel.units; }
  __device__ Owner owner(int column, int unit) const {
    return {params.layer, params.window,      Gates{params.layer.hidden, false}, plan, job,
            column,       first_unit() + unit};
  }

  __device__ int sent_columns() const { return kShape.sent_columns(plan.columns); }

  // One for each block. The team of the stage before has the line before.
  __device__ unsigned* counters() const {
    return pipeline.counters + (1 + int64_t(ticket)) * kCountersPerTeam;
  }

 private:
  // A team waits only for the one with the ticket before, which has therefore started. So a stack finishes
  // however few of its teams the card holds at once, and in whatever order it starts them.
  __device__ unsigned take_ticket() const {
    __shared__ unsigned taken;
    await_previous_kernel();
    if (plan.layers == 1) return blockIdx.x / plan.blocks;
    if (rank == 0 && threadIdx.x == 0) taken = atomicAdd(pipeline.counters, 1);
    kIsLone ? __syncthreads() : cluster_sync();
    return __shfl_sync(kAllLanes, kIsLone ? taken : load_from_peer(&taken, 0), 0);
  }
};

}  // namespace paddle_ops::rnn
