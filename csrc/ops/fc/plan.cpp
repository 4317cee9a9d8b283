#include "ops/fc/plan.h"

#include "ops/fc/cost.h"
#include "runtime/memo.h"
#include "runtime/ranking.h"

namespace paddle_ops::fc {
namespace {

constexpr int kSplits[] = {1, 2, 3, 4, 6, 8};
constexpr int64_t kMaxSize = 1 << 30;  // our kernels keep each size and stride in an int
// Prefetching saves 10% on a weight of 5 MB, and costs 5% on one of 32.
constexpr int kMostPrefetchedBytesPerSm = 64 << 10;
// With this many stages in half an SM, the next launch can start in the other half.
constexpr int kFewestStages = 4;
// Near ties go to our kernels, whose times scatter less about their estimates.
constexpr float kGemmHandicap = 1.03;
// But a large product with nothing to fuse goes to cuBLAS, which is 3% faster at the card's power limit.
constexpr float kPlainGemmAdvantage = 0.9;
constexpr int64_t kFewestPlainSize = 1024;
// The most steps that one warp adds up in float32. A chain of 1,250 steps rounds more than twice as much as
// cuBLAS does for one row.
constexpr int kMostFloatSteps = 512;

class Planner {
 public:
  Planner(const Problem& problem, const DeviceLimits& device) : problem_(problem), device_(device) {}

  std::vector<Plan> list() && {
    plans_.reserve(64);
    add({Strategy::Gemm});
    const int size = size_of(problem_.dtype);
    const int64_t largest = std::max({problem_.rows(), problem_.depth(), problem_.columns(),
                                      problem_.input.stride, problem_.weight.stride});
    if (std::min({problem_.rows(), problem_.depth(), problem_.columns()}) == 0 || largest >= kMaxSize)
      return std::move(plans_);
    if (problem_.rows() == 1 || problem_.columns() == 1) add_dots();
    const bool has_product = size == 4 || (size == 2 && device_.capability >= kMmaCapability);
    if (has_product && problem_.depth() * size >= 2 * kPackBytes) {
      constexpr int kMostSlim = 256;
      if (problem_.rows() <= kMostSlim) add_skinny(Strategy::FewRows, problem_.rows(), problem_.columns());
      if (problem_.columns() <= kMostSlim)
        add_skinny(Strategy::FewColumns, problem_.columns(), problem_.rows());
    }
    if (size == 2 && device_.has_wgmma() && !problem_.input.transposed) {
      for (int boxes = 1; boxes <= 4; ++boxes) {
        if (problem_.columns() <= (boxes - 1) * kBoxRows) break;
        add_persistent(boxes);
        if (boxes <= 2) add_split(1, boxes);
        if (boxes <= 2 && problem_.rows() > kBoxRows) add_split(2, boxes);
      }
    }
    return std::move(plans_);
  }

 private:
  void add(Plan plan) {
    const int64_t weight_bytes = problem_.depth() * problem_.columns() * size_of(problem_.dtype);
    const bool streams_input =
        plan.strategy == Strategy::FewColumns || (plan.strategy == Strategy::Dots && problem_.rows() > 1);
    plan.prefetches = !streams_input && weight_bytes <= kMostPrefetchedBytesPerSm * device_.sm_count;
    plan.microseconds = estimate_microseconds(plan, problem_, device_);
    const bool is_plain =
        problem_.activation == Activation::Identity &&
        std::min({problem_.rows(), problem_.depth(), problem_.columns()}) >= kFewestPlainSize;
    if (plan.strategy == Strategy::Gemm) plan.microseconds *= is_plain ? kPlainGemmAdvantage : kGemmHandicap;
    plans_.push_back(plan);
  }

  // Calls `body(plan)` for each split of `steps` that leaves every block some, and the card not overfull.
  template <class Body>
  void for_each_split(Plan plan, int rows, int steps, int step_multiple, int blocks_per_sm, Body body) const {
    if (plan.row_tiles * plan.column_tiles >= kMaxSize) return;
    plan.by_row_tiles = Divisor(plan.row_tiles);
    for (int splits : kSplits) {
      plan.splits = plan.shape.cluster = splits;
      plan.steps = round_up(ceil_div(steps, splits), step_multiple);
      plan.shape.grid = plan.row_tiles * plan.column_tiles * splits;
      if (splits > 1 &&
          (splits > device_.max_cluster() ||
           plan.shape.grid > std::min(blocks_per_sm * device_.sm_count, 2 * usable_sms(splits, device_))))
        continue;
      plan.owned_rows = ceil_div(rows, splits);
      plan.by_splits = Divisor(splits), plan.by_owned_rows = Divisor(plan.owned_rows);
      if (ceil_div(steps, plan.steps) == splits) body(plan);
    }
  }

  static int inbox_bytes(const Plan& plan) {
    return plan.splits > 1 ? plan.splits * plan.owned_rows * plan.tile_columns * sizeof(float) : 0;
  }

  void add_dots() {
    const DotOperands operands(problem_);
    if (!operands.lie_along_depth()) return;
    const int64_t steps_of_one = ceil_div(problem_.depth(), operands.width * dot_loads(operands.width));
    const int most_lanes = std::min<int64_t>(next_power_of_two(steps_of_one), kDotThreads);
    for (int lanes = ceil_div(most_lanes, 2); lanes <= most_lanes; lanes *= 2) {
      Plan plan{.strategy = Strategy::Dots,
                .tile_rows = 1,
                .tile_columns = kDotThreads / lanes,
                .row_tiles = 1,
                .column_tiles = ceil_div(operands.tall.rows, kDotThreads / lanes),
                .steps = int(ceil_div(steps_of_one, lanes)),
                .lanes = lanes};
      plan.shape = {plan.column_tiles, kDotThreads};
      add(plan);
    }
  }

  void add_skinny(Strategy strategy, int64_t slim, int64_t tall) {
    const int width = pack_width(problem_.dtype, problem_.dtype),
              steps = ceil_div(problem_.depth(), skinny_step_depth(width));
    for (int warps = 1; warps <= kSkinnyWarps && warps < 2 * steps; warps *= 2) {
      if (problem_.dtype == DType::Float32 && steps > kMostFloatSteps * warps && warps < kSkinnyWarps)
        continue;
      Plan plan{.strategy = strategy,
                .tile_rows = kSkinnyTileRows * (slim > kSkinnyTileRows ? 2 : 1),
                .tile_columns = kSkinnyWarps / warps * skinny_warp_columns(width),
                .depth_warps = warps,
                .shape = {.block = kSkinnyWarps * kWarpSize}};
      plan.row_tiles = ceil_div(slim, plan.tile_rows);
      plan.column_tiles = ceil_div(tall, plan.tile_columns);
      const int rows = std::min<int64_t>(slim, plan.tile_rows);
      plan.inbox_at = warps * rows * sums_stride(plan.tile_columns) * sizeof(float);
      for_each_split(plan, rows, steps, warps, warps >= 4 ? 2 : 0, [&](Plan split) {
        split.shape.shared_bytes = split.inbox_at + inbox_bytes(split);
        add(split);
      });
    }
  }

  Plan tiled(Strategy strategy, int groups, int boxes) const {
    const int rows = groups * kBoxRows, columns = boxes * kBoxRows;
    return {.strategy = strategy,
            .tile_rows = rows,
            .tile_columns = columns,
            .row_tiles = ceil_div(problem_.rows(), rows),
            .column_tiles = ceil_div(problem_.columns(), columns),
            .steps = int(ceil_div(2 * problem_.depth(), kBoxRowBytes))};
  }

  static int stages_within(int bytes, int boxes_per_stage) {
    return std::min(kMaxPipelineStages,
                    (bytes - kStaticSharedBytes - kSwizzleBytes) / (boxes_per_stage * kBoxBytes));
  }

  void add_split(int groups, int boxes) {
    Plan plan = tiled(Strategy::SplitTiles, groups, boxes);
    if (plan.row_tiles * plan.column_tiles > 8 * device_.sm_count) return;
    plan.shape.block = (groups + 1) * kWarpgroupThreads;
    const int rows = std::min<int64_t>(problem_.rows(), plan.tile_rows);
    for_each_split(plan, rows, plan.steps, 1, 1, [&](Plan split) {
      const int inbox = inbox_bytes(split);
      const int in_half = stages_within(device_.shared_per_block / 2 - kSwizzleBytes - inbox, groups + boxes);
      const bool shares_sm = in_half >= std::min(split.steps, kFewestStages) ||
                             (in_half >= 3 && split.shape.grid > device_.sm_count);
      split.stages = std::min(
          split.steps, shares_sm ? in_half : stages_within(device_.shared_per_block - inbox, groups + boxes));
      split.inbox_at = std::max<int>(split.stages * (groups + boxes) * kBoxBytes,
                                     rows * sums_stride(split.tile_columns) * sizeof(float));
      split.shape.shared_bytes = kSwizzleBytes + split.inbox_at + inbox;
      add(split);
    });
  }

  void add_persistent(int boxes) {
    constexpr int kGroups = kPersistentRows / kBoxRows;
    Plan plan = tiled(Strategy::PersistentTiles, kGroups, boxes);
    const int staged_bytes = kPersistentRows * sums_stride(plan.tile_columns) * 2;
    const int64_t tiles = plan.row_tiles * plan.column_tiles;
    if (tiles >= kMaxSize) return;
    plan.by_column_tiles = Divisor(plan.column_tiles);
    plan.by_last_band = Divisor((plan.row_tiles - 1) % kBandRows + 1);
    plan.stages = stages_within(device_.shared_per_block - staged_bytes, kGroups + boxes);
    plan.shape = {.grid = std::min<int64_t>(tiles, device_.sm_count),
                  .block = persistent_threads(boxes),
                  .shared_bytes = pipeline_bytes(kGroups + boxes, plan.stages) + staged_bytes};
    add(plan);
  }

  const Problem& problem_;
  const DeviceLimits& device_;
  std::vector<Plan> plans_;
};

}  // namespace

DotOperands::DotOperands(const Problem& problem) : tall(problem.weight.t()), vector(problem.input) {
  if (problem.rows() > 1) std::swap(tall, vector);
  for (MatrixView* matrix : {&tall, &vector}) {
    // The layout of a single row is only how far apart its elements are.
    if (matrix->rows == 1 && (!matrix->transposed || matrix->stride == 1))
      *matrix = {matrix->data, 1, matrix->columns, 0};
  }
  const bool in_packs = tall.moves_in_packs(problem.dtype) && vector.moves_in_packs(problem.dtype);
  width = in_packs ? pack_width(problem.dtype, problem.dtype) : 1;
}

std::vector<Plan> list_plans(const Problem& problem, const DeviceLimits& device) {
  return Planner(problem, device).list();
}

Plan plan_forward(const Problem& problem, const DeviceLimits& device, int rank) {
  const auto& [input, weight, dtype, activation, allow_tf32] = problem;
  return remembered({input.rows, input.columns, weight.columns, input.stride, weight.stride, input.transposed,
                     weight.transposed, is_aligned(input.data), is_aligned(weight.data), int(dtype),
                     int(activation), allow_tf32, rank, device.key(), device.bandwidth_per_sm},
                    [&] { return choose_plan(list_plans(problem, device), rank); });
}

std::optional<Plan> plan_gated(const GatedParams& params, const DeviceLimits& device, int rank) {
  // Each further 16 rows would read both weights again.
  constexpr int kMostRows = 2 * kSkinnyTileRows;
  Problem both = params.problem;
  const auto suits = [&](const MatrixView& weight) {
    return weight.transposed && weight.stride == both.weight.stride && weight.starts_on_packs(both.dtype);
  };
  if (both.rows() > kMostRows || !suits(both.weight) || !suits(params.up_weight)) return std::nullopt;
  both.weight.columns *= 2;
  return remembered({both.rows(), both.depth(), both.columns(), both.input.stride, both.input.transposed,
                     both.weight.stride, is_aligned(both.input.data), int(both.dtype), rank, device.key(),
                     device.bandwidth_per_sm},
                    [&] {
                      std::vector<Plan> plans = list_plans(both, device);
                      std::erase_if(plans,
                                    [](const Plan& plan) { return plan.strategy != Strategy::FewRows; });
                      return plans.empty() ? std::nullopt : std::optional(choose_plan(plans, rank));
                    });
}

std::optional<Padding> plan_padding(const MatrixView& a, const MatrixView& b, DType dtype, bool allow_tf32,
                                    const DeviceLimits& device) {
  // The two copies take 4 us. At 256 x 1023 x 1001 they halve cuBLAS's 22.
  constexpr double kFewestProducts = 1 << 27;
  // The products that each copied element must serve. Unaligned operands slow TF32 down less than 16 bits.
  const double fewest_uses = size_of(dtype) == 2 ? 64 : 160;
  const auto whole = [&](int64_t size, bool is_contiguous) {
    return is_contiguous ? round_up(size, pack_width(dtype, dtype)) : size;
  };
  const int64_t m = whole(a.rows, a.transposed), k = whole(a.columns, !a.transposed || b.transposed),
                n = whole(b.columns, true);
  const bool copies_a = m != a.rows || k != a.columns || !a.starts_on_packs(dtype),
             copies_b = k != b.rows || n != b.columns || !b.starts_on_packs(dtype),
             copies_result = m != a.rows || n != b.columns;
  const double copied = copies_a * m * k + copies_b * k * n + copies_result * m * n;
  if (!device.has_tensor_cores_for(dtype, allow_tf32) || copied == 0 ||
      double(m) * k * n < std::max(kFewestProducts, fewest_uses * copied))
    return std::nullopt;
  return Padding{m, k, n, copies_result, float(copied * size_of(dtype))};
}

}  // namespace paddle_ops::fc
