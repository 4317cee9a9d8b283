#include "softmax/softmax.h"

namespace paddle_ops::softmax {

RowPlan plan_rows(const Problem& problem, bool backward, const DeviceLimits& device) {
  const RowShape matrix{problem.outer, problem.length, pack_width(problem.input_type, problem.output_type)};
  return paddle_ops::plan_rows(matrix, backward ? kBackwardValuesPerPack : matrix.width, device);
}

ColumnPlan plan_columns(const Problem& problem, const DeviceLimits& device) {
  // With half a line across, an [8192, 1024] tensor takes 70 us instead of 41.
  constexpr int kLineBytes = 128, kBlocksPerSm = 4;
  const int width = problem.inner % kColumnPackWidth == 0 ? kColumnPackWidth : 1;
  const int64_t inner_packs = problem.inner / width, packs = problem.outer * inner_packs;

  // At least a cache line across, then as many threads along the axis as it can use.
  const int64_t line = std::clamp(kLineBytes / (width * size_of(problem.input_type)), 1, kWarpSize);
  const int64_t least_across = std::min(line, inner_packs);
  const int along = std::min(ceil_div(problem.length, kColumnDepth), kColumnThreads / least_across);
  const int across = std::min(packs, kColumnThreads / along / least_across * least_across);

  const int64_t tiles = ceil_div(packs, across), chunk = along * kColumnDepth;
  const int64_t wanted_slices = std::max<int64_t>(1, device.sm_count * kBlocksPerSm / tiles);
  const int64_t slice_length = round_up(ceil_div(problem.length, wanted_slices), chunk);
  const int slices = ceil_div(problem.length, slice_length);
  return {
      width, across, along, tiles, slices, slice_length, {.grid = tiles * slices, .block = across * along}};
}

}  // namespace paddle_ops::softmax
