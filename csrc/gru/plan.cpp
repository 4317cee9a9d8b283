#include "gru/plan.h"

#include <algorithm>
#include <utility>

#include "gru/cost.h"

namespace paddle_ops::gru {
namespace {

constexpr int kStaticSharedBytes = 1 << 10;

int ring_bytes(const Problem& problem, bool warp, int width, int cell_threads) {
  const int slot = std::max(4, width * size_of(problem.dtype)), flag = 4;
  return ring_stages(warp, width, problem.backward) * (ring_values(problem.backward) * slot + flag) * cell_threads;
}

class Planner {
 public:
  Planner(const Problem& problem, const DeviceLimits& device) : problem_(problem), device_(device) {}

  std::vector<Plan> rank() && {
    add({Strategy::Stepwise}, 1);
    if (device_.capability >= kPersistentCapability && problem_.dtype != DType::Float64) {
      if (problem_.hidden <= kWarpSize) add_warp();
      const bool is_float = problem_.dtype == DType::Float32;
      const bool tensor_cores = device_.capability >= kMmaCapability && (!is_float || problem_.allow_tf32);
      for (int words : {kLightWords, kHeavyWords}) {
        if (tensor_cores) add_teams({.tensor_cores = true, .words = words, .width = 2});
        if (tensor_cores) add_teams({.tensor_cores = true, .words = words, .width = 4});
        if (is_float || !tensor_cores) add_teams({.words = words, .width = 1});
        if (is_float) add_teams({.words = words, .width = 4});
      }
    }
    std::ranges::stable_sort(plans_, {}, &Plan::microseconds);
    return std::move(plans_);
  }

 private:
  void add(Plan plan, int64_t resident_teams) {
    plan.microseconds = estimate_microseconds(plan, resident_teams, problem_, device_);
    plans_.push_back(plan);
  }

  void add_warp() {
    Plan plan{.strategy = Strategy::Warp, .width = 1, .units = int(next_power_of_two(problem_.hidden)), .blocks = 1};
    plan.columns = kWarpStrategyThreads / plan.units;
    plan.jobs = ceil_div(problem_.batch, plan.columns) * problem_.directions;
    plan.ring_at = 3 * kWarpStrategyThreads * sizeof(float);
    plan.shape = {.grid = plan.jobs,
                  .block = kWarpStrategyThreads,
                  .shared_bytes = plan.ring_at + ring_bytes(problem_, true, 1, kWarpStrategyThreads)};
    add(plan, device_.sm_count * (plan.units == kWarpSize ? 3 : 6));
  }

  // Every way to cut the hidden units among blocks, for one kernel.
  void add_teams(Plan plan) {
    // An MMA warp holds 16 units, and an FMA thread one; each holds `words` / 3 words a lane of each gate.
    const int operand_size = plan.tensor_cores ? size_of(problem_.dtype) : sizeof(float);
    const int slice_bytes = plan.words / 3 * 4 * (plan.tensor_cores ? 2 : 1);
    const int unit_step = plan.tensor_cores ? 16 : 8, threads_per_unit = plan.tensor_cores ? 2 : 1;
    plan.slices = ceil_div(int64_t(problem_.hidden) * operand_size, slice_bytes);
    // Half a row of banks, so that the two sequences in one MMA operand load do not collide.
    plan.operand_stride = plan.slices * slice_bytes + (plan.tensor_cores ? 64 : 0);

    for (plan.units = unit_step; plan.units < problem_.hidden + unit_step; plan.units += unit_step) {
      const int product_threads = plan.units * threads_per_unit * plan.slices;
      if (product_threads > max_team_threads(plan.words)) break;
      const int blocks = ceil_div(problem_.hidden, plan.units);
      if (std::exchange(plan.blocks, blocks) == blocks) continue;  // more units, but no fewer blocks

      if (blocks > 1 && blocks <= device_.sm_count) add_team(plan, Strategy::Grid, product_threads, 1);
      for (int per_sm = 1; per_sm <= 3 && blocks <= device_.max_cluster(); ++per_sm) {
        add_team(plan, blocks == 1 ? Strategy::Block : Strategy::Cluster, product_threads, per_sm);
      }
    }
  }

  // The narrowest tiles that take no more waves than the widest would.
  void add_team(Plan plan, Strategy strategy, int product_threads, int blocks_per_sm) {
    plan.strategy = strategy;
    const int threads = max_team_threads(plan.words) / blocks_per_sm / kWarpSize * kWarpSize;
    const int shared = device_.shared_per_block / blocks_per_sm - kStaticSharedBytes;
    const int threads_per_column = plan.units / plan.width;
    const int operand_bytes = (strategy == Strategy::Cluster ? 2 : 1) * (problem_.backward ? 3 : 1) * plan.operand_stride;
    const int partial_bytes = (problem_.backward ? 1 : 3) * plan.slices * (plan.units + kPartialPadding) * sizeof(float);
    const int column_bytes = operand_bytes + partial_bytes + ring_bytes(problem_, false, plan.width, threads_per_column);
    const int widest = std::min(threads / threads_per_column, shared / column_bytes);
    const int teams_at_one_per_sm =
        strategy == Strategy::Cluster ? device_.resident_clusters[plan.blocks] : device_.sm_count / plan.blocks;
    const int64_t resident = teams_at_one_per_sm * blocks_per_sm, directions = problem_.directions;
    if (product_threads > threads || widest == 0 || resident == 0) return;
    if (problem_.batch * directions <= resident - teams_at_one_per_sm) return;  // fewer blocks an SM suffice

    const int64_t waves = ceil_div(ceil_div(problem_.batch, widest) * directions, resident);
    plan.columns = ceil_div(problem_.batch, waves * resident / directions);
    plan.jobs = ceil_div(problem_.batch, plan.columns) * directions;
    plan.partials_at = plan.columns * operand_bytes;
    plan.ring_at = plan.partials_at + plan.columns * partial_bytes;
    plan.shape = {.grid = (strategy == Strategy::Grid ? std::min(plan.jobs, resident) : plan.jobs) * plan.blocks,
                  .block = round_up(std::max(product_threads, plan.columns * threads_per_column), kWarpSize),
                  .cluster = strategy == Strategy::Cluster ? plan.blocks : 1,
                  .shared_bytes = plan.columns * column_bytes,
                  .cooperative = strategy == Strategy::Grid};
    add(plan, resident);
  }

  const Problem& problem_;
  const DeviceLimits& device_;
  std::vector<Plan> plans_;
};

}  // namespace

std::vector<Plan> rank_plans(const Problem& problem, const DeviceLimits& device) {
  return Planner(problem, device).rank();
}

bool suits_single_step(const Layer& layer, const DeviceLimits& device) {
  // Each few sequences read the weights again. Past this many bytes a GEMM and a second launch are faster.
  constexpr double kMostBytesPerSm = 256 << 10;
  const double weight_bytes = 3.0 * layer.hidden * (layer.input_size + layer.hidden) * size_of(layer.dtype);
  const int64_t reads = ceil_div(layer.sequences.batch, kSingleStepRows);
  const bool few = reads == 1 || (reads * weight_bytes <= kMostBytesPerSm * device.sm_count && reads * layer.hidden <= 32 * device.sm_count);
  return layer.sequences.steps == 1 && layer.cell.reset_after && !layer.projected && few;
}

}  // namespace paddle_ops::gru
