#include "common/row_plan.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <cstdlib>

#include "common/arithmetic.h"

namespace paddle_ops {
namespace {

int knob(const char* name, int otherwise) { const char* v = getenv(name); return v ? atoi(v) : otherwise; }

constexpr int kBlockThreads = 256;
constexpr int kMinBlockThreads = 128;

// The most packs that any row overlaps. Rows start at multiples of gcd(columns, width) within a pack.
int64_t packs_per_row(const RowShape& matrix) {
  const int64_t worst_start = matrix.width - std::gcd(matrix.columns, matrix.width);
  return ceil_div(worst_start + matrix.columns, matrix.width);
}

int lanes_for(int64_t slice_packs, int packs) {
  const int64_t lanes = ceil_div(slice_packs, packs);
  return lanes <= kWarpSize ? next_power_of_two(lanes) : round_up(lanes, kWarpSize);
}

RowPlan lay_out(const RowShape& matrix, int packs, int64_t slices, int block_threads, const DeviceLimits& device) {
  const int slice_packs = ceil_div(packs_per_row(matrix), slices);
  const int lanes = std::max(lanes_for(slice_packs, packs), slices > 1 ? kWarpSize : 1);
  const int rows_per_block = slices > 1 ? 1 : std::max(1, block_threads / lanes);
  const RowStrategy strategy = slices > device.max_cluster() ? RowStrategy::TwoPass
                               : slices > 1                  ? RowStrategy::Cluster
                               : lanes > kWarpSize           ? RowStrategy::Block
                                                             : RowStrategy::Warp;
  return {matrix, strategy, packs, lanes, int(slices), slice_packs, rows_per_block,
          {.grid = ceil_div(matrix.rows, rows_per_block) * slices,
           .block = lanes * rows_per_block,
           .cluster = strategy == RowStrategy::Cluster ? int(slices) : 1}, Divisor(slices), Divisor(lanes)};
}

}  // namespace

RowPlan plan_rows(const RowShape& matrix, int values_per_pack, const DeviceLimits& device) {
  const int64_t row_packs = packs_per_row(matrix);
  const int most_packs = max_row_packs(values_per_pack);
  const auto slices_at = [&](int packs, int threads) { return ceil_div(row_packs, packs * threads); };
  const auto with = [&](int packs, int threads) { return lay_out(matrix, packs, slices_at(packs, threads), kMinBlockThreads, device); };
  if (int packs = knob("PO_PACKS", 0)) return with(std::min(packs, most_packs), knob("PO_THREADS", 256));

  // Few rows wait on latency, and tiny ones on partial sectors: both want the thinnest threads.
  const bool few = matrix.rows * row_packs <= 2 * 512 * device.sm_count;
  const int usual_packs = few || row_packs <= 8 || (matrix.is_ragged() && row_packs <= 64) ? 2 : 4;
  if (slices_at(usual_packs, kBlockThreads) == 1) return with(usual_packs, kBlockThreads);

  for (int threads = kMinBlockThreads; threads <= kMaxRowThreads; threads *= 2) {
    for (int packs = usual_packs; packs <= most_packs; packs *= 2) {
      if (slices_at(packs, threads) <= device.max_cluster()) return with(packs, threads);
    }
  }
  return with(4, kMinBlockThreads);
}

RowPlan plan_persistent_rows(const RowShape& matrix, const DeviceLimits& device) {
  constexpr int kStaticSharedBytes = 4 << 10, kBytesPerThread = kRowStages * 2 * kPersistentPacks * kPackBytes;
  const unsigned threads_that_fit = (device.shared_per_block - kStaticSharedBytes) / kBytesPerThread;
  const int threads_per_sm = std::min<int>(kMaxPersistentRowThreads, std::bit_floor(threads_that_fit));
  const auto slices_at = [&](int threads) { return ceil_div(packs_per_row(matrix), kPersistentPacks * threads); };

  const int usual = std::min(kBlockThreads, threads_per_sm);
  const bool needs_more = slices_at(usual) > device.max_cluster() && slices_at(threads_per_sm) <= device.max_cluster();
  const int threads = knob("PO_PTHREADS", needs_more ? threads_per_sm : usual);
  RowPlan plan = lay_out(matrix, kPersistentPacks, slices_at(threads), threads, device);
  plan.shape.shared_bytes = plan.shape.block * kBytesPerThread;

  const int blocks_per_sm = threads_per_sm / plan.shape.block;
  int64_t teams = plan.strategy == RowStrategy::Cluster ? device.resident_clusters[plan.slices] * blocks_per_sm
                                                        : device.sm_count * blocks_per_sm / plan.slices;
  // A thread keeps its columns only if all its rows start at the same place within a pack.
  const int64_t period = matrix.width / std::gcd(matrix.columns * plan.rows_per_block, matrix.width);
  teams = std::max(period, teams / period * period);
  plan.shape.grid = std::min(plan.shape.grid, teams * plan.slices);
  return plan;
}

}  // namespace paddle_ops
