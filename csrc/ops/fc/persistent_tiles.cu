// fc in 16 bits on Hopper, for an output of many tiles. A block takes tile after tile.
//
// One warp feeds a TilePipeline, and two warpgroups multiply. They add the bias, leave the preactivation in
// shared memory, and start the next tile at once. Meanwhile the finishing warps activate and store it, so
// the activation costs nothing but on the last tile, where all help. Two mbarriers pass that memory
// back and forth. Any sizes.
#include "device/activation.cuh"
#include "ops/fc/kernels.h"
#include "ops/fc/tile_operands.cuh"

namespace paddle_ops::fc {
namespace {

constexpr int kRows = kPersistentRows, kGroups = kRows / kBoxRows;
constexpr int kConsumers = kGroups * kWarpgroupThreads;

struct Corner {
  int row, column;
};

// Tiles are counted down bands of a few rows, so that those in progress share their operands in L2.
__device__ Corner locate(const Problem& problem, const TileOperands& operands, const Plan& plan,
                         unsigned tile) {
  const unsigned strip = tile / kBandRows, band = plan.by_column_tiles.divide(strip),
                 first = band * kBandRows;
  const unsigned within = tile - first * unsigned(plan.column_tiles), height = plan.row_tiles - first;
  const unsigned column = height >= kBandRows ? within / kBandRows : plan.by_last_band.divide(within);
  const unsigned row = first + within - column * min(height, unsigned(kBandRows));
  return {operands.first_row(problem, row * kRows), int(column * plan.tile_columns)};
}

// A consumer's share of a tile's bias: a warp holds all of it, two neighbours of each box to a lane.
template <class T, int kBoxes>
class Bias {
 public:
  __device__ Bias(const ForwardParams& params, int first_column) {
#pragma unroll
    for (int i = 0; i < 2 * kBoxes; ++i) {
      const int column = first_column + i / 2 * kBoxRows + threadIdx.x % kWarpSize * 2 + i % 2;
      values_[i] = {};
      if (params.bias && column < params.problem.columns())
        values_[i] = load_pack<1>(static_cast<const T*>(params.bias) + column);
    }
  }

  // The bias of the lane's two columns, in that group of eight columns.
  __device__ Values<T, 2> operator[](int eight) const {
    const uint32_t pair = values_[eight / 8 * 2].words[0] | values_[eight / 8 * 2 + 1].words[0] << 16;
    return widen(Pack<T, 2>{__shfl_sync(kAllLanes, pair, eight % 8 * 4 + threadIdx.x % 4)});
  }

 private:
  Pack<T, 1> values_[2 * kBoxes];
};

// Calls `body.operator()<kActivation>()`, so that a loop in it need not branch.
template <class Body>
__device__ void with_activation(Activation activation, Body body) {
  using enum Activation;
  switch (activation) {
    case Identity: return body.template operator()<Identity>();
    case Relu: return body.template operator()<Relu>();
    case Sigmoid: return body.template operator()<Sigmoid>();
    case Tanh: return body.template operator()<Tanh>();
    case Gelu: return body.template operator()<Gelu>();
    case GeluTanh: return body.template operator()<GeluTanh>();
    case Silu: return body.template operator()<Silu>();
  }
}

// From shared memory to the output, by `threads` threads of which this is number `thread`. A thread keeps its
// columns: one pack of them, or if the rows are not whole packs, every 32nd.
template <class T, int kColumns, int kWidth, Activation kActivation>
__device__ void finish_tile_as(const ForwardParams& params, const T* staged, Corner corner, int thread,
                               int threads) {
  constexpr int kAcross = kWidth > 1 ? kColumns / kWidth : kWarpSize, kPieces = kColumns / kWidth / kAcross;
  const int width = params.problem.columns(), rows = min(kRows, int(params.problem.rows()) - corner.row);
  const int down = threads / kAcross, first = unsigned(thread) / kAcross,
            column = (thread - first * kAcross) * kWidth;
  const int columns_left = first < down ? width - corner.column - column : 0;
  int64_t at = int64_t(corner.row + first) * width + corner.column + column;
#pragma unroll(kWidth > 1 ? 2 : 1)
  for (int row = first; row < rows && columns_left > 0; row += down, at += int64_t(down) * width) {
    Pack<T, kWidth> packs[kPieces];
    for (int i = 0; i < kPieces; ++i)
      packs[i] = load_pack<kWidth>(staged + row * sums_stride(kColumns) + column + i * kAcross);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const bool exists = i * kAcross < columns_left;
      store_if(exists && params.preactivation, static_cast<T*>(params.preactivation) + at + i * kAcross,
               packs[i]);
      store_if(
          exists, static_cast<T*>(params.output) + at + i * kAcross,
          kActivation == Activation::Identity ? packs[i] : narrow<T>(activate(kActivation, widen(packs[i]))));
    }
  }
}

template <class T, int kColumns>
__device__ void finish_tile(const ForwardParams& params, const T* staged, Corner corner, int thread,
                            int threads) {
  with_activation(params.problem.activation, [&]<Activation kActivation>() {
    if (params.problem.columns() % kPackWidth<T> == 0) {
      finish_tile_as<T, kColumns, kPackWidth<T>, kActivation>(params, staged, corner, thread, threads);
    } else {
      finish_tile_as<T, kColumns, 1, kActivation>(params, staged, corner, thread, threads);
    }
  });
  __syncwarp();
}

template <class T, int kBoxes, bool kDepthMajor>
__global__ void __launch_bounds__(persistent_threads(kBoxes), 1)
    persistent_tiles(PADDLE_OPS_GRID_CONSTANT ForwardParams params,
                     PADDLE_OPS_GRID_CONSTANT TileOperands operands, PADDLE_OPS_GRID_CONSTANT Plan plan) {
  using Pipeline = TilePipeline<T, kGroups, kBoxes, kDepthMajor>;
  constexpr int kColumns = kBoxes * kBoxRows, kWorkers = persistent_threads(kBoxes) - kWarpSize;
  static_assert(kWorkers > kConsumers, "some warps must be left to finish");
  const unsigned tiles = plan.row_tiles * plan.column_tiles;
  __shared__ Mbarrier is_staged, is_finished;
  if (threadIdx.x == 0) is_staged.init(kConsumers), is_finished.init(kWorkers - kConsumers);
  Pipeline pipeline(plan.stages);
  if (pipeline.is_producer()) prefetch_map(operands.input), prefetch_map(operands.weight);
  T* staged = reinterpret_cast<T*>(pipeline.memory_after());
  await_previous_kernel();

  if (pipeline.is_producer()) {
    for (unsigned tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      const Corner corner = locate(params.problem, operands, plan, tile);
      operands.feed(pipeline, corner.row, corner.column, 0, plan.steps);
    }
  }
  for (unsigned tile = blockIdx.x, round = 0; tile < tiles && pipeline.warp() != kConsumers / kWarpSize;
       tile += gridDim.x, ++round) {
    const Corner corner = locate(params.problem, operands, plan, tile);
    const bool is_last = tile + gridDim.x >= tiles;
    if (pipeline.is_consumer()) {
      const Bias<T, kBoxes> bias(params, corner.column);
      typename Pipeline::Sums sums = {};
      pipeline.multiply(sums, plan.steps);
      is_finished.wait(round - 1);  // the tile before has left `staged`
      T* own = staged + pipeline.first_row() * sums_stride(kColumns) + pipeline.first_column();
#pragma unroll
      for (int i = 0; i < kColumns / 8; ++i) {
        const auto pair = bias[i];
        for (int half = 0; half < 2; ++half) {
          store_values(own + 8 * half * sums_stride(kColumns) + 8 * i,
                       std::array{sums[i][2 * half] + pair[0], sums[i][2 * half + 1] + pair[1]});
        }
      }
      is_staged.arrive();
      if (!is_last) continue;
    }
    is_staged.wait(round);
    // The block's warps are the consumers, the producer, and the finishers. As workers the finishers are
    // numbered first, since the consumers join them only for the last tile.
    const int worker = (threadIdx.x + kWorkers - kConsumers) % (kWorkers + kWarpSize);
    finish_tile<T, kColumns>(params, staged, corner, worker, is_last ? kWorkers : kWorkers - kConsumers);
    if (!is_last) is_finished.arrive();
  }
}

}  // namespace

void run_persistent_tiles(Context& context, const ForwardParams& params, const Plan& plan) {
  with_tile_types(params.problem, [&]<class T, bool kDepthMajor>() {
    with_constant<1, 2, 3, 4>(plan.tile_columns / kBoxRows, [&]<int kBoxes>() {
      launch(context, "fc_persistent_tiles", persistent_tiles<T, kBoxes, kDepthMajor>, plan.shape, params,
             {params.problem, plan}, plan);
    });
  });
}

}  // namespace paddle_ops::fc
