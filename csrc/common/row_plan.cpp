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
           .cluster = strategy == RowStrategy::Cluster ? int(slices) : 1}};
}

}  // namespace

RowPlan plan_rows(const RowShape& matrix, int tensors, const DeviceLimits& device) {
  const int64_t row_packs = packs_per_row(matrix);
  const int most_packs = 8 / tensors;
  const auto most_threads = [&](int packs) { return max_row_threads(packs * tensors * matrix.width); };
  const auto slices_at = [&](int packs, int threads) { return ceil_div(row_packs, packs * threads); };
  if (int packs = knob("PO_PACKS", 0)) {
    packs = std::min(packs, most_packs);
    const int threads = std::min(knob("PO_THREADS", 256), most_threads(packs));
    return lay_out(matrix, packs, slices_at(packs, threads), std::min(threads, knob("PO_BLOCK", 128)), device);
  }

  // Few rows: latency decides, so spread each over as many threads as the card offers.
  if (matrix.rows * slices_at(2, kBlockThreads) <= 2 * device.sm_count || matrix.rows * device.max_cluster() <= device.sm_count) {
    const int slices = row_packs <= 1024 ? 1 : std::min<int64_t>(slices_at(2, kBlockThreads), device.max_cluster());
    for (int packs = 2; packs <= most_packs; packs *= 2) {
      if (slices_at(packs, most_threads(packs)) <= slices) return lay_out(matrix, packs, slices, kMinBlockThreads, device);
    }
  }

  const int usual_packs = row_packs <= 8 ? 2 : 4 / tensors;
  for (int packs = usual_packs; packs <= most_packs; packs *= 2) {
    if (slices_at(packs, kBlockThreads) == 1) return lay_out(matrix, packs, 1, kMinBlockThreads, device);
  }
  for (int threads = kBlockThreads; threads <= 1024; threads *= 2) {
    const int packs = threads <= most_threads(most_packs) ? most_packs : most_packs / 2;
    const int64_t slices = slices_at(packs, threads);
    if (slices <= device.max_cluster()) return lay_out(matrix, packs, slices, threads, device);
  }
  return lay_out(matrix, 4, slices_at(4, kBlockThreads), kBlockThreads, device);
}

RowPlan plan_persistent_rows(const RowShape& matrix, const DeviceLimits& device) {
  constexpr int kStaticSharedBytes = 4 << 10;
  const int64_t row_packs = packs_per_row(matrix);
  const auto bytes_per_thread = [](int packs) { return kRowStages * 2 * packs * kPackBytes; };
  const auto threads_per_sm = [&](int packs) {
    const int fit = (device.shared_per_block - kStaticSharedBytes) / bytes_per_thread(packs);
    return std::min(kMaxPersistentRowThreads, int(std::bit_floor(unsigned(fit))));
  };

  const int packs = knob("PO_PPACKS", row_packs <= 2 * threads_per_sm(2) ? 2 : 4);
  const int threads = std::min(knob("PO_PTHREADS", 512), threads_per_sm(packs));
  RowPlan plan = lay_out(matrix, packs, ceil_div(row_packs, packs * threads), threads, device);
  plan.shape.shared_bytes = plan.shape.block * bytes_per_thread(packs);

  const int blocks_per_sm = threads_per_sm(packs) / plan.shape.block;
  int64_t teams = plan.strategy == RowStrategy::Cluster ? device.resident_clusters[plan.slices] * blocks_per_sm
                                                        : device.sm_count * blocks_per_sm / plan.slices;
  // A thread keeps its columns only if all its rows start at the same place within a pack.
  const int64_t period = matrix.width / std::gcd(matrix.columns * plan.rows_per_block, matrix.width);
  teams = std::max(period, teams / period * period);
  plan.shape.grid = std::min(plan.shape.grid, teams * plan.slices);
  return plan;
}

}  // namespace paddle_ops
