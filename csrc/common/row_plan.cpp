#include "common/row_plan.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "common/arithmetic.h"

namespace paddle_ops {
namespace {

// Small blocks wait for their reductions at different times, which keeps an SM's loads flowing: rows of
// 50,257 take 20% longer in blocks of 416 threads than of 256.
constexpr int kMinBlockThreads = 128, kBlockThreads = 256;
// But up to here one block beats a cluster, whose exchange costs layer_norm 12% on rows of 16,384.
constexpr int kMaxLoneBlockThreads = 512;
// Below this many packs an SM, latency sets the time, and threads take as few packs as they can.
constexpr int kFewPacksPerSm = 1024;
// Short rows take two packs a thread too. With four, so few lanes share a row that their accesses split
// sectors: rows of 10 floats take three times as long, and ragged rows of 197 halves a third longer.
constexpr int kShortRowPacks = 8, kShortRaggedRowPacks = 64;

// The most packs that any row overlaps. Rows start at multiples of gcd(columns, width) within a pack.
int64_t packs_per_row(const RowShape& matrix) {
  const int64_t worst_start = matrix.width - std::gcd(matrix.columns, matrix.width);
  return ceil_div(worst_start + matrix.columns, matrix.width);
}

int lanes_for(int64_t slice_packs, int packs) {
  const int64_t lanes = ceil_div(slice_packs, packs);
  return lanes <= kWarpSize ? next_power_of_two(lanes) : round_up(lanes, kWarpSize);
}

RowPlan lay_out(const RowShape& matrix, int packs, int64_t slices, int block_threads,
                const DeviceLimits& device) {
  const int slice_packs = ceil_div(packs_per_row(matrix), slices);
  const int lanes = std::max(lanes_for(slice_packs, packs), slices > 1 ? kWarpSize : 1);
  const int rows_per_block = slices > 1 ? 1 : std::max(1, block_threads / lanes);
  const RowStrategy strategy = slices > device.max_cluster() ? RowStrategy::TwoPass
                               : slices > 1                  ? RowStrategy::Cluster
                               : lanes > kWarpSize           ? RowStrategy::Block
                                                             : RowStrategy::Warp;
  return {matrix,
          strategy,
          packs,
          lanes,
          int(slices),
          slice_packs,
          rows_per_block,
          {.grid = ceil_div(matrix.rows, rows_per_block) * slices,
           .block = lanes * rows_per_block,
           .cluster = strategy == RowStrategy::Cluster ? int(slices) : 1},
          Divisor(slices),
          Divisor(lanes)};
}

}  // namespace

RowPlan plan_rows(const RowShape& matrix, int values_per_pack, const DeviceLimits& device) {
  const int64_t row_packs = packs_per_row(matrix);
  const int most_packs = max_row_packs(values_per_pack);
  const auto slices_at = [&](int packs, int threads) { return ceil_div(row_packs, packs * threads); };
  const auto with = [&](int packs, int threads) {
    return lay_out(matrix, packs, slices_at(packs, threads), kMinBlockThreads, device);
  };

  const bool few = matrix.rows * row_packs <= kFewPacksPerSm * device.sm_count;
  const bool is_short = row_packs <= (matrix.is_ragged() ? kShortRaggedRowPacks : kShortRowPacks);
  if ((few || is_short) && slices_at(2, kBlockThreads) == 1) return with(2, kBlockThreads);
  if (!few && slices_at(4, kBlockThreads) == 1) return with(4, kBlockThreads);
  if (!few && slices_at(most_packs, kMaxLoneBlockThreads) == 1) return with(most_packs, kMaxLoneBlockThreads);

  for (int threads = kBlockThreads; threads <= kMaxRowThreads; threads *= 2) {
    for (int packs = few ? 2 : most_packs; packs <= most_packs; packs *= 2) {
      if (slices_at(packs, threads) <= device.max_cluster()) return with(packs, threads);
    }
  }
  return with(4, kMinBlockThreads);
}

RowPlan plan_persistent_rows(const RowShape& matrix, const DeviceLimits& device) {
  constexpr int kStaticSharedBytes = 4 << 10;
  constexpr int kBytesPerThread = kRowStages * 2 * kPersistentPacks * kPackBytes;
  const unsigned threads_that_fit = (device.shared_per_block - kStaticSharedBytes) / kBytesPerThread;
  const int threads_per_sm = std::min<int>(kMaxPersistentRowThreads, std::bit_floor(threads_that_fit));
  const auto slices_at = [&](int threads) {
    return ceil_div(packs_per_row(matrix), kPersistentPacks * threads);
  };

  const int usual = std::min(kBlockThreads, threads_per_sm);
  const bool needs_more =
      slices_at(usual) > device.max_cluster() && slices_at(threads_per_sm) <= device.max_cluster();
  const int threads = needs_more ? threads_per_sm : usual;
  RowPlan plan = lay_out(matrix, kPersistentPacks, slices_at(threads), threads, device);
  plan.shape.shared_bytes = plan.shape.block * kBytesPerThread;

  const int blocks_per_sm = threads_per_sm / plan.shape.block;
  int64_t teams = plan.strategy == RowStrategy::Cluster
                      ? device.resident_clusters[plan.slices] * blocks_per_sm
                      : device.sm_count * blocks_per_sm / plan.slices;
  // A thread keeps its columns only if all its rows start at the same place within a pack.
  const int64_t period = matrix.width / std::gcd(matrix.columns * plan.rows_per_block, matrix.width);
  teams = std::max(period, teams / period * period);
  plan.shape.grid = std::min(plan.shape.grid, teams * plan.slices);
  return plan;
}

}  // namespace paddle_ops
