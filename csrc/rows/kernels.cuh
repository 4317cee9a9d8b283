// Kernels for a pass that turns each row of one or two tensors into a row of a third, under any plan of
// `plan_rows`. A team reads its row once and holds it in registers.
//
// A Pass names its Params, Summary, Input and Output, and gives `inputs(params)` and `output(params)`. Its
// `Thread<Slice>` is built from the params and a thread's first slice, and is then called for each row as
// `thread(slice, team, inputs, output)`.
#pragma once

#include "rows/launch.cuh"
#include "rows/tile.cuh"

namespace paddle_ops {

// Most of a Pass whose params name one `input` and an `output`.
template <class PassParams, class In, class Out>
struct UnaryPass {
  using Params = PassParams;
  using Input = In;
  using Output = Out;
  static constexpr int kValuesPerPack = kPackWidth<In, Out>;

  __device__ static std::array<const In*, 1> inputs(const Params& params) {
    return {static_cast<const In*>(params.input)};
  }
  __device__ static Out* output(const Params& params) { return static_cast<Out*>(params.output); }
};

template <class Pass, class Slice, bool kWalks>
__global__ void __launch_bounds__(kMaxRowThreads)
    rows(typename Pass::Params params, RowPlan plan, Summaries<typename Pass::Summary> summaries) {
  RowTeam<typename Pass::Summary, kWalks> team(plan, summaries);
  int64_t rows_before = 0;
  do {
    // Pinned, or the compiler would keep every part's addresses from row to row, and spill.
    const Slice slice(plan, rows_before, kWalks ? pin(threadIdx.x) : threadIdx.x);
    // Of two inputs, the first is a gradient that the kernel before has just left in L2.
    if (!kWalks && blockIdx.x < plan.first_wave) slice.prefetch(Pass::inputs(params).back());
    if (rows_before == 0) await_previous_kernel();
    if (kWalks && !slice.exists()) return;
    typename Pass::Thread<Slice>(params, slice)(slice, team, Pass::inputs(params), Pass::output(params));
    rows_before += plan.by_slices.divide(gridDim.x);
  } while (kWalks);
}

template <class Pass, int kValues>
__global__ void __launch_bounds__(kTileThreads) tiles(typename Pass::Params params, RowPlan plan) {
  const int columns = plan.matrix.columns;
  RowTile tile(plan, blockIdx.x);
  TileTeam team(plan);
  await_previous_kernel();

  auto inputs = Pass::inputs(params);
  for (auto& input : inputs) input = tile.stage(input, columns);
  auto* output = tile.reserve<typename Pass::Output>(columns);
  const typename Pass::Thread<TileSlice<kValues>> thread(params, TileSlice<kValues>::in_tile(plan, 0, 0, 0));
  tile.for_each_row<kValues>([&](const auto& slice) { thread(slice, team, inputs, output); });
  tile.write(Pass::output(params), output, columns);
}

template <class Pass>
void run_row_pass(Context& context, const RowKernelNames& names, const RowPlan& plan,
                  const typename Pass::Params& params) {
  constexpr int kWidth = kPackWidth<typename Pass::Input, typename Pass::Output>,
                kMostPacks = max_row_packs(Pass::kValuesPerPack);
  if (plan.strategy == RowStrategy::Tile) {
    return with_tile_values(plan, [&]<int kValues>() {
      launch(context, names[int(plan.strategy)], tiles<Pass, kValues>, plan.shape, params, plan);
    });
  }
  with_constant<false, true>(plan.matrix.is_ragged(), [&]<bool kRagged>() {
    if (plan.strategy == RowStrategy::Grid) {
      const auto kernel = rows<Pass, RowSlice<kWidth, kMostPacks, kRagged>, true>;
      return launch_rows(context, names, kernel, plan, params, kernel);
    }
    with_constant<2, 3, 4, kMostPacks>(plan.packs, [&]<int kPacks>() {
      launch_rows(context, names, rows<Pass, RowSlice<kWidth, kPacks, kRagged>, false>, plan, params);
    });
  });
}

}  // namespace paddle_ops
