// How long each kernel for a single step takes. The constants are a least-squares fit to all of them on 360
// random cells on an H100, where the one that comes first is on average 2% slower than the best.
#include <cmath>

#include "ops/rnn/planner/cost.h"

namespace paddle_ops::rnn {
namespace {

class StepEstimator {
 public:
  StepEstimator(const Layer& layer, const DeviceLimits& device, Costs cost)
      : layer_(layer),
        device_(device),
        cost_(cost),
        batch_(layer.sequences.batch),
        size_(size_of(layer.dtype)),
        gates_(layer.cell_shape.gates),
        depth_(layer.input_size + layer.hidden),
        kibibytes_(depth_ * size_ / 1024),
        unaligned_((layer.input_size | layer.hidden) % (kPackBytes / size_)),
        tensor_cores_(uses_tensor_cores(layer.dtype, layer.allow_tf32, device)) {}

  float dots() const {
    const float chain = unaligned_ ? cost_("step_dots.unaligned_chain", 0.76, "us/KiB")
                                   : cost_("step_dots.chain", 0.32, "us/KiB");
    const float slowdown =
        1 + unaligned_ * cost_("step_dots.unaligned_row", 1.5, "x aligned, over bytes an element") / size_;
    // Its sequences cost a block as much as two more rows of weights.
    const float reading = cost_("step_dots.row", 0.013, "SM us/KiB") * (gates_ + 2) * kibibytes_ * slowdown;
    const int words = size_ == 8 ? 2 : 1;  // the warp adds up a sum word by word
    const float block = cost_("step_dots.block", 0.073, "SM us") +
                        cost_("step_dots.sum", 0.036, "SM us/word") * gates_ * words + reading;
    const float blocks = layer_.directions * layer_.hidden * ceil_div(batch_, kDotRows);
    return latency() + std::hypot(chain * kibibytes_, blocks / device_.sm_count * block);
  }

  float small_tiles() const {
    const float per_kibibyte = tensor_cores_ ? mma_depth() : cost_("small_tile.fma_depth", 3.85, "us/KiB");
    const float later_waves = waves_of(step_tile(false).sequences(), step_tile(false).units()) - 1;
    const float waves = 1 + later_waves * cost_("small_tile.shared_sm", 0.54, "x a lone block");
    const float multiplying = !tensor_cores_ * cost_("small_tile.fma_products", 12000, "SM us/1e9 products") *
                              layer_.directions * billions_per_sm(batch_);
    const float start = size_ == 8 ? cost_("small_tile.double_start", 3.5, "us") : tile_start();
    return std::max(multiplying, tiled(waves, start, per_kibibyte));
  }

  float large_tiles() const {
    return tiled(waves_of(step_tile(true).sequences(), step_tile(true).units()),
                 cost_("large_tile.start", 4.5, "us"), cost_("large_tile.depth", 5.9, "us/KiB"));
  }

  float wgmma() const {
    const int sequences = wgmma_step_sequences(batch_, layer_.hidden, device_);
    const float tile = sequences > kBoxRows ? cost_("wgmma_tile.tall", 1.9, "x a short one") : 1;
    return tiled(waves_of(sequences, kWgmmaStepUnits) * tile, tile_start(), mma_depth());
  }

  float gemms() const {
    constexpr int64_t kNarrowestTile = 32;
    const float sums = memory_microseconds(float(batch_) * gates_ * layer_.hidden * size_, device_);
    const float direction = 2 * latency() + cost_("step_gemms.depth", 0.79, "us/KiB") * kibibytes_ +
                            per_billion() * billions_per_sm(std::max(batch_, kNarrowestTile)) +
                            cost_("step_gemms.memory", 4.2, "x the sums' memory time") * sums;
    return latency() + layer_.directions * direction;
  }

 private:
  float waves_of(int sequences, int units) const {
    return ceil_div(layer_.directions * ceil_div(batch_, sequences) * ceil_div(layer_.hidden, units),
                    device_.sm_count);
  }

  // One direction's products, in billions for each SM.
  float billions_per_sm(float sequences) const {
    return sequences * gates_ * layer_.hidden * depth_ / 1e9f / device_.sm_count;
  }

  float per_billion() const {
    constexpr const char* kUnit = "SM us/1e9 products";
    if (!unaligned_ || !device_.has_tensor_cores_for(layer_.dtype, layer_.allow_tf32))
      return gemm_per_billion(layer_.dtype, layer_.allow_tf32, device_, cost_);
    return size_ == 2 ? cost_("step_gemms.unaligned_half", 3200, kUnit)
                      : cost_("step_gemms.unaligned_tf32", 7600, kUnit);
  }

  float latency() const { return cost_("step.latency", 2.1, "us/launch"); }
  float tile_start() const { return cost_("step_tiles.start", 1.85, "us"); }
  float mma_depth() const { return cost_("step_tiles.mma_depth", 1.8, "us/KiB"); }

  // `start` and `per_kibibyte` are for a tile that reads as much as four gates' weights.
  float tiled(float waves, float start, float per_kibibyte) const {
    const float slowdown = unaligned_ ? cost_("step_tiles.unaligned", 2, "x the aligned time") : 1;
    const float reads = (gates_ + cost_("step_tiles.sequences", 1.5, "x a gate's weights")) / 4;
    return latency() + waves * (start + per_kibibyte * kibibytes_ * slowdown) * reads;
  }

  const Layer& layer_;
  const DeviceLimits& device_;
  Costs cost_;
  int64_t batch_;
  int size_, gates_;
  float depth_, kibibytes_;  // the length of a unit's dot products
  bool unaligned_, tensor_cores_;
};

}  // namespace

float estimate_microseconds(const StepPlan& plan, const Layer& layer, const DeviceLimits& device,
                            Costs cost) {
  const StepEstimator estimator(layer, device, cost);
  switch (plan.kernel) {
    case StepKernel::Dots: return estimator.dots();
    case StepKernel::SmallTiles: return estimator.small_tiles();
    case StepKernel::LargeTiles: return estimator.large_tiles();
    case StepKernel::Wgmma: return estimator.wgmma();
    default: return estimator.gemms();
  }
}

}  // namespace paddle_ops::rnn
