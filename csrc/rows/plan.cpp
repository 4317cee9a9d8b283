#include "rows/plan.h"

#include <algorithm>
#include <numeric>

#include "api/dtype.h"

namespace paddle_ops {
namespace {

// Small blocks wait for their reductions at different times, which keeps an SM's loads flowing: rows of
// 50,257 take 20% longer in blocks of 416 threads than of 256.
constexpr int kMinBlockThreads = 128, kBlockThreads = 256;
// But up to here one block beats a cluster, whose exchange costs layer_norm 12% on rows of 16,384.
constexpr int kMaxLoneBlockThreads = 512;
// Below this many packs an SM, latency sets the time, and threads take as few packs as they can.
constexpr int kFewPacksPerSm = 1024;
// With fewer lanes to a row their accesses are too short: rows of 32 floats take 10% longer with two.
constexpr int kMinLanes = 4;
// And copies to shared memory want whole lines: with half, rows of 32 floats take 12% longer.
constexpr int kMinCopyLanes = 8;
// A persistent thread has a fixed cost for each row, so more packs a thread win even with this much unused
// room: by 5% on rows of 4,096 in 16 bits.
constexpr float kPersistentSlack = 1.15;
// With 7 slices, waiting for each other beats a second pass by 20%. With 98 it loses 20%.
constexpr int kMostGridSlices = 16;
// Ragged rows of fewer packs leave most lanes idle, and take up to three times as long as in tiles.
constexpr int kMaxTiledPacks = 10;
// With half of this, a thread's setup serves one round of rows, and layer_norm takes 10 to 20% longer.
constexpr int kTileBytes = 32 << 10;

int64_t packs_per_row(const RowShape& matrix) { return matrix.columns / matrix.width; }

bool has_few_packs(const RowShape& matrix, const DeviceLimits& device) {
  return !matrix.batch_invariant && matrix.rows * packs_per_row(matrix) <= kFewPacksPerSm * device.sm_count;
}

int64_t lanes_for(int64_t slice_packs, int packs) {
  const int64_t lanes = ceil_div(slice_packs, packs);
  return lanes <= kWarpSize ? next_power_of_two(lanes) : round_up(lanes, kWarpSize);
}

// The count of packs a thread that leaves the fewest empty, among a few. A larger one wins with up to
// `slack` times the room.
int tightest_packs(int64_t row_packs, int fewest, int most, int step, int min_lanes, float slack = 1) {
  const auto room = [&](int packs) {
    return std::max<int64_t>(lanes_for(row_packs, packs), min_lanes) * packs;
  };
  int best = fewest;
  for (int packs = fewest; packs <= most; packs += step) {
    if (room(packs) <= slack * room(best)) best = packs;
  }
  return best;
}

// A lane takes one element of each edge.
int min_lanes(const RowShape& matrix) { return matrix.is_ragged() ? matrix.width : 1; }

RowPlan lay_out(const RowShape& matrix, int packs, int64_t slices, int block_threads,
                const DeviceLimits& device) {
  const int slice_packs = ceil_div(packs_per_row(matrix), slices);
  const int lanes = std::max<int>(lanes_for(slice_packs, packs), slices > 1 ? kWarpSize : min_lanes(matrix));
  const int rows_per_block = slices > 1 ? 1 : std::max(1, block_threads / lanes);
  const RowStrategy strategy = slices > device.max_cluster() ? RowStrategy::TwoPass
                               : slices > 1                  ? RowStrategy::Cluster
                               : lanes > kWarpSize           ? RowStrategy::Block
                                                             : RowStrategy::Warp;
  return {.matrix = matrix,
          .strategy = strategy,
          .packs = packs,
          .lanes = lanes,
          .slices = int(slices),
          .slice_packs = slice_packs,
          .last_slice_packs = int(packs_per_row(matrix) - (slices - 1) * slice_packs),
          .rows_per_block = rows_per_block,
          .shape = {.grid = ceil_div(matrix.rows, rows_per_block) * slices,
                    .block = lanes * rows_per_block,
                    .cluster = strategy == RowStrategy::Cluster ? int(slices) : 1},
          .by_slices = Divisor(slices),
          .by_lanes = Divisor(lanes),
          .first_wave = device.sm_count * (kMaxRowThreads / (lanes * rows_per_block))};
}

// The fewest teams that take no more rounds than `most` would.
int64_t balanced(int64_t jobs, int64_t most) { return ceil_div(jobs, ceil_div(jobs, most)); }

// Each thread of a Grid team awaits one block's summary.
bool can_cooperate(const RowPlan& plan, int64_t resident_blocks) {
  return plan.slices <= plan.lanes && plan.slices <= resident_blocks;
}

RowPlan as_grid(RowPlan plan, int64_t teams) {
  plan.strategy = RowStrategy::Grid;
  plan.shape = {.grid = teams * plan.slices,
                .block = plan.shape.block,
                .shared_bytes = plan.shape.shared_bytes,
                .cooperative = true};
  return plan;
}

// The fewest rows after which a tile ends on a pack, in every tensor.
int64_t tile_period(const RowShape& matrix) {
  return matrix.inner == 1
             ? kWidestFloatPack
             : matrix.inner * (kWidestFloatPack / std::gcd(matrix.columns * matrix.inner, kWidestFloatPack));
}

// Outside a tile, a ragged row's place in memory decides which lane adds which of its elements.
bool suits_tiles(const RowShape& matrix) {
  return matrix.inner > 1 ||
         (matrix.is_ragged() && (packs_per_row(matrix) < kMaxTiledPacks || matrix.batch_invariant));
}

RowPlan plan_tiles(const RowShape& matrix, const RowLoad& load, const DeviceLimits& device) {
  constexpr int kTilesPerSm = 4;  // so that few rows spread out
  const int values = tightest_packs(matrix.columns, kTileValueStep, kMaxTileValues, kTileValueStep, 1);
  RowPlan plan = lay_out({matrix.rows, matrix.columns, 1, matrix.inner}, values, 1, kTileThreads, device);
  const int row_bytes = matrix.columns * load.element_bytes + load.row_bytes, period = tile_period(matrix);
  const int64_t wanted =
      std::min<int64_t>(kTileBytes / row_bytes, matrix.rows / (kTilesPerSm * device.sm_count));
  const int64_t whole_rounds = std::max<int64_t>(1, wanted / plan.rows_per_block) * plan.rows_per_block;
  plan.strategy = RowStrategy::Tile;
  plan.tile_rows = std::max<int64_t>(1, whole_rounds / period) * period;
  plan.by_inner = Divisor(matrix.inner);
  plan.shape.grid = ceil_div(matrix.rows, plan.tile_rows);
  plan.shape.shared_bytes = plan.tile_rows * row_bytes;
  return plan;
}

// Each wave of persistent teams pays for its start and for its partial rows.
int64_t time_in_rows(int64_t jobs, int64_t teams, int64_t resident) {
  constexpr int kWaveCostInRows = 4;
  return ceil_div(teams, resident) * (ceil_div(jobs, teams) + kWaveCostInRows);
}

// Persistent teams for `jobs` rounds of rows, of which `resident` run at once. A multiple of `period` may
// leave much of the card idle, or else take several waves, each with its own partial rows.
int64_t count_teams(int64_t jobs, int64_t period, int64_t resident) {
  constexpr int kMostWaves = 8;
  if (jobs <= std::max(period, resident)) return jobs;
  const auto cost = [&](int64_t teams) { return time_in_rows(jobs, teams, resident); };
  int64_t best = period;
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    const int64_t teams =
        round_up(balanced(jobs, std::max(period, waves * resident / period * period)), period);
    if (cost(teams) < cost(best)) best = teams;
  }
  return std::min(jobs, best);
}

class PersistentPlanner {
 public:
  PersistentPlanner(const RowShape& matrix, int tensors, int stages, const DeviceLimits& device)
      : matrix_(matrix),
        device_(device),
        tensors_(tensors),
        stages_(stages),
        row_packs_(packs_per_row(matrix)),
        few_(has_few_packs(matrix, device)),
        thread_{matrix.width, choose_packs(), matrix.is_ragged()} {}

  RowPlan plan() const {
    // One block to an SM writes the fewest partial rows. A smaller one may share the rows out more evenly.
    if (few_) {
      const RowPlan spread =
          with(std::clamp<int64_t>(lanes_for(row_packs_, thread_.packs), kMinBlockThreads, thread_.per_sm()));
      // A ragged partial row costs more: 600 rows of 1,001 take 40% longer in 300 blocks than in 100.
      const bool has_too_many = matrix_.is_ragged() && spread.teams() > device_.sm_count;
      return with_teams(has_too_many ? with(thread_.per_sm()) : spread);
    }
    const RowPlan whole = with(thread_.per_sm()), smaller = with(kBlockThreads);
    const auto rows_per_sm = [&](const RowPlan& plan) {
      return ceil_div(plan.teams(), device_.sm_count) * plan.rows_per_block;
    };
    const bool is_more_even = smaller.slices == 1 && rows_per_sm(smaller) < kClearGain * rows_per_sm(whole);
    return with_teams(thread_.packs > 2 && is_more_even ? smaller : whole);
  }

 private:
  static constexpr float kClearGain = 0.9;  // for a choice that has costs of its own

  int usual_packs() const { return PersistentThread::usual_packs(matrix_.width); }

  int choose_packs() const {
    if (matrix_.is_ragged() || row_packs_ > 2 * kBlockThreads) return usual_packs();
    if (few_) return 2;
    return tightest_packs(row_packs_, row_packs_ > kMinCopyLanes ? 2 : 1, usual_packs(), 1, kMinCopyLanes,
                          kPersistentSlack);
  }

  int shared_bytes(int threads) const { return threads * stages_ * thread_.stage_bytes(tensors_); }

  int blocks_per_sm(int threads) const {
    return std::min(thread_.per_sm() / threads,
                    device_.shared_per_block / (shared_bytes(threads) + kRowStaticSharedBytes));
  }

  // With a team for every row.
  RowPlan with(int threads) const {
    while (blocks_per_sm(threads) == 0) threads -= kWarpSize;
    RowPlan plan =
        lay_out(matrix_, thread_.packs, ceil_div(row_packs_, thread_.packs * threads), threads, device_);
    plan.shape.shared_bytes = shared_bytes(plan.shape.block);
    return plan;
  }

  RowPlan with_teams(RowPlan plan) const {
    // A thread keeps its columns only if all its rows start at the same place within a pack.
    const int64_t period = matrix_.width / std::gcd(matrix_.columns * plan.rows_per_block, matrix_.width);
    const int64_t jobs = plan.teams(), per_sm = blocks_per_sm(plan.shape.block),
                  blocks = device_.sm_count * per_sm, grid_blocks = device_.cooperative_sms() * per_sm;
    const bool is_cluster = plan.strategy == RowStrategy::Cluster;
    const int64_t resident = std::max<int64_t>(
        1, is_cluster ? device_.resident_clusters[plan.slices] * per_sm : blocks / plan.slices);
    const int64_t teams = count_teams(jobs, period, resident),
                  grid_teams = std::min(jobs, grid_blocks / plan.slices / period * period);

    // A grid starts and exchanges more slowly, but large clusters can leave a third of the card idle.
    const bool has_grid = stages_ == kGridRowStages && plan.slices > 1 && thread_.packs == usual_packs() &&
                          grid_teams > 0 && can_cooperate(plan, grid_blocks);
    const auto beats_cluster = [&] {
      return !matrix_.batch_invariant &&
             time_in_rows(jobs, grid_teams, grid_teams) < kClearGain * time_in_rows(jobs, teams, resident);
    };
    if (has_grid && (!is_cluster || beats_cluster())) return as_grid(plan, grid_teams);
    plan.shape.grid = teams * plan.slices;
    return plan;
  }

  const RowShape& matrix_;
  const DeviceLimits& device_;
  int tensors_, stages_;
  int64_t row_packs_;
  bool few_;
  PersistentThread thread_;
};

}  // namespace

bool suits_rows(const RowShape& matrix, const RowLoad& load, const DeviceLimits& device) {
  constexpr int kLargestTileBytes = 47 << 10;  // what any card gives a block
  if (!suits_tiles(matrix)) return true;
  if (matrix.columns > kWarpSize * kMaxTileValues ||
      tile_period(matrix) * matrix.columns * load.element_bytes > kLargestTileBytes)
    return false;
  if (matrix.inner == 1 || matrix.batch_invariant) return true;
  // Tiles are up to four times faster than the column kernel if they fill the card. But a long inner axis
  // makes them large, and a block takes a tile's rows in rounds.
  constexpr int kMostLoneRounds = 2;
  const RowPlan plan = plan_tiles(matrix, load, device);
  return plan.shape.grid >= device.sm_count || plan.tile_rows <= kMostLoneRounds * plan.rows_per_block;
}

RowPlan plan_rows(const RowShape& matrix, const RowLoad& load, const DeviceLimits& device) {
  if (suits_tiles(matrix)) return plan_tiles(matrix, load, device);
  const int64_t row_packs = packs_per_row(matrix);
  const int most_packs = max_row_packs(load.values_per_pack);
  const auto slices_at = [&](int packs, int threads) { return ceil_div(row_packs, packs * threads); };
  const auto with = [&](int packs, int threads) {
    // Rows share a block only within warps, so that each may take barriers of its own.
    const bool shares = lanes_for(row_packs, packs) <= kWarpSize;
    return lay_out(matrix, packs, slices_at(packs, threads), shares ? kMinBlockThreads : 1, device);
  };

  const bool few = has_few_packs(matrix, device);
  if (few && slices_at(2, kBlockThreads) == 1) return with(2, kBlockThreads);
  // The fewer threads a row takes, the more rows an SM has in flight: at 3,584 that is worth 25%.
  if (!few && slices_at(4, kMaxLoneBlockThreads) == 1) {
    const auto lanes_at = [&](int packs) {
      return std::max<int>({int(lanes_for(row_packs, packs)), kMinLanes, min_lanes(matrix)});
    };
    const bool takes_odd = load.stays_packed && !matrix.is_ragged() &&
                           kMaxRowThreads / lanes_at(kOddPacks) > kMaxRowThreads / lanes_at(4);
    return with(std::max<int>(2, ceil_div(row_packs, lanes_at(takes_odd ? kOddPacks : 4))), kMaxRowThreads);
  }
  if (!few && slices_at(most_packs, kMaxLoneBlockThreads) == 1) return with(most_packs, kMaxLoneBlockThreads);

  for (int threads = few ? kBlockThreads : kMinBlockThreads; threads <= kMaxRowThreads; threads *= 2) {
    for (int packs = few ? 2 : most_packs; packs <= most_packs; packs *= 2) {
      if (slices_at(packs, threads) <= device.max_cluster()) return with(packs, threads);
    }
  }

  // Rows that fit the card at once stay in L2 between two passes, and few slices need no launch in between.
  const RowPlan two_pass = with(4, kBlockThreads);
  if (!matrix.batch_invariant &&
      two_pass.shape.grid * kBlockThreads <= 2 * kMaxRowThreads * device.sm_count &&
      two_pass.slices <= kBlockThreads)
    return two_pass;
  if (slices_at(most_packs, kMaxLoneBlockThreads) > kMostGridSlices) return with(4, kMinBlockThreads);
  const RowPlan plan =
      with(most_packs,
           slices_at(most_packs, kBlockThreads) <= kMostGridSlices ? kBlockThreads : kMaxLoneBlockThreads);
  const int resident = device.cooperative_sms() * (kMaxRowThreads / plan.shape.block);
  return can_cooperate(plan, resident) ? as_grid(plan, balanced(matrix.rows, resident / plan.slices)) : plan;
}

StreamPlan plan_streams(RowShape matrix, const DeviceLimits& device) {
  // A split row costs a second launch, which takes as long as this many slices in turn.
  constexpr int kMostSlicesInTurn = 3;
  if (suits_tiles(matrix)) matrix.width = 1;
  const int64_t slices = ceil_div(packs_per_row(matrix), kStreamPacks * kStreamThreads);
  RowPlan plan = lay_out(matrix, kStreamPacks, slices, kStreamThreads, device);
  plan.shape.cluster = 1;
  const int64_t room = device.sm_count * (kMaxRowThreads / kStreamThreads) / matrix.rows;
  const int splits =
      slices <= kMostSlicesInTurn ? 1 : std::clamp<int64_t>(std::min(room, slices), 1, plan.lanes);
  return {plan, splits, Divisor(splits)};
}

RowPlan plan_row_groups(const RowShape& matrix, int64_t group_rows, int threads, const DeviceLimits& device) {
  const int most_lanes = std::max<int64_t>(1, threads / kWarpSize / group_rows) * kWarpSize;
  RowPlan plan =
      lay_out(matrix, kStreamPacks, ceil_div(packs_per_row(matrix), kStreamPacks * most_lanes), 1, device);
  plan.rows_per_block = round_up(balanced(group_rows, threads / plan.lanes), ceil_div(kWarpSize, plan.lanes));
  plan.shape = {.grid = matrix.rows / group_rows, .block = plan.rows_per_block * plan.lanes};
  return plan;
}

RowPlan plan_persistent_rows(const RowShape& matrix, const RowLoad& load, const DeviceLimits& device) {
  if (!suits_tiles(matrix)) {
    const auto with_stages = [&](int stages) {
      return PersistentPlanner(matrix, load.staged_tensors, stages, device).plan();
    };
    const RowPlan plan = with_stages(kRowStages);
    if (plan.slices == 1) return plan;
    const RowPlan deeper = with_stages(kGridRowStages);
    return deeper.strategy == RowStrategy::Grid ? deeper : plan;
  }
  RowPlan plan = plan_tiles(matrix, load, device);
  const int partial_bytes = 2 * plan.rows_per_block * matrix.columns * sizeof(double);
  plan.shape.grid = balanced(plan.shape.grid, device.sm_count * kPersistentTilesPerSm);
  plan.shape.shared_bytes = std::max(plan.shape.shared_bytes, partial_bytes);
  return plan;
}

}  // namespace paddle_ops
