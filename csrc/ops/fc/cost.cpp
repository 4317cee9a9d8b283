// How long each of fc's plans takes. The constants are a least-squares fit to every plan of some 200 problems
// on an H100, where the plan that comes first is on average 2% slower than the best. No other card was timed:
// memory terms follow a card's bandwidth, and the others its count of SMs.
#include "ops/fc/cost.h"

#include <cmath>

namespace paddle_ops::fc {
namespace {

// Two things that overlap, though never perfectly.
float overlapped(float a, float b) { return std::sqrt(std::hypot(a * a, b * b)); }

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
    const float waves = std::max(1.f, float(plan.shape.grid) / (kDotBlocksPerSm * device_.sm_count));
    const float reading = memory() * (in_packs ? 1 : cost_("dots.unaligned_memory", 1.5, "x memory time"));
    const float waiting = cost_("dots.round_trip", 0.55, "us/step/wave") * plan.steps * waves;
    return cost_("dots.latency", 1.2, "us") + cost_("dots.step", 0.05, "us/step") * plan.steps +
           overlapped(reading, waiting);
  }

  float skinny(const Plan& plan) const {
    const bool mirrored = plan.strategy == Strategy::FewColumns;
    const float rows = std::min<float>(mirrored ? n_ : m_, plan.tile_rows);
    const bool odd_tall = mirrored ? odd_input_ : odd_weight_;
    const bool gathers = !mirrored ? odd_input_ : problem_.weight.transposed ? odd_weight_ : n_ > 1;

    float step = size_ == 4 ? cost_("skinny.fma_step", 0.32, "us/step") +
                                  cost_("skinny.fma_row", 0.047, "us/step/row") * rows
                            : cost_("skinny.mma_step", 0.72, "us/step") +
                                  cost_("skinny.mma_row", 0.016, "us/step/row") * rows;
    step += odd_tall * cost_("skinny.unaligned_step", 1.5, "us/step, over bytes an element") / size_;
    step += gathers * cost_("skinny.gathered_row", 0.036, "us/step/row") * plan.tile_rows;
    const float stores = mirrored ? cost_("skinny.strided_stores", 1.1, "us/1024 sums")
                                  : cost_("skinny.stores", 0.5, "us/1024 sums");
    const float block = step * plan.steps / plan.depth_warps + rows * plan.tile_columns / 1024 * stores;
    const int64_t per_sm = ceil_div(plan.shape.grid, device_.sm_count);
    const float blocks = per_sm > 1 ? per_sm * cost_("skinny.shared_sm", 0.75, "x a lone block") : 1;

    return cost_("skinny.latency", 1.7, "us") + (plan.splits > 1) * cost_("skinny.split", 0.77, "us") +
           (odd_tall || gathers) * cost_("skinny.unaligned", 1.1, "us") +
           overlapped(memory() * cost_("skinny.memory", 1.1, "x memory time"), block * blocks);
  }

  float split_tiles(const Plan& plan) const {
    const float boxes = plan.tile_columns / kBoxRows, groups = plan.tile_rows / kBoxRows,
                rows = std::min<float>(m_, plan.tile_rows) / kBoxRows;
    const bool is_split = plan.splits > 1;
    const float refill = plan.steps > plan.stages ? cost_("split.round_trip", 0.85, "us") / plan.stages : 0;
    const float multiplying = cost_("split.step", 0.024, "us/step") +
                              cost_("split.wgmma", 0.028, "us/step/64x64 sums") * boxes * groups + refill;
    const float fetching = cost_("split.fetch", 0.1, "us/box") * through_l2(plan, rows + boxes);
    const float products = plan.steps * overlapped(multiplying, fetching);
    const float stores = is_split ? cost_("split.exchanged_stores", 1.14, "us/64x64 sums")
                                  : cost_("split.stores", 0.92, "us/64x64 sums");
    const float finish = boxes * (cost_("split.staging", 0.084, "us/64 columns") + rows * stores);
    const int64_t later_waves = ceil_div(plan.shape.grid, usable_sms(plan.splits, device_)) - 1;
    const float later_wave = products * cost_("split.shared_sm", 0.65, "x a lone block") + finish;

    return cost_("split.latency", 1.5, "us") + is_split * cost_("split.cluster", 0.21, "us") +
           overlapped(memory(), products + later_waves * later_wave) + finish + padding();
  }

  float persistent_tiles(const Plan& plan) const {
    const float boxes = plan.tile_columns / kBoxRows, rows = std::min<float>(m_, plan.tile_rows) / kBoxRows;
    const float multiplying = cost_("persistent.step", 0.027, "us/step") +
                              cost_("persistent.wgmma", 0.13, "us/step/64 columns") * boxes;
    const float fetching = cost_("persistent.fetch", 0.087, "us/box") * through_l2(plan, rows + boxes);
    const float products = plan.steps * overlapped(multiplying, fetching) +
                           cost_("persistent.staging", 0.34, "us/64 columns") * boxes;
    const bool is_costly =
        problem_.activation != Activation::Identity && problem_.activation != Activation::Relu;
    const float finish = rows * boxes *
                         (cost_("persistent.stores", 0.5, "us/64x64 sums") +
                          cost_("persistent.activation", 0.3, "us/64x64 sums") * is_costly +
                          cost_("persistent.unaligned_stores", 0.55, "us/64x64 sums") * odd_output_);
    const int64_t later_tiles = ceil_div(plan.row_tiles * plan.column_tiles, plan.shape.grid) - 1;

    return cost_("persistent.latency", 1.8, "us") +
           overlapped(memory(), products + later_tiles * overlapped(products, finish)) +
           cost_("persistent.last_finish", 0.41, "x an earlier tile's") * finish + padding();
  }

  // cuBLAS's times scatter by 15% about any such curve, so the fit puts this one 10% above their middle.
  float gemm() const {
    const bool odd = odd_input_ || odd_weight_ || odd_output_;
    const bool padded = odd && is_worth_padding(m_, k_, n_, problem_.dtype, problem_.allow_tf32);
    constexpr float kNarrowestTile = 32;
    const float billions_per_sm =
        std::max(m_, kNarrowestTile) * k_ * std::max(n_, kNarrowestTile) / 1e9f / device_.sm_count;
    const float output_bytes = m_ * n_ * size_;

    const float latency =
        size_ == 2 ? cost_("gemm.half_latency", 3.7, "us") : cost_("gemm.float_latency", 6.4, "us");
    const float reading = size_ > 2        ? cost_("gemm.float_memory", 1.3, "x memory time")
                          : odd && !padded ? cost_("gemm.unaligned_memory", 2.4, "x memory time")
                                           : cost_("gemm.half_memory", 1.1, "x memory time");
    const float per_billion = size_ == 2 ? cost_("gemm.half_products", 369.6, "SM us/1e9 products")
                              : problem_.allow_tf32
                                  ? cost_("gemm.tf32_products", 792, "SM us/1e9 products")
                                  : cost_("gemm.float_products", 7524, "SM us/1e9 products");
    const float epilogue = cost_("gemm.epilogue_latency", 1.5, "us") +
                           cost_("gemm.epilogue_memory", 1.68, "x the output's memory time") *
                               memory_microseconds(output_bytes, device_);

    return latency + overlapped(memory() * reading, per_billion * billions_per_sm) +
           odd * cost_("gemm.unaligned", 3.4, "us") +
           padded * copying(odd_operand_bytes() + odd_output_ * output_bytes) +
           (problem_.activation != Activation::Identity) * epilogue;
  }

 private:
  float memory() const { return memory_microseconds((m_ * k_ + k_ * n_ + m_ * n_) * size_, device_); }
  // One step's boxes, by the share of the SMs that fetch them.
  float through_l2(const Plan& plan, float boxes) const {
    return boxes * std::min(1.f, float(plan.shape.grid) / device_.sm_count);
  }

  float odd_operand_bytes() const { return (odd_input_ * m_ + odd_weight_ * n_) * k_ * size_; }
  float copying(float bytes) const {
    return cost_("padding.memory", 2.4, "x memory time") * memory_microseconds(bytes, device_);
  }
  float padding() const {
    return odd_input_ || odd_weight_ ? cost_("padding.latency", 1.5, "us") + copying(odd_operand_bytes()) : 0;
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
