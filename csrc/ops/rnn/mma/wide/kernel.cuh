// The wide MMA strategy's kernel. shape.h describes the team.
#pragma once

#include "ops/rnn/mma/wide/product.cuh"

namespace paddle_ops::rnn {

template <class Cell, WideShape kShape, class T>
__device__ void run_wide(const ForwardRecurrence& params, const Plan& plan) {
  using Pair = std::array<float, 2>;
  const Layer& layer = params.layer;
  const unsigned job = blockIdx.x / plan.blocks;
  const Owner first(layer, Window(), Gates{layer.hidden, false}, plan, job, threadIdx.x % kQuadLanes * 2,
                    cluster_rank() * kWideUnits + threadIdx.x / kQuadLanes);
  const bool has_unit = first.unit < layer.hidden;
  const auto is_used = [&](int tile) { return tile == 0 || tile * kMmaColumns < plan.columns; };
  // Calls `body(owner, tile, e)` for the thread's sequences.
  const auto for_sequences = [&](auto body) {
#pragma unroll
    for (int i = 0; i < 2 * kWideTiles; ++i) {
      Owner owner = first;
      owner.sequence += i / 2 * kMmaColumns + i % 2;
      if (has_unit && is_used(i / 2) && owner.sequence < layer.sequences.batch) body(owner, i / 2, i % 2);
    }
  };

  WideProduct<kShape, T> product(layer, plan, first.direction);
  const WideInputs<Cell, kShape, T> inputs(params, plan, job, cluster_rank() * kWideUnits);
  inputs.start();

  Slots<Cell, std::array<float, 1>> own_biases{};
  if (has_unit) own_biases = load_biases<Cell, T, 1>(layer, first.direction, first.unit);
  const auto biases = array_of<0, kShape.cell.slots>(
      [&](int slot) { return Pair{own_biases[slot][0], own_biases[slot][0]}; });
  States<Cell, Pair> states[kWideTiles] = {};
  for_sequences([&](const Owner& owner, int tile, int e) {
    if (inputs.record(-1, tile).resets[e]) return;
    const auto own = owner.load_states<T, Cell, 1>(layer, nullptr, layer.initial_states);
    for (int i = 0; i < kShape.cell.states; ++i) states[tile][i][e] = own[i][0];
  });
  const auto outputs = [&] { return array_of<0, kWideTiles>([&](int tile) { return states[tile][0]; }); };

  product.send(outputs());
  const int steps = inputs.steps();
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    WideSums<kShape> projected, recurrent;
    inputs.project(step, projected);
    product.await();
    __syncthreads();
    product.multiply(recurrent, outputs());

    ForwardStep<Cell, Pair, kShape.split == Split::None> cells[kWideTiles];
#pragma unroll
    for (int tile = 0; tile < kWideTiles; ++tile) {
      auto& cell = cells[tile] = {};
      if (!is_used(tile)) continue;
      cell = {biases, [&](int gate) { return projected.pair(gate, tile); }};
      cell.finish(CellOptions::torchs(), array_of<0, kShape.cell.gates>([&](int gate) {
                    return cell.addends()[gate] + recurrent.pair(gate, tile);
                  }),
                  states[tile]);
      const auto [rows, resets] = inputs.record(step, tile);
      states[tile] =
          choose_each(std::array{rows[0] >= 0, rows[1] >= 0},
                      choose_each(std::array{resets[0] != 0, resets[1] != 0}, {}, cell.next), states[tile]);
    }
    inputs.land(step + 2);
    product.send(outputs());

    // The fence in `send` would wait for these.
    inputs.fetch(step + 3);
#pragma unroll
    for (int tile = 0; tile < kWideTiles; ++tile) {
      if (!is_used(tile)) break;
      const StepRecord record = inputs.record(step, tile);
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        for_results<Cell, T>(params, first, record.rows[e], [&](int value, T* destination) {
          const int width = value == kOutputValue<Cell> ? layer.output_width() : layer.hidden;
          store_values_if(record.rows[e] >= 0 & first.unit < width, destination,
                          std::array{cells[tile].result(value)[e]});
        });
      }
    }
  }
  product.await();

  for_sequences([&](const Owner& owner, int tile, int e) {
    owner.store_states<T>(layer, nullptr, params.final_states, array_of<0, kShape.cell.states>([&](int i) {
                            return std::array{states[tile][i][e]};
                          }));
  });
  await_copies<0>();
  cluster_sync();  // a block must outlive what it sends
}

template <class Cell, class T, int kDepth, Split kSplit>
__global__ void __launch_bounds__(kWideThreads, 1)
    mma_wide(PADDLE_OPS_GRID_CONSTANT ForwardRecurrence params, PADDLE_OPS_GRID_CONSTANT Plan plan) {
  if constexpr (kHasSm90a) {
    await_previous_kernel();
    run_wide<Cell, WideShape{Cell::shape(), kDepth, kSplit}, T>(params, plan);
  }
}

}  // namespace paddle_ops::rnn
