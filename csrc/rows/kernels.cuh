// Kernels for a pass that reduces each row and then writes it, under any plan of `plan_rows`. A team reads
// its row once and holds it in registers. streams.cuh has the passes that do only one of the two.
//
// A Pass names its Params, Summary, Input and Output. It gives an array of `inputs(params)`, of which any but
// the last may be null, and a tuple of `outputs(params)`, of which any but the first may be. Its
// `Thread<Slice>` is built from the params and a thread's first slice, and is then called for each row as
// `thread(slice, team, inputs, outputs)`.
#pragma once

#include <tuple>

#include "rows/launch.cuh"
#include "rows/tile.cuh"

namespace paddle_ops {

template <class Pass, class Slice, bool kWalks>
__global__ void __launch_bounds__(kMaxRowThreads)
    rows(typename Pass::Params params, RowPlan plan, Summaries<typename Pass::Summary> summaries) {
  RowTeam<typename Pass::Summary, kWalks> team(plan, summaries);
  int64_t rows_before = 0;
  do {
    // Pinned, or the compiler would keep every part's addresses from row to row, and spill.
    const Slice slice(plan, rows_before, kWalks ? pin(threadIdx.x) : threadIdx.x);
    // The first of two inputs is what the kernel before has just left in L2.
    if (!kWalks && blockIdx.x < plan.first_wave) slice.prefetch(Pass::inputs(params).back());
    if (rows_before == 0) await_previous_kernel();
    if (kWalks && !slice.exists()) return;
    typename Pass::Thread<Slice>(params, slice)(slice, team, Pass::inputs(params), Pass::outputs(params));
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
  for (auto& input : inputs) input = input ? tile.stage(input, columns) : nullptr;
  const auto outputs = Pass::outputs(params);
  auto copies = outputs;
  const auto for_each_output = [&](auto body) {
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      (body(std::get<kIndex>(outputs), std::get<kIndex>(copies)), ...);
    }(std::make_index_sequence<std::tuple_size_v<decltype(copies)>>());
  };
  for_each_output([&]<class T>(T* output, T*& copy) { copy = output ? tile.reserve<T>(columns) : nullptr; });
  const typename Pass::Thread<TileSlice<kValues>> thread(params, TileSlice<kValues>::in_tile(plan, 0, 0, 0));
  tile.for_each_row<kValues>([&](const auto& slice) { thread(slice, team, inputs, copies); });
  for_each_output([&](auto* output, auto* copy) {
    if (output) tile.write(output, copy, columns);
  });
}

// With `kWholePacks`, the kernels for ragged rows are not compiled.
template <class Pass, bool kWholePacks = false>
void run_row_pass(Context& context, const RowKernelNames& names, const RowPlan& plan,
                  const typename Pass::Params& params) {
  constexpr int kWidth = kPackWidth<typename Pass::Input, typename Pass::Output>,
                kMostPacks = max_row_packs(Pass::kValuesPerPack);
  const auto run_rows = [&]<bool kRagged>() {
    if (plan.strategy == RowStrategy::Grid) {
      const auto kernel = rows<Pass, RowSlice<kWidth, kMostPacks, kRagged>, true>;
      return launch_rows(context, names, kernel, plan, params, kernel);
    }
    constexpr bool kStaysPacked = !kRagged && requires { requires Pass::kStaysPacked; };
    with_constant<2, 3, 4, kStaysPacked ? kOddPacks : 4, kMostPacks>(plan.packs, [&]<int kPacks>() {
      launch_rows(context, names, rows<Pass, RowSlice<kWidth, kPacks, kRagged>, false>, plan, params);
    });
  };
  if constexpr (kWholePacks) {
    with_constant<false>(plan.matrix.is_ragged(), run_rows);
  } else if (plan.strategy == RowStrategy::Tile) {
    with_tile_values(plan, [&]<int kValues>() {
      launch(context, names[int(plan.strategy)], tiles<Pass, kValues>, plan.shape, params, plan);
    });
  } else {
    with_constant<false, true>(plan.matrix.is_ragged(), run_rows);
  }
}

}  // namespace paddle_ops
