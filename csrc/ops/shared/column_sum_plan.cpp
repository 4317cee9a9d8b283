#include "ops/shared/column_sum.h"

namespace paddle_ops {

ColumnSumPlan plan_column_sums(int64_t rows, int64_t columns, DType dtype, const DeviceLimits& device) {
  constexpr int kBlocksPerSm = 4, kMinRowsPerThread = 4;
  const int full_width = pack_width(dtype, dtype);
  const int width = columns % full_width == 0 ? full_width : 1;
  const int64_t packs = columns / width;
  const int across = std::min<int64_t>(packs, kWarpSize);
  const int64_t tiles = ceil_div(packs, across);
  const int64_t useful_groups = ceil_div(rows, kColumnSumThreads / across * kMinRowsPerThread);
  const int groups = std::max<int64_t>(1, std::min(useful_groups, device.sm_count * kBlocksPerSm / tiles));
  return {width, across, tiles, groups, {.grid = tiles * groups, .block = kColumnSumThreads}};
}

}  // namespace paddle_ops
