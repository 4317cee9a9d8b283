#include "ops/shared/column_sum.h"

namespace paddle_ops {

ColumnSumPlan plan_column_sums(int64_t rows, int64_t columns, DType dtype, const DeviceLimits& device) {
  constexpr int kMinRowsPerThread = 4;
  const int full_width = pack_width(dtype, dtype);
  const int width = columns % full_width == 0 ? full_width : 1;
  const int64_t packs = columns / width;
  // A warp across, or more where there are too few rows for the block's other warps.
  const int64_t most_down = next_power_of_two(ceil_div(rows, kMinRowsPerThread));
  const int across = std::min(packs, std::max<int64_t>(kWarpSize, kColumnSumThreads / most_down));
  const int blocks_per_sm = width > 1 ? 4 : 8;  // single elements need more loads in flight
  const int64_t tiles = ceil_div(packs, across);
  const int64_t useful_groups = ceil_div(rows, kColumnSumThreads / across * kMinRowsPerThread);
  const int groups = std::max<int64_t>(1, std::min(useful_groups, device.sm_count * blocks_per_sm / tiles));
  return {.rows = rows,
          .columns = columns,
          .dtype = dtype,
          .width = width,
          .across = across,
          .column_tiles = tiles,
          .row_groups = groups,
          .shape = {.grid = tiles * groups, .block = kColumnSumThreads}};
}

}  // namespace paddle_ops
