// The geometry of the MMA strategy, which the planner and the kernels share.
//
// A cluster takes up to eight sequences through all their steps. Each block has 32 hidden units, and two
// roles of four warps each. The cell warps keep the block's recurrent weights in registers, in float16, and
// touch only shared memory. The mover warps carry each step's inputs and results, a chunk of steps at a time.
#pragma once

#include "api/arithmetic.h"
#include "api/rnn.h"

namespace paddle_ops::rnn {

constexpr int kMmaUnits = 32, kHalfBytes = size_of(DType::Float16);
constexpr int kCellWarps = 4, kCellThreads = kCellWarps * kWarpSize, kMmaThreads = 2 * kCellThreads;
constexpr int kWarpUnits = kMmaUnits / kCellWarps;
constexpr int kMmaColumns = 8;    // of one MMA
constexpr int kMmaQuadLanes = 4;  // the lanes that share a row of its result, with two columns each

// Rounded weights err alike in every step. A long memory adds that up to 4 times the error of cuDNN, whose
// float32 recurrence is exact for small layers and for few sequences. So float32 weights have a second part
// wherever a block has room for one, and larger layers need enough sequences.
constexpr int kMostSplitBlocks = 8, kFewestSequencesUnsplit = 8;

struct MmaShape {
  CellShape cell;
  bool backward;
  int blocks;  // a multiple of kCellWarps. A smaller cluster multiplies zeros for the blocks that it lacks
  int width;   // the sequences of one cell thread: 1 or 2
  int parts;   // 2 if each weight is the sum of two float16

  constexpr int columns() const { return kMmaQuadLanes * width; }
  // A chunk lasts longer than a read from DRAM, and gives each mover two of its steps.
  constexpr int chunk_steps() const { return 8 / width; }

  // In the ring, a step of a sequence has a row of floats for each of the cell's slots, for the output, and
  // backward for the output's gradient. Its reset flag lies in the padding, which spreads the banks.
  constexpr int ring_values() const { return cell.slots + 1 + backward; }
  constexpr int ring_stride() const { return ring_values() * kMmaUnits + 8; }
  constexpr int ring_bytes() const { return 2 * chunk_steps() * columns() * ring_stride() * sizeof(float); }

  // The block's rows of weight_hh. The padding keeps the eight rows of an `ldmatrix` in different banks.
  constexpr int weight_stride() const { return blocks * kMmaUnits + 8; }
  constexpr int part_size() const { return cell.gates * kMmaUnits * weight_stride(); }

  // One of two copies of what the cell warps exchange. Forward that is h. Backward it is the gates'
  // gradients with their scales, and then each block's partial sums.
  constexpr int operand_stride() const { return cell.gates * kMmaUnits + 8; }
  constexpr int operand_bytes() const {
    return kMmaColumns * kHalfBytes * (backward ? operand_stride() : blocks * kMmaUnits);
  }
  constexpr int exchange_bytes() const {
    return operand_bytes() + backward * blocks * columns() * kMmaUnits * sizeof(float);
  }

  // Shared memory holds the exchange, the ring and the weights, in that order.
  constexpr int ring_at() const { return 2 * exchange_bytes(); }
  constexpr int weights_at() const { return ring_at() + ring_bytes(); }
  constexpr int shared_bytes() const { return weights_at() + parts * part_size() * kHalfBytes; }
};

}  // namespace paddle_ops::rnn
