#include "rows/column_plan.h"

#include <algorithm>
#include <bit>
#include <climits>

#include "api/arithmetic.h"

namespace paddle_ops {

ColumnPlan plan_columns(const ColumnShape& tensor, int element_bytes, ColumnWork work,
                        const DeviceLimits& device, int blocks_per_sm) {
  // With half a line across, an [8192, 1024] tensor takes 70 us instead of 41. A pass that holds no column
  // gains 5% more from two.
  const int line_bytes = work == ColumnWork::Both ? 128 : 256;
  const int64_t resident_threads = int64_t(device.sm_count) * blocks_per_sm * kColumnThreads;
  // With invariance, threads share a column as they would in a batch that fills any card.
  constexpr int64_t kLargeBatch = 1 << 20;
  const int64_t planned_outer = tensor.batch_invariant ? kLargeBatch : tensor.outer;

  // Latency sets the time of a tensor that would half fill the card with short threads, so it gets those.
  const bool is_small =
      double(planned_outer) * tensor.length * tensor.inner <= resident_threads / 2 * kShortColumnDepth;
  const int widest = column_pack_width(element_bytes);
  const int width = tensor.inner % widest == 0 && !tensor.misaligned && !is_small ? widest : 1;
  // Over the last axis, only the threads of one column are side by side in memory.
  const bool is_short =
      is_small || tensor.length <= 2 * kShortColumnDepth * (tensor.inner == 1 ? kColumnThreads : 1);
  const int depth = is_short && width == 1 ? kShortColumnDepth : column_depth(width);
  // Single columns spend much of their time on merging, so fewer threads share one: 25% off odd 16-bit
  // images.
  const int threads = depth == column_depth(1) && tensor.inner > 1 && work == ColumnWork::Both
                          ? kColumnThreads / 2
                          : kColumnThreads;
  const int64_t inner_packs = tensor.inner / width, packs = planned_outer * inner_packs;

  // At least a cache line across, then as many threads along the axis as it can use. A pass that never comes
  // back to a column needs only enough of those to fill the card a few times: with 19 classes, more made
  // cross-entropy 20% slower.
  constexpr int64_t kWaves = 4;
  const int64_t line = std::clamp(line_bytes / (width * element_bytes), 1, kWarpSize);
  const int least_across = std::min(line, next_power_of_two(inner_packs));
  int64_t useful = ceil_div(tensor.length, depth);
  if (work != ColumnWork::Both) useful = std::min(useful, ceil_div(kWaves * resident_threads, packs));
  int along = std::min<int64_t>(useful, threads / least_across);
  const int across = std::min<int64_t>(next_power_of_two(packs), std::bit_floor(unsigned(threads / along)));
  along = round_up(along, ceil_div(kWarpSize, across));

  const int64_t tiles = ceil_div(tensor.outer * inner_packs, across), chunk = along * depth;
  const int64_t wanted_slices =
      std::max(ceil_div(tensor.length, 1 << 30),
               resident_threads / threads / ceil_div(packs, across));  // a slice's length is an int
  const int64_t slice_length = round_up(ceil_div(tensor.length, wanted_slices), chunk);
  const int slices = ceil_div(tensor.length, slice_length);
  // Clusters leave some SMs unused. A second launch that only merges costs less than a second wave.
  const bool is_cluster =
      work != ColumnWork::Writes && slices <= device.max_cluster() &&
      (work == ColumnWork::Both || slices == 1 || tiles <= device.resident_clusters[slices] * blocks_per_sm);
  return {tensor,
          width,
          depth,
          across,
          along,
          tiles,
          slices,
          slice_length,
          along * tensor.inner,
          std::clamp<int>(std::bit_floor(unsigned(along / width)), 1, kWarpSize),
          {.grid = tiles * slices, .block = across * along, .cluster = is_cluster ? slices : 1},
          Divisor(across),
          Divisor(slices),
          Divisor(std::min<int64_t>(tensor.inner, INT_MAX))};
}

}  // namespace paddle_ops
