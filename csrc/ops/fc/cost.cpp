// Times are in microseconds, from a least-squares fit to every plan of some 200 problems on an H100. The plan
// that comes first is on average 2% slower than the best. No other card was timed; they count as an H100 with
// their number of SMs.
#include "ops/fc/cost.h"

#include <cmath>

namespace paddle_ops::fc {
namespace {

constexpr float kFittedSms = 132;

// Two things that overlap, though never perfectly.
float overlapped(float a, float b) { return std::sqrt(std::hypot(a * a, b * b)); }

class Estimator {
 public:
  Estimator(const Problem& problem, const DeviceLimits& device)
      : problem_(problem),
        device_(device),
        m_(problem.rows()),
        k_(problem.depth()),
        n_(problem.columns()),
        size_(size_of(problem.dtype)),
        odd_input_(!problem.input.starts_on_packs(problem.dtype)),
        odd_weight_(!problem.weight.starts_on_packs(problem.dtype)),
        odd_output_(problem.columns() * size_of(problem.dtype) % kPackBytes) {}

  float dots(const Plan& plan) const {
    constexpr float kLatency = 1.2, kEachStep = 0.05;
    const bool in_packs = DotOperands(problem_).width > 1;
    const float waves = std::max(1.f, float(plan.shape.grid) / (kDotBlocksPerSm * device_.sm_count));
    return kLatency + kEachStep * plan.steps +
           overlapped(memory() * (in_packs ? 1 : 1.5f), 0.55f * plan.steps * waves);
  }

  float skinny(const Plan& plan) const {
    constexpr float kLatency = 1.7, kSplit = 0.77, kGather = 1.1, kSharedSm = 0.75, kMemoryShortfall = 1.1;
    const bool mirrored = plan.strategy == Strategy::FewColumns;
    const float rows = std::min<float>(mirrored ? n_ : m_, plan.tile_rows);
    const bool odd_tall = mirrored ? odd_input_ : odd_weight_;
    const bool gathers = !mirrored ? odd_input_ : problem_.weight.transposed ? odd_weight_ : n_ > 1;
    const float step = (size_ == 4 ? 0.32f + 0.047f * rows : 0.72f + 0.016f * rows) +
                       odd_tall * 1.5f / size_ + gathers * 0.036f * plan.tile_rows;
    const float block =
        step * plan.steps / plan.depth_warps + rows * plan.tile_columns / 1024 * (mirrored ? 1.1f : 0.5f);
    const int64_t per_sm = ceil_div(plan.shape.grid, device_.sm_count);
    return kLatency + (plan.splits > 1) * kSplit + (odd_tall || gathers) * kGather +
           overlapped(memory() * kMemoryShortfall, block * (per_sm > 1 ? per_sm * kSharedSm : 1));
  }

  float split_tiles(const Plan& plan) const {
    constexpr float kLatency = 1.5, kSplit = 0.21, kSharedSm = 0.65, kRoundTrip = 0.85;
    const float boxes = plan.tile_columns / kBoxRows, groups = plan.tile_rows / kBoxRows,
                rows = std::min<float>(m_, plan.tile_rows) / kBoxRows;
    const float refill = plan.steps > plan.stages ? kRoundTrip / plan.stages : 0;
    const float products = plan.steps * overlapped(0.024f + 0.028f * boxes * groups + refill,
                                                   0.1f * through_l2(plan, rows + boxes));
    const float finish = boxes * (0.084f + rows * (plan.splits > 1 ? 1.14f : 0.92f));
    const int64_t later = ceil_div(plan.shape.grid, usable_sms(plan.splits, device_)) - 1;
    return kLatency + (plan.splits > 1) * kSplit +
           overlapped(memory(), products + later * (products * kSharedSm + finish)) + finish + padding();
  }

  float persistent_tiles(const Plan& plan) const {
    constexpr float kLatency = 1.8, kWithEveryWarp = 0.41;
    const float boxes = plan.tile_columns / kBoxRows, rows = std::min<float>(m_, plan.tile_rows) / kBoxRows;
    const float products =
        plan.steps * overlapped(0.027f + 0.13f * boxes, 0.087f * through_l2(plan, rows + boxes)) +
        0.34f * boxes;
    const bool is_costly =
        problem_.activation != Activation::Identity && problem_.activation != Activation::Relu;
    const float finish = rows * boxes * (0.5f + 0.3f * is_costly + 0.55f * odd_output_);
    const int64_t later = ceil_div(plan.row_tiles * plan.column_tiles, plan.shape.grid) - 1;
    return kLatency + overlapped(memory(), products + later * overlapped(products, finish)) +
           kWithEveryWarp * finish + padding();
  }

  // cuBLAS's times scatter by 15% about this, so it is 10% above their middle.
  float gemm() const {
    constexpr float kUnaligned = 3.4, kEpilogue = 1.5, kEpilogueMegabyte = 0.56;
    const bool odd = odd_input_ || odd_weight_ || odd_output_;
    const bool padded = odd && is_worth_padding(m_, k_, n_, problem_.dtype, problem_.allow_tf32);
    const float billions =
        std::max(m_, 32.f) * k_ * std::max(n_, 32.f) / 1e9f * kFittedSms / device_.sm_count;
    const float output_megabytes = m_ * n_ * size_ / 1e6f;
    const float product = size_ == 2
                              ? 3.7f + overlapped(memory() * (odd && !padded ? 2.4f : 1.1f), 2.8f * billions)
                              : 6.4f + overlapped(memory() * 1.3f, (problem_.allow_tf32 ? 6 : 57) * billions);
    return product + odd * kUnaligned +
           padded * kPaddedMegabyte * (odd_megabytes() + odd_output_ * output_megabytes) +
           (problem_.activation != Activation::Identity) * (kEpilogue + kEpilogueMegabyte * output_megabytes);
  }

 private:
  static constexpr float kPaddedMegabyte = 0.8;

  float memory() const {
    return (m_ * k_ + k_ * n_ + m_ * n_) * size_ / 3e6f * kFittedSms / device_.sm_count;
  }
  // One step's boxes, by the share of the SMs that fetch them.
  float through_l2(const Plan& plan, float boxes) const {
    return boxes * std::min(1.f, float(plan.shape.grid) / device_.sm_count);
  }
  float odd_megabytes() const { return (odd_input_ * m_ + odd_weight_ * n_) * k_ * size_ / 1e6f; }
  float padding() const { return odd_input_ || odd_weight_ ? 1.5f + kPaddedMegabyte * odd_megabytes() : 0; }

  const Problem& problem_;
  const DeviceLimits& device_;
  float m_, k_, n_, size_;
  bool odd_input_, odd_weight_, odd_output_;
};

}  // namespace

float estimate_microseconds(const Plan& plan, const Problem& problem, const DeviceLimits& device) {
  const Estimator estimator(problem, device);
  switch (plan.strategy) {
    case Strategy::Dots: return estimator.dots(plan);
    case Strategy::SplitTiles: return estimator.split_tiles(plan);
    case Strategy::PersistentTiles: return estimator.persistent_tiles(plan);
    case Strategy::Gemm: return estimator.gemm();
    default: return estimator.skinny(plan);
  }
}

}  // namespace paddle_ops::fc
