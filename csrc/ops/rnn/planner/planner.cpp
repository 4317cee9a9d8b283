#include "ops/rnn/planner/planner.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ops/rnn/mma/grid/shape.h"
#include "ops/rnn/mma/wide/shape.h"
#include "ops/rnn/planner/cost.h"
#include "runtime/memo.h"
#include "runtime/ranking.h"

namespace paddle_ops::rnn {
namespace {

// Paddings that keep the lanes of an MMA in different banks: in bytes, and in units.
constexpr int kOperandPadding = 64, kPartialPadding = 4;

class Planner {
 public:
  Planner(const Problem& problem, const DeviceLimits& device) : problem_(problem), device_(device) {}

  std::vector<Plan> list() && {
    const bool is_persistent =
        device_.capability >= kPersistentCapability && problem_.hidden % size_multiple(problem_.dtype) == 0 &&
        problem_.rows * problem_.directions < 1 << 30;  // its kernels count rows in 32 bits
    if (problem_.layers > 1) {
      if (is_persistent) add_mma();
      return std::move(plans_);
    }
    add({Strategy::Stepwise}, 1);
    if (can_fuse(problem_, device_)) add({Strategy::Fused}, 1);
    if (problem_.steps == 1 && problem_.backward)
      return std::move(plans_);  // one gate kernel, and no transposed weights
    if (is_persistent) add_persistent();
    return std::move(plans_);
  }

 private:
  void add_persistent() {
    const CellShape& cell = problem_.cell;
    const int gates = cell.gates;
    add_mma();
    if (cell.reduces) return;
    if (problem_.dtype == DType::Float64)
      return add_teams({.words = few_weight_registers(gates), .width = 1});
    if (problem_.hidden <= max_warp_units(gates) && !cell.is_own) add_warp();
    const bool is_float = problem_.dtype == DType::Float32;
    // The sliced strategies cannot split their weights. Only a cell that cuDNN has must match its error.
    const bool may_round = least_split() == Split::None || !problem_.cell_suits_mma;
    const bool tensor_cores = uses_tensor_cores(problem_.dtype, problem_.allow_tf32, device_) && may_round;
    const auto add_widths = [&](int words, bool on_tensor_cores) {
      const int narrowest = narrowest_owner(on_tensor_cores),
                widest = widest_owner(gates, words, on_tensor_cores, is_float);
      add_teams({.tensor_cores = on_tensor_cores, .words = words, .width = narrowest});
      if (widest > narrowest && cell.extra_values() == 0)
        add_teams({.tensor_cores = on_tensor_cores, .words = words, .width = widest});
    };
    for (int words : {few_weight_registers(gates), many_weight_registers(gates)}) {
      if (tensor_cores) add_widths(words, true);
      if (is_float || !tensor_cores) add_widths(words, false);
      // With five gates, few are as many. A larger cell than the LSTM has no room for many.
      if (words == many_weight_registers(gates) || cell.extra_values() > 0) break;
    }
  }

  void add(Plan plan, int64_t resident_teams) {
    plan.resident_teams = resident_teams;
    plan.microseconds = estimate_microseconds(plan, problem_, device_);
    plans_.push_back(plan);
  }

  int ring_bytes_per_thread(const Plan& plan) const {
    return ring_shape(problem_.cell, plan.strategy == Strategy::Warp, plan.width, size_of(problem_.dtype),
                      problem_.backward)
        .thread_bytes();
  }

  int real_bytes() const { return size_of(accumulator_of(problem_.dtype)); }

  int64_t vector_bytes(const Plan& plan) const {
    return int64_t(problem_.hidden) * (plan.tensor_cores ? size_of(problem_.dtype) : real_bytes());
  }

  // Polling saves half a microsecond if each thread can load its share at once, and loses if it cannot.
  L2Shape l2_shape(const Plan& plan) const {
    const int vector = vector_bytes(plan), bytes = plan.columns * problem_.matrix().vectors() * vector;
    if (!can_poll(size_of(problem_.dtype)) || bytes > L2Shape::kPolledPacks * kPackBytes * plan.shape.block)
      return {false, 2, plan.operand_bytes};
    // A longer ring fences less often, but takes longer to mark unwritten.
    constexpr int kFewestSlots = 8, kMostSlots = 64;
    const int slots = std::clamp<int64_t>(next_power_of_two(problem_.steps / 2), kFewestSlots, kMostSlots);
    return {true, slots, bytes, vector, Divisor(vector / kPackBytes)};
  }

  void add_warp() {
    Plan plan{.strategy = Strategy::Warp,
              .width = 1,
              .units = int(next_power_of_two(problem_.hidden)),
              .blocks = 1};
    plan.columns = kWarpStrategyThreads / plan.units;
    plan.jobs = ceil_div(problem_.batch, plan.columns) * problem_.directions;
    plan.ring_at = problem_.cell.gates * kWarpStrategyThreads * sizeof(float);
    plan.shape = {.grid = plan.jobs,
                  .block = kWarpStrategyThreads,
                  .shared_bytes = plan.ring_at + kWarpStrategyThreads * ring_bytes_per_thread(plan)};
    add(plan, device_.sm_count * warp_blocks_per_sm(problem_.cell.gates, plan.units));
  }

  // Rounded weights err alike in every step. A long memory adds that up to 4 times the error of cuDNN, whose
  // float32 recurrence is exact for small layers and for few sequences.
  Split least_split() const {
    // The largest H and batch at which that was seen, or not ruled out.
    constexpr std::pair<int, int64_t> kExactUpTo[] = {{192, INT64_MAX}, {256, 31}, {INT32_MAX, 7}};
    if (problem_.dtype != DType::Float32) return Split::None;
    if (!problem_.allow_tf32) return Split::Both;
    if (problem_.cell.is_own) return Split::None;  // as the matmuls of its loop
    for (const auto& [hidden, batch] : kExactUpTo) {
      if (problem_.hidden <= hidden && problem_.batch <= batch) return Split::Weights;
    }
    return Split::None;
  }

  void add_mma() {
    if (!problem_.cell_suits_mma || !uses_tensor_cores(problem_.dtype, problem_.allow_split, device_)) return;
    for (int index = 0; index < std::ssize(kMmaKernels); ++index) {
      const MmaKernel& kernel = kMmaKernels[index];
      const bool is_precise =
          kernel.is_lone() ? kernel.split >= least_split() : kernel.split == least_split();
      if (is_precise && problem_.hidden >= kernel.smallest_hidden() && problem_.hidden <= kernel.depth &&
          (device_.has_wgmma() || !kernel.shifts_registers()))
        add_mma_kernel(index);
    }
    if (problem_.layers > 1 || least_split() == Split::Both || problem_.cell.reduces) return;
    add_mma_grid();
    if (device_.has_wgmma() && !problem_.backward && !problem_.cell.is_own) add_mma_wide();
  }

  void add_mma_kernel(int index) {
    const MmaShape shape{kMmaKernels[index], problem_.cell, problem_.backward};
    Plan plan{.strategy = Strategy::Mma,
              .tensor_cores = true,
              .width = shape.kernel.width,
              .units = shape.kernel.units};
    plan.blocks = ceil_div(problem_.hidden, plan.units);
    plan.layers = problem_.layers;
    if (plan.blocks > device_.max_cluster()) return;
    const int64_t resident = teams_at_one_per_sm(plan, device_);
    if (resident < problem_.directions * plan.layers) return;
    plan.columns = narrowest_tile(shape.columns(), resident / plan.layers);
    plan.jobs = ceil_div(problem_.batch, plan.columns) * problem_.directions;
    plan.mma = {.kernel = index,
                .ring_columns = plan.width == 1 ? int(next_power_of_two(plan.columns)) : shape.columns(),
                .projects_exactly = problem_.exact_projection};

    const int64_t from_layer = plan.layers > 1 ? shape.vectors() * problem_.hidden : 0;
    add_chunked(plan, shape, from_layer, resident);
    if (problem_.exact_projection && shape.kernel.split != Split::Both) return;
    plan.mma.projects_input = true;
    if (problem_.input_size > 0)
      add_chunked(plan, shape, std::max(from_layer, problem_.input_size), resident);
  }

  // With room for rows of `source_size` to project.
  void add_chunked(Plan plan, const MmaShape& shape, int64_t source_size, int64_t resident) {
    // That many outlast a read from DRAM and a hand-over. More only delayed a stack's upper layers.
    constexpr int kChunkSteps = 8;
    const int room = device_.shared_per_block - kStaticSharedBytes;
    if (source_size > (shape.projects() ? room : 0)) return;
    MmaPlan& mma = plan.mma;
    mma.source_bytes = round_up(source_size * size_of(problem_.dtype), kProjectedBytes);
    mma.chunk_rows = std::max(kFragmentSide, kChunkSteps * mma.ring_columns);
    while (shape.shared_bytes(mma) > room && mma.chunk_rows > kFragmentSide) mma.chunk_rows /= 2;
    plan.shape = {plan.jobs * plan.layers * plan.blocks, shape.threads(), plan.blocks,
                  shape.shared_bytes(mma)};
    if (plan.shape.shared_bytes <= room) add(plan, resident);
  }

  void add_mma_grid() {
    const MmaGridShape shape{problem_.cell, problem_.backward, round_up(problem_.hidden, kGridDepthStep),
                             least_split()};
    const int senders = ceil_div(problem_.hidden, kGridUnits);
    if (shape.depth > (shape.parts() > 1 ? kGridDepthStep : kMostGridDepth) || 2 * senders < shape.senders())
      return;
    Plan plan{.strategy = Strategy::MmaGrid,
              .tensor_cores = true,
              .width = 1,
              .units = kGridUnits,
              .split = shape.split};
    plan.blocks = round_up(senders, shape.gate_blocks());
    const int64_t resident = teams_at_one_per_sm(plan, device_);
    if (resident == 0) return;
    plan.columns = round_up(narrowest_tile(kMostGridTiles * kMmaColumns, resident), kMmaColumns);
    plan.jobs = ceil_div(problem_.batch, plan.columns) * problem_.directions;
    const int tiles = plan.columns / kMmaColumns;
    plan.owner_groups = std::min(tiles, most_owner_groups(device_.has_wgmma()));
    plan.shape = {.grid = std::min(plan.jobs, resident) * plan.blocks,
                  .block = grid_threads(device_.built_for_sm90a),
                  .shared_bytes = shape.shared_bytes(tiles, plan.owner_groups),
                  .cooperative = true};
    if (plan.shape.shared_bytes + kStaticSharedBytes <= device_.shared_per_block) add(plan, resident);
  }

  void add_mma_wide() {
    const WideShape shape{problem_.cell, round_up(problem_.hidden, kWideDepthStep), least_split()};
    Plan plan{.strategy = Strategy::MmaWide,
              .tensor_cores = true,
              .width = 2 * kWideTiles,
              .units = kWideUnits,
              .split = shape.split};
    plan.blocks = ceil_div(problem_.hidden, kWideUnits);
    if (plan.blocks < 2 || plan.blocks > device_.max_cluster() ||
        shape.depth * shape.parts() > kMostWideDepth || shape.gate_pairs() > 2)
      return;
    const int64_t resident = teams_at_one_per_sm(plan, device_);
    plan.columns = round_up(narrowest_tile(kWideColumns, resident), kMmaColumns);
    plan.jobs = ceil_div(problem_.batch, plan.columns) * problem_.directions;
    for (const bool projects : {false, true}) {
      const int size = size_of(problem_.dtype);
      const int64_t boxes =
          projects ? ceil_div(problem_.input_size * size, kBoxRowBytes) : shape.projection_boxes(size);
      if (boxes == 0 || boxes * kBoxBytes > device_.shared_per_block ||
          (projects && problem_.exact_projection))
        continue;
      plan.mma = {.source_bytes = int(boxes * kBoxRowBytes), .projects_input = projects};
      plan.shape = {plan.jobs * plan.blocks, kWideThreads, plan.blocks, shape.shared_bytes(boxes, projects)};
      if (plan.shape.shared_bytes + kStaticSharedBytes <= device_.shared_per_block) add(plan, resident);
    }
  }

  // The fewest sequences a tile that take no more waves than the `widest` tiles would.
  int narrowest_tile(int widest, int64_t resident_teams) const {
    const int64_t waves = ceil_div(ceil_div(problem_.batch, widest) * problem_.directions, resident_teams);
    return ceil_div(problem_.batch, waves * resident_teams / problem_.directions);
  }

  // Every way to cut the hidden units among blocks, for one kernel.
  void add_teams(Plan plan) {
    const int slice = problem_.matrix().slice_bytes(plan.tensor_cores, plan.words);
    const int unit_step = plan.tensor_cores ? 16 : 8, threads_per_unit = plan.tensor_cores ? 2 : 1;
    plan.slices = ceil_div(vector_bytes(plan), slice);
    plan.operand_stride =
        plan.slices * problem_.matrix().vectors() * slice + (plan.tensor_cores ? kOperandPadding : 0);

    for (plan.units = unit_step; plan.units < problem_.hidden + unit_step; plan.units += unit_step) {
      const int product_threads = plan.units * threads_per_unit * plan.slices;
      if (product_threads > max_team_threads(plan.words, plan.width)) break;
      const int blocks = ceil_div(problem_.hidden, plan.units);
      if (std::exchange(plan.blocks, blocks) == blocks) continue;  // more units, but no fewer blocks

      plan.partial_stride = problem_.matrix().sum_places() * (plan.units + kPartialPadding) * real_bytes();
      if (blocks > 1 && blocks <= device_.sm_count) add_team(plan, Strategy::Grid, product_threads, 1);
      for (int per_sm = 1; per_sm <= 4 && blocks <= device_.max_cluster(); ++per_sm) {
        add_team(plan, blocks == 1 ? Strategy::Block : Strategy::Cluster, product_threads, per_sm);
      }
    }
  }

  void add_team(Plan plan, Strategy strategy, int product_threads, int blocks_per_sm) {
    plan.strategy = strategy;
    const int threads = max_team_threads(plan.words, plan.width) / blocks_per_sm / kWarpSize * kWarpSize,
              threads_per_column = plan.units / plan.width;
    const int copies = strategy == Strategy::Cluster ? 2 : 1, bias_slices = problem_.backward ? 0 : 1;
    const int slices = round_up(plan.slices, slices_at_once(plan.width));
    const int column_bytes = copies * plan.operand_stride + (bias_slices + slices) * plan.partial_stride +
                             threads_per_column * ring_bytes_per_thread(plan);
    const int shared = device_.shared_per_block / blocks_per_sm - kStaticSharedBytes -
                       kWarpSize * ring_bytes_per_thread(plan);
    const int widest = std::min(threads / threads_per_column, shared / column_bytes);
    const int teams = teams_at_one_per_sm(plan, device_);
    const int64_t resident = teams * blocks_per_sm, directions = problem_.directions;
    if (product_threads > threads || widest <= 0 || resident == 0) return;
    if (problem_.batch * directions <= resident - teams) return;  // fewer blocks an SM suffice

    plan.columns = narrowest_tile(widest, resident);
    plan.jobs = ceil_div(problem_.batch, plan.columns) * directions;
    plan.operand_bytes = plan.columns * plan.operand_stride;
    plan.partial_slice_stride = plan.columns * plan.partial_stride;
    plan.partials_at = copies * plan.operand_bytes + bias_slices * plan.partial_slice_stride;
    plan.ring_at = plan.partials_at + slices * plan.partial_slice_stride;
    plan.owners = round_up(plan.columns * threads_per_column, kWarpSize);
    product_threads = round_up(product_threads, kWarpSize);
    plan.first_owner = product_threads + plan.owners <= threads ? product_threads : 0;
    plan.shape = {
        .grid = (strategy == Strategy::Grid ? std::min(plan.jobs, resident) : plan.jobs) * plan.blocks,
        .block = std::max(product_threads, plan.first_owner + plan.owners),
        .cluster = strategy == Strategy::Cluster ? plan.blocks : 1,
        .shared_bytes = plan.ring_at + plan.owners * ring_bytes_per_thread(plan),
        .cooperative = strategy == Strategy::Grid};
    if (strategy == Strategy::Grid) plan.l2 = l2_shape(plan);
    add(plan, resident);
  }

  const Problem& problem_;
  const DeviceLimits& device_;
  std::vector<Plan> plans_;
};

// What `compute()` gave before, for the same problem, card and `other` numbers.
template <class Compute>
auto remembered_for(const Problem& problem, const DeviceLimits& device, Compute compute, auto... other) {
  return remembered({int(problem.dtype),
                     problem.allow_tf32,
                     problem.cell.gates,
                     problem.cell.joint_gates,
                     problem.cell.direct_gates,
                     problem.cell.states,
                     problem.cell.slots,
                     problem.cell.is_own,
                     problem.cell.extra_inputs,
                     problem.cell.reduces,
                     problem.exact_projection,
                     problem.backward,
                     problem.steps,
                     problem.batch,
                     problem.rows,
                     problem.hidden,
                     problem.directions,
                     problem.input_size,
                     problem.steps_together,
                     problem.packed,
                     problem.allow_split,
                     problem.cell_suits_mma,
                     device.key(),
                     device.bandwidth_per_sm,
                     other...},
                    compute);
}

// The plans that can run beside the other layers' for a few steps at a time.
std::vector<Plan> plans_on_share(const Problem& problem, int layers, DeviceLimits device) {
  device.sm_count /= layers;
  for (int& clusters : device.resident_clusters) clusters /= layers;
  if (device.sm_count == 0) return {};
  std::vector<Plan> plans = list_plans(problem, device);
  std::erase_if(plans, [](const Plan& plan) {
    return plan.shape.cooperative || !(plan.is_sliced() || plan.strategy == Strategy::Mma);
  });
  return plans;
}

// In float64 a step's small GEMM leaves most of the card to the other layers'. 0 if they should run in turn.
int stepwise_chunk_steps(const Problem& problem, const Plan& plan) {
  // From some 100 stacks on an H200. A step of this many us fills the card by itself.
  constexpr float kLongestStep = 35;
  const int fewest_steps = problem.backward ? 4 : 2;
  if (plan.strategy != Strategy::Stepwise || problem.dtype != DType::Float64 ||
      problem.steps < fewest_steps || plan.microseconds > kLongestStep * problem.steps)
    return 0;
  // The card gains little from more chunks than these, and each costs the host as much as two steps.
  constexpr int kFewestChunks = 4, kMostChunks = 16, kUsualSteps = 4;
  const int steps = std::min(kUsualSteps, (problem.steps + kFewestChunks / 2) / kFewestChunks);
  return std::max<int>(steps, ceil_div(problem.steps, kMostChunks));
}

std::optional<Overlap> find_overlap(const Problem& problem, int layers, const DeviceLimits& device,
                                    int rank) {
  if (problem.steps < 2) return std::nullopt;
  Problem stack = problem, upper = problem, projected = problem;
  stack.layers = layers, upper.input_size = problem.backward ? 0 : problem.hidden, projected.input_size = 0;
  std::vector<Plan> whole = fastest_first(list_plans(stack, device));
  const std::vector<Plan> shared = fastest_first(plans_on_share(projected, layers, device));
  if (rank > 0) {
    constexpr int kChunksForTests = 3;
    whole.insert(whole.end(), shared.begin(), shared.end());
    whole.push_back({Strategy::Stepwise});
    return Overlap{whole[(rank - 1) % whole.size()], ceil_div(problem.steps, kChunksForTests)};
  }

  const Plan alone = choose_plan(list_plans(upper, device), 0);
  if (const int chunk_steps = stepwise_chunk_steps(upper, alone)) return Overlap{alone, chunk_steps};

  std::optional<Overlap> best;
  float least = choose_plan(list_plans(problem, device), 0).microseconds +
                (layers - 1) * (alone.microseconds + hand_over_microseconds(problem, device));
  if (!whole.empty() && whole[0].microseconds < least) best = {whole[0]}, least = whole[0].microseconds;
  if (const int chunks = shared.empty() ? 1 : best_chunk_count(problem, layers, shared[0], least, device);
      chunks > 1)
    best = {shared[0], ceil_div(problem.steps, chunks)};
  return best;
}

}  // namespace

Problem problem_of(const Layer& layer, bool backward) {
  const Sequences& sequences = layer.sequences;
  const int64_t input_size = layer.takes_projection || backward ? 0 : layer.input_size;
  // The narrow projection is exact, and so must be what replaces it.
  const bool is_narrow = input_size > 0 && input_size <= kMaxNarrowInput;
  return {.dtype = layer.dtype,
          .allow_tf32 = layer.allow_tf32,
          .cell = layer.cell_shape,
          .backward = backward,
          .steps = sequences.steps,
          .batch = sequences.batch,
          .rows = sequences.rows,
          .hidden = layer.hidden,
          .directions = layer.directions,
          .input_size = input_size,
          .steps_together = !sequences.lengths || sequences.steps == 1,
          .packed = sequences.batch_sizes != nullptr,
          .allow_split = layer.allow_split,
          .exact_projection = layer.dtype == DType::Float32 && (!layer.allow_tf32 || is_narrow),
          .cell_suits_mma =
              layer.cell == CellOptions::torchs(layer.cell.kind) && layer.cell_shape.exchanges() == 1};
}

std::vector<Plan> list_plans(const Problem& problem, const DeviceLimits& device) {
  return Planner(problem, device).list();
}

Plan plan_recurrence(const Layer& layer, bool backward, const DeviceLimits& device, int rank) {
  const Problem problem = problem_of(layer, backward);
  return remembered_for(
      problem, device, [&] { return choose_plan(list_plans(problem, device), rank); }, rank);
}

std::optional<Overlap> plan_overlap(const Layer& layer, int layers, bool backward, const DeviceLimits& device,
                                    int rank) {
  const Problem problem = problem_of(layer, backward);
  return remembered_for(
      problem, device, [&] { return find_overlap(problem, layers, device, rank); }, layers, rank);
}

bool uses_tensor_cores(DType dtype, bool allow_tf32, const DeviceLimits& device) {
  return device.capability >= kMmaCapability && device.has_tensor_cores_for(dtype, allow_tf32);
}

bool can_fuse(const Problem& problem, const DeviceLimits& device) {
  const int multiple = size_multiple(problem.dtype);
  return device.has_wgmma() && uses_tensor_cores(problem.dtype, problem.allow_tf32, device) &&
         problem.cell.exchanges() == 1 && problem.steps_together && problem.input_size > 0 &&
         problem.input_size % multiple == 0 && problem.hidden % multiple == 0 &&
         std::max(problem.rows, problem.input_size) < kMaxTensorMapSize;
}

int wgmma_step_sequences(int64_t batch, int hidden, const DeviceLimits& device) {
  return ceil_div(batch, kBoxRows) * ceil_div(hidden, kWgmmaStepUnits) <= device.sm_count ? kBoxRows
                                                                                          : 2 * kBoxRows;
}

}  // namespace paddle_ops::rnn
