// The geometry of the MMA strategy, which the planner and the kernels share.
//
// A team is a cluster or a lone block, and takes up to eight sequences through all their steps. A block's
// warps have two roles. Each cell warp keeps the recurrent weights of eight hidden units in registers, and
// touches only shared memory. Four mover warps carry the steps' inputs and results, a chunk of steps at a
// time, and can project the input on the way. The layers of a stack are teams of one launch, each a chunk
// behind the one that feeds it.
#pragma once

#include "api/rnn.h"
#include "ops/rnn/mma/fragments.h"

namespace paddle_ops::rnn {

constexpr int kMoverWarps = 4, kMoverThreads = kMoverWarps * kWarpSize;

struct MmaKernel {
  int units;  // of a block
  int depth;  // the largest H. A smaller layer multiplies zeros
  int width;  // the sequences of one cell thread
  Split split;

  constexpr bool is_lone() const { return units == depth; }
  constexpr int smallest_hidden() const { return is_lone() ? depth - 31 : std::max(65, depth - 127); }
  constexpr bool takes_16_bit_layers() const { return is_lone() || split == Split::None; }
  // A block of three warpgroups must move registers from its movers to its cell warps, which takes sm_90a.
  constexpr bool shifts_registers() const { return units > 32 && !is_lone(); }
};

// Blocks of 32 units give the shortest step, and those of 64 take the most sequences at once.
constexpr MmaKernel kMmaKernels[] = {
    {32, 32, 1, Split::Both},  {64, 64, 1, Split::Both},     {64, 64, 2, Split::Weights},
    {64, 64, 1, Split::None},  {32, 128, 1, Split::Weights}, {32, 128, 2, Split::Weights},
    {32, 128, 1, Split::None}, {32, 256, 1, Split::Weights}, {32, 256, 2, Split::Weights},
    {32, 256, 1, Split::None}, {32, 256, 2, Split::None},    {32, 384, 1, Split::None},
    {32, 512, 1, Split::None}, {32, 512, 2, Split::None},    {64, 128, 2, Split::Weights},
    {64, 128, 2, Split::None}, {64, 256, 2, Split::None},    {64, 384, 1, Split::None},
    {64, 384, 2, Split::None},
};

// What a plan chooses at run time. A "ring row" is one step of one sequence.
struct MmaPlan {
  int kernel;        // in kMmaKernels
  int ring_columns;  // a power of two
  int chunk_rows;    // a multiple of kFragmentSide
  int source_bytes;  // room for a row that the movers project, or 0
  bool projects_input;
  bool projects_exactly;  // where TF32 is allowed, only a stack's first layer does

  constexpr int chunk_steps() const { return chunk_rows / ring_columns; }
};

// The movers project kProjectedBytes of a row at a time. The padding keeps an `ldmatrix` free of conflicts.
constexpr int kProjectedBytes = 64;
constexpr int padded_source_stride(int bytes) { return bytes + kPackBytes; }

struct MmaShape {
  MmaKernel kernel;
  CellShape cell;
  bool backward;

  // In a deeper kernel weight_ih would rarely fit, and never paid.
  constexpr bool projects() const { return kernel.depth <= 256 && !cell.is_own; }
  constexpr int cell_warps() const { return kernel.units / kCoreSide; }
  constexpr int cell_threads() const { return cell_warps() * kWarpSize; }
  constexpr int threads() const { return cell_threads() + kMoverThreads; }
  constexpr int columns() const { return kQuadLanes * kernel.width; }
  constexpr int parts() const { return kernel.split == Split::None ? 1 : 2; }

  // Two columns a thread are all sent, which spares each step a branch.
  constexpr int sent_columns(int used) const { return kernel.width == 1 ? used : columns(); }

  // Forward, one vector gives a sum for each gate. Backward, each gate's vector adds to one sum.
  constexpr int vectors() const { return backward ? cell.gates : 1; }
  constexpr int sums() const { return backward ? 1 : cell.gates; }

  // Whether every block gets all the vectors (gather.cuh), or multiplies only its own (scatter.cuh).
  constexpr bool gathers() const { return !backward || kernel.is_lone(); }
  // A thread with one sequence has a column to spare. Folded, its two columns each take half of the depth,
  // and so do the two halves of a fragment. That halves the loads, and an odd gate leaves no half unused.
  constexpr bool folds() const { return gathers() && kernel.width == 1 && kernel.split == Split::None; }
  // A warp's fragments side by side, and one below the other.
  constexpr int depth_steps() const {
    return vectors() * (gathers() ? kernel.depth : kernel.units) / kFragmentSide >> folds();
  }
  constexpr int tiles() const {
    if (folds()) return sums();
    return gathers() ? ceil_div(sums() * parts(), 2) : kernel.depth / kFragmentSide / cell_warps();
  }
  constexpr Fragments fragments() const {
    // With four registers each, these are the most that leave no kernel spilling.
    constexpr int kMostCededFragments = 24;
    const int most_resident = (kernel.shifts_registers() ? 36 : 40) - 2 * (kernel.width - 1) -
                              std::min(kMostCededFragments, ceil_div(cell.extra_values() * kernel.width, 4));
    return {cell_warps(), depth_steps() * tiles() * (gathers() ? 1 : parts()), most_resident};
  }

  // One of two copies of what the cell warps exchange: mbarriers, the vectors, any partial sums, and the
  // parts of any sum over units.
  static constexpr int kVectorsAt = 128;
  constexpr int vector_stride() const { return depth_steps() * kFragmentSide + (gathers() ? 0 : kCoreSide); }
  constexpr int partials_at() const { return kVectorsAt + kMmaColumns * vector_stride() * kHalfBytes; }
  constexpr int unit_sums_at() const {
    return partials_at() + (gathers() ? 0 : kernel.depth * columns() * sizeof(float));
  }
  // An odd multiple of eight parts keeps four sequences in different banks.
  constexpr int unit_sums_stride() const { return round_up(kernel.depth / kCoreSide, kCoreSide) | kCoreSide; }
  constexpr int exchange_bytes() const {
    return unit_sums_at() + (cell.reduces ? columns() * unit_sums_stride() * sizeof(float) : 0);
  }

  // A ring row has floats for each value of a step (see steps.cuh), a byte of the dropout mask for each unit,
  // and a reset flag. Its length spreads four rows over the banks.
  constexpr int ring_values() const { return cell.slots + 1 + backward; }
  constexpr int mask_in_row() const { return ring_values() * kernel.units * sizeof(float); }
  constexpr int flag_in_row() const { return mask_in_row() + kernel.units; }
  constexpr int ring_row_bytes() const { return mask_in_row() + 96; }

  // Shared memory holds the exchange, the spilled weights, the ring, the rows to project and their weights.
  constexpr int staged_at() const { return 2 * exchange_bytes(); }
  constexpr int ring_at() const { return staged_at() + fragments().spilled_bytes(); }
  constexpr int sources_at(const MmaPlan& plan) const {
    return ring_at() + 2 * plan.chunk_rows * ring_row_bytes();
  }
  constexpr int source_weights_at(const MmaPlan& plan) const {
    return sources_at(plan) + plan.chunk_rows * padded_source_stride(plan.source_bytes);
  }
  constexpr int shared_bytes(const MmaPlan& plan) const {
    const int weights = backward ? plan.source_bytes * (kernel.units + kCoreSide)
                                 : cell.gates * kernel.units * padded_source_stride(plan.source_bytes);
    return std::max(plan.source_bytes ? source_weights_at(plan) + weights : sources_at(plan),
                    staged_at() + fragments().staged_bytes());
  }
};

}  // namespace paddle_ops::rnn
