// How long each of fc's plans takes. The constants are a least-squares fit to the plans of some 1,900
// problems on an H100, where the plan that comes first is on average 2% slower than the best. No other card
// was timed: memory terms follow a card's bandwidth, and the others its count of SMs.
#include "ops/fc/cost.h"

#include <cmath>

namespace paddle_ops::fc {
namespace {

// Two things that overlap, though never perfectly.
float overlapped(float a, float b) { return std::hypot(a, b); }

class Estimator {
 public:
  Estimator(const Problem& problem, const DeviceLimits& device, Costs cost)
      : problem_(problem),
        device_(device),
        cost_(cost),
        m_(problem.rows()),
        k_(problem.depth()),
        n_(problem.columns()),
        size_(size_of(problem.dtype)),
        odd_input_(!problem.input.starts_on_packs(problem.dtype)),
        odd_weight_(!problem.weight.starts_on_packs(problem.dtype)),
        odd_output_(problem.columns() * size_of(problem.dtype) % kPackBytes) {}

  float dots(const Plan& plan) const {
    const bool in_packs = DotOperands(problem_).width > 1;
    const float reading = memory() * (in_packs ? 1 : cost_("dots.unaligned_memory", 2.06, "x memory time"));
    return cost_("dots.latency", 1.07, "us") + cost_("dots.step", 0.31, "us/step") * plan.steps + reading;
  }

  float skinny(const Plan& plan) const {
    const bool mirrored = plan.strategy == Strategy::FewColumns;
    const float rows = std::min<float>(mirrored ? n_ : m_, plan.tile_rows);
    const bool odd_tall = mirrored ? odd_input_ : odd_weight_;
    const bool gathers = !mirrored                    ? odd_input_ || problem_.input.transposed
                         : problem_.weight.transposed ? odd_weight_
                                                      : n_ > 1;

    float step = size_ == 4 ? cost_("skinny.fma_step", 0.19, "us/step") +
                                  cost_("skinny.fma_row", 0.046, "us/step/row") * rows
                            : cost_("skinny.mma_step", 0.35, "us/step") +
                                  cost_("skinny.mma_row", 0.026, "us/step/row") * rows;
    step += odd_tall * cost_("skinny.unaligned_step", 0.78, "us/step, over bytes an element") / size_;
    step += gathers * cost_("skinny.gathered_row", 0.042, "us/step/row") * plan.tile_rows;
    const float stores = cost_("skinny.stores", 0.43, "us/1024 sums");
    // Few columns are written an element to a memory transaction.
    const float scattering = mirrored * cost_("skinny.scattered_stores", 1.28, "SM us/1024 sums") * m_ * n_ /
                             1024 / device_.sm_count;
    // A ragged last step checks its bounds.
    const bool is_ragged = problem_.depth() % skinny_step_depth(pack_width(problem_.dtype, problem_.dtype));
    const bool lies_across_depth = mirrored ? problem_.input.transposed : !problem_.weight.transposed;
    const float block =
        cost_("skinny.block", 1.13, "us") + is_ragged * cost_("skinny.ragged_end", 0.43, "us") +
        (odd_tall && lies_across_depth) * cost_("skinny.unaligned_across", 0.95, "us") +
        step * ceil_div(plan.steps, plan.depth_warps) + rows * plan.tile_columns / 1024 * stores;
    const int64_t per_sm = ceil_div(plan.shape.grid, device_.sm_count);  // which it runs in pairs
    const float blocks = per_sm / 2 * cost_("skinny.pair", 1.2, "x a lone block") + per_sm % 2;

    // Each further tile of rows reads the tall operand again, mostly from L2. Cutting 16-bit packs out of
    // unaligned rows takes as long from there.
    const float again = odd_tall && size_ == 2 ? cost_("skinny.unaligned_read_again", 0.33, "x memory time")
                                               : cost_("skinny.read_again", 0.12, "x memory time");
    const float reads = 1 + (plan.row_tiles - 1) * again;
    const float reading = memory() * reads *
                          (odd_tall ? cost_("skinny.unaligned_memory", 1.31, "x memory time")
                                    : cost_("skinny.memory", 1.08, "x memory time"));
    // While memory fills and drains, a block waits.
    const float exposed = std::min(reading * cost_("skinny.exposed_share", 0.6, "x memory time"),
                                   cost_("skinny.exposed", 1.57, "us"));
    // A last wave of few blocks cannot keep memory busy.
    const float last_wave = std::fmod(plan.shape.grid / (2.f * device_.sm_count), 1);
    const float tail = per_sm > 2 && last_wave > 0
                           ? cost_("skinny.tail", 0.6, "x a lone block") * block * (1 - last_wave)
                           : 0;
    return cost_("skinny.latency", 0.55, "us") + (plan.splits > 1) * cost_("skinny.split", 0.4, "us") +
           overlapped(reading + tail, block * blocks) + exposed + scattering;
  }

  float split_tiles(const Plan& plan) const {
    const float boxes = plan.tile_columns / kBoxRows, groups = plan.tile_rows / kBoxRows,
                rows = std::min<float>(m_, plan.tile_rows) / kBoxRows;
    const bool is_split = plan.splits > 1;
    const float refill = plan.steps > plan.stages ? cost_("split.round_trip", 0.4, "us") / plan.stages : 0;
    const float multiplying = cost_("split.step", 0.029, "us/step") +
                              cost_("split.wgmma", 0.058, "us/step/64x64 sums") * boxes * groups + refill;
    const float fetching = cost_("split.fetch", 0.071, "us/box") * through_l2(plan, rows, boxes);
    const float products = plan.steps * overlapped(multiplying, fetching);
    const float stores = is_split ? cost_("split.exchanged_stores", 1.02, "us/64x64 sums")
                                  : cost_("split.stores", 0.86, "us/64x64 sums");
    const float finish = boxes * (cost_("split.staging", 0.06, "us/64 columns") + rows * stores);
    const int64_t later_waves = ceil_div(plan.shape.grid, usable_sms(plan.splits, device_)) - 1;
    const float later_wave = cost_("split.later_start", 0.076, "us") +
                             products * cost_("split.shared_sm", 0.8, "x a lone block") + finish;

    return cost_("split.latency", 1.54, "us") + is_split * cost_("split.cluster", 0.25, "us") +
           overlapped(tile_memory(), products + later_waves * later_wave) + finish + padding();
  }

  float persistent_tiles(const Plan& plan) const {
    const float boxes = plan.tile_columns / kBoxRows, rows = std::min<float>(m_, plan.tile_rows) / kBoxRows;
    const float multiplying = cost_("persistent.step", 0.047, "us/step") +
                              cost_("persistent.wgmma", 0.11, "us/step/64 columns") * boxes;
    const float fetching = cost_("persistent.fetch", 0.069, "us/box") * through_l2(plan, rows, boxes);
    const float products = plan.steps * overlapped(multiplying, fetching) +
                           cost_("persistent.staging", 0.15, "us/64 columns") * boxes;
    const bool is_costly =
        problem_.activation != Activation::Identity && problem_.activation != Activation::Relu;
    const float finish = rows * boxes *
                         (cost_("persistent.stores", 0.37, "us/64x64 sums") +
                          cost_("persistent.activation", 0.34, "us/64x64 sums") * is_costly +
                          cost_("persistent.unaligned_stores", 0.27, "us/64x64 sums") * odd_output_);
    const int64_t later_tiles = ceil_div(plan.row_tiles * plan.column_tiles, plan.shape.grid) - 1;

    return cost_("persistent.latency", 1.94, "us") +
           overlapped(tile_memory(), products + later_tiles * overlapped(products, finish)) +
           cost_("persistent.last_finish", 0.6, "x an earlier tile's") * finish + padding();
  }

  // cuBLAS's times scatter by 15% about any such curve.
  float gemm() const {
    const bool odd = odd_input_ || odd_weight_ || odd_output_;
    const auto padded =
        plan_padding(problem_.input, problem_.weight, problem_.dtype, problem_.allow_tf32, device_);
    const bool unaligned = odd && !padded,
               tensor_cores = device_.has_tensor_cores_for(problem_.dtype, problem_.allow_tf32);
    constexpr float kTileSide = 32;
    const bool is_vector = std::min(m_, n_) == 1;  // which has kernels of its own
    const float side = is_vector ? 1 : kTileSide;
    const float billions_per_sm =
        std::max(m_, side) * std::max(k_, kTileSide) * std::max(n_, side) / 1e9f / device_.sm_count;
    const float output = memory_microseconds(m_ * n_ * size_, device_);

    const float latency =
        size_ == 2 ? cost_("gemm.half_latency", 2.67, "us") : cost_("gemm.float_latency", 2.9, "us");
    // A long sum takes its steps in turn, or else a second launch to add up its parts.
    const bool is_fastest = size_ == 2 && tensor_cores && !unaligned;
    const float per_thousand = is_fastest     ? cost_("gemm.half_depth", 0.77, "us/1000 of K")
                               : tensor_cores ? cost_("gemm.slow_depth", 4.1, "us/1000 of K")
                                              : cost_("gemm.float_depth", 7.26, "us/1000 of K");
    const float split = is_fastest ? cost_("gemm.half_split", 2.4, "us") : cost_("gemm.split", 3.7, "us");
    // A vector's sums are spread over threads, but not in float32 with a bias.
    const float chain = is_vector && size_ != 4 ? 0 : std::min(per_thousand * k_ / 1000, split);
    const float reading = size_ > 2   ? cost_("gemm.float_memory", 1.03, "x memory time")
                          : unaligned ? cost_("gemm.unaligned_memory", 1.41, "x memory time")
                                      : cost_("gemm.half_memory", 1.03, "x memory time");
    const float per_billion = size_ == 8      ? cost_("gemm.double_products", 9500, "SM us/1e9 products")
                              : !tensor_cores ? cost_("gemm.float_products", 6620, "SM us/1e9 products")
                              : size_ == 2    ? cost_("gemm.half_products", 321, "SM us/1e9 products")
                                              : cost_("gemm.tf32_products", 941, "SM us/1e9 products");
    const float slowdown =
        unaligned && tensor_cores
            ? cost_("gemm.unaligned_products", 25.1, "x aligned, over bytes an element") / size_
            : 1;
    const float epilogue = cost_("gemm.epilogue_latency", 1.3, "us") +
                           cost_("gemm.epilogue_memory", 1.65, "x the output's memory time") * output;

    return latency + chain + overlapped(memory() * reading, per_billion * slowdown * billions_per_sm) +
           (unaligned && size_ == 2) * cost_("gemm.unaligned", 0.36, "us") +
           (padded ? cost_("gemm.padding", 1.59, "us") + copying(padded->copied_bytes) : 0) +
           (problem_.activation != Activation::Identity) * epilogue;
  }

 private:
  float memory() const { return memory_microseconds((m_ * k_ + k_ * n_ + m_ * n_) * size_, device_); }
  float tile_memory() const { return memory() * cost_("tiles.memory", 0.95, "x memory time"); }
  // One step's boxes, by the share of the SMs that fetch them.
  float through_l2(const Plan& plan, float of_input, float of_weight) const {
    const float boxes = of_input * box(problem_.input) + of_weight * box(problem_.weight);
    return boxes * std::min(1.f, float(plan.shape.grid) / device_.sm_count);
  }

  // TMA takes longer over rows that straddle sectors or lines, and over a box that is partly outside its
  // array.
  float box(const MatrixView& matrix) const {
    constexpr int kSectorBytes = 32, kLineBytes = 128;
    const int64_t length = (matrix.transposed ? matrix.rows : matrix.columns) * size_,
                  stride = matrix.stride * size_;
    if (length < kBoxRowBytes) return 1 + cost_("box.short_rows", 4.73, "x a whole box");
    if (!matrix.starts_on_packs(problem_.dtype)) return 1;  // its copy is aligned
    return 1 + (stride % kSectorBytes ? cost_("box.off_sector", 1.54, "x a whole box")
                : stride % kLineBytes ? cost_("box.off_line", 0.41, "x a whole box")
                                      : 0);
  }

  float odd_operand_bytes() const { return (odd_input_ * m_ + odd_weight_ * n_) * k_ * size_; }
  float copying(float bytes) const {
    return cost_("padding.memory", 2.15, "x memory time") * memory_microseconds(bytes, device_);
  }
  float padding() const {
    return odd_input_ || odd_weight_ ? cost_("padding.latency", 1.16, "us") + copying(odd_operand_bytes())
                                     : 0;
  }

  const Problem& problem_;
  const DeviceLimits& device_;
  Costs cost_;
  float m_, k_, n_, size_;
  bool odd_input_, odd_weight_, odd_output_;
};

}  // namespace

float estimate_microseconds(const Plan& plan, const Problem& problem, const DeviceLimits& device,
                            Costs cost) {
  const Estimator estimator(problem, device, cost);
  switch (plan.strategy) {
    case Strategy::Dots: return estimator.dots(plan);
    case Strategy::SplitTiles: return estimator.split_tiles(plan);
    case Strategy::PersistentTiles: return estimator.persistent_tiles(plan);
    case Strategy::Gemm: return estimator.gemm();
    default: return estimator.skinny(plan);
  }
}

}  // namespace paddle_ops::fc
