#include <climits>

#include "ops/softmax/plan.h"

namespace paddle_ops::softmax {

namespace {

RowShape shape_of(const Problem& problem) {
  return {problem.outer * problem.inner, problem.length, pack_width(problem.input_type, problem.output_type),
          int(problem.inner)};
}

RowLoad load_of(const Problem& problem, bool backward) {
  return {backward ? kBackwardValuesPerPack : shape_of(problem).width,
          size_of(problem.input_type) + (backward ? 2 : 1) * size_of(problem.output_type)};
}

}  // namespace

bool suits_rows(const Problem& problem, bool backward) {
  // Wherever they fit, tiles were at least as fast as the column kernel, and up to four times faster.
  constexpr int kMostInner = 1 << 12;
  return problem.inner == 1 ||
         (problem.inner <= kMostInner && fits_tiles(shape_of(problem), load_of(problem, backward)));
}

RowPlan plan_rows(const Problem& problem, bool backward, const DeviceLimits& device) {
  RowPlan plan = paddle_ops::plan_rows(shape_of(problem), load_of(problem, backward), device);
  plan.reversed = backward && plan.strategy != RowStrategy::Tile;
  return plan;
}

ColumnPlan plan_columns(const Problem& problem, const DeviceLimits& device) {
  // With half a line across, an [8192, 1024] tensor takes 70 us instead of 41.
  constexpr int kLineBytes = 128, kBlocksPerSm = 4;
  const int width = problem.inner % kColumnPackWidth == 0 ? kColumnPackWidth : 1;
  const int depth =
      problem.length <= 2 * kShortColumnDepth && width == 1 ? kShortColumnDepth : column_depth(width);
  const int64_t inner_packs = problem.inner / width, packs = problem.outer * inner_packs;

  // At least a cache line across, then as many threads along the axis as it can use.
  const int64_t line = std::clamp(kLineBytes / (width * size_of(problem.input_type)), 1, kWarpSize);
  const int64_t least_across = std::min(line, inner_packs);
  const int along = std::min(ceil_div(problem.length, depth), kColumnThreads / least_across);
  const int across = std::min(packs, kColumnThreads / along / least_across * least_across);

  const int64_t tiles = ceil_div(packs, across), chunk = along * depth;
  const int64_t wanted_slices = std::max<int64_t>(1, device.sm_count * kBlocksPerSm / tiles);
  const int64_t slice_length = round_up(ceil_div(problem.length, wanted_slices), chunk);
  const int slices = ceil_div(problem.length, slice_length);
  return {width,
          depth,
          across,
          along,
          tiles,
          slices,
          slice_length,
          {.grid = tiles * slices,
           .block = across * along,
           .cluster = slices <= device.max_cluster() ? slices : 1},
          Divisor(across),
          Divisor(slices),
          Divisor(std::min<int64_t>(problem.inner, INT_MAX))};
}

}  // namespace paddle_ops::softmax
