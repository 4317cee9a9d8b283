// How long each plan of a recurrence takes. Moving the inputs and outputs costs every plan the same, and is
// left out. So is projecting the input, which is taken off the time of the plans that do it themselves.
//
// The constants are least-squares fits to 700 to 3,400 problems of 2 to 150 steps on an H100, where the plan
// that comes first is on average 2% slower than the best. Those named `warp`, `gates.wide`, `gates.double`
// and `double_products` are estimates. No other card was timed: memory terms follow a card's bandwidth, and
// the others its count of SMs.
#include "ops/rnn/planner/cost.h"

#include <cmath>

#include "device/tile_shape.h"
#include "ops/rnn/mma/grid/shape.h"
#include "ops/rnn/mma/wide/shape.h"

namespace paddle_ops::rnn {
namespace {

constexpr int kSchedulersPerSm = 4;
constexpr float kUnitWords = 96;  // costs that grow with a thread's weights are given for this many
constexpr double kSlowCell =
    1.6;  // in usual cells: one with the exact tanh, or with no exchange to hide behind

class Estimator {
 public:
  Estimator(const Plan& plan, const Problem& problem, const DeviceLimits& device, Costs cost)
      : plan_(plan),
        problem_(problem),
        device_(device),
        cost_(cost),
        size_(size_of(problem.dtype)),
        sums_(float(problem.batch) * problem.cell.gates * problem.hidden) {}

  float stepwise() const {
    // With few sequences a step's GEMM waits for its weights instead.
    const float weights =
        memory_microseconds(size_ * problem_.cell.gates * problem_.hidden * problem_.hidden, device_);
    const float passes = problem_.backward ? cost_("stepwise.backward_memory", 3.2, "x the sums' memory time")
                                           : cost_("stepwise.memory", 1.8, "x the sums' memory time");
    const float work =
        passes * memory_microseconds(sums_ * size_, device_) + std::max(products(problem_.hidden), weights);
    const float launches = exchanges() * problem_.steps;
    const float on_card = cost_("stepwise.launches", 6.9, "us/exchange") * launches + work * mean_steps();
    // Outside a graph the card waits for the host. Two directions overlap on the card, but not there.
    const float on_host = cost_("stepwise.host", 10, "us/exchange") * launches;
    return std::max(on_card, on_host) * problem_.directions;
  }

  float fused() const {
    const int sequences = wgmma_step_sequences(problem_.batch, problem_.hidden, device_);
    const float input = problem_.input_size, depth_kilobytes = (input + problem_.hidden) * size_ / 1024;
    const float tile =
        (cost_("fused.tile", 4.6, "us") + cost_("fused.depth", 2.9, "us/KiB") * depth_kilobytes) *
        (sequences > kBoxRows ? cost_("fused.tall", 1.6, "x a short tile") : 1);
    const int64_t tiles = ceil_div(problem_.batch, sequences) * ceil_div(problem_.hidden, kWgmmaStepUnits);
    const float boxes = (problem_.cell.gates + 1) / 4.f;  // the constants are for three gates
    const float step = ceil_div(tiles, device_.sm_count) * tile * boxes;
    return step * problem_.steps * problem_.directions - whole_projection(input, problem_.steps);
  }

  // The time that projecting one step's input takes.
  float projection(float input_size) const {
    return products(input_size) + cost_("projection.memory", 2, "x the sums' memory time") *
                                      memory_microseconds(sums_ * size_, device_);
  }

  float warp() const {
    const float words = plan_.units * problem_.cell.gates;
    const float block =
        plan_.units <= kWarpSize ? cost_("warp.block", 0.06, "us/step") +
                                       cost_("warp.weights", 0.128, "us/96 words") * words / kUnitWords
        : problem_.backward
            ? cost_("warp.widest_backward_block", 0.38, "us/step") * words / kMostWeightRegisters
            : cost_("warp.widest_block", 0.21, "us/step") * words / kMostWeightRegisters;
    return likely_steps() * cost_("warp.latency", 0.11, "us/exchange") * exchanges() +
           steps_in(ceil_div(plan_.jobs, device_.sm_count)) * block + transposition();
  }

  float teams() const {
    const int blocks_per_sm =
        ceil_div(std::min<int64_t>(plan_.jobs, plan_.resident_teams), teams_at_one_per_sm(plan_, device_));
    const float step = exchange(blocks_per_sm) + product(blocks_per_sm) + gates();
    const int64_t waves = ceil_div(plan_.jobs, plan_.resident_teams);
    return transposition() + (plan_.strategy == Strategy::Grid) * cost_("grid.start", 1.5, "us") +
           start_of_wave(blocks_per_sm) * waves + step * steps_in(waves);
  }

  float mma() const {
    const MmaShape shape{kMmaKernels[plan_.mma.kernel], problem_.cell, problem_.backward};
    const Fragments fragments = shape.fragments();
    const bool is_lone = shape.kernel.is_lone();
    // Split weights come with the exact tanh, and a lone block's backward pass has no exchange to hide
    // behind.
    const bool is_slow = problem_.backward ? is_lone : shape.kernel.split != Split::None;
    const float cells = plan_.width * (problem_.cell.gates + 1) / 5.f * (is_slow ? kSlowCell : 1);
    const float warp =
        cost_("mma_team.product", 0.168, "us/32 MMAs") * (fragments.count + fragments.spilled()) / 32 +
        cost_("mma_team.cell", 0.045, "us/LSTM cell") * cells +
        cost_("mma_team.projection", 0.33, "us/32 loads") * projection_loads(shape) / 32;
    // Forward a block receives h in float16, and backward partial sums in float32.
    const int sent_columns = is_lone ? 0 : shape.sent_columns(plan_.columns);
    const float kibibytes = problem_.hidden * sent_columns * (problem_.backward ? 4 : 2) / 1024.f;
    const float step = cost_("mma_team.latency", 0.058, "us/step") +
                       warp * shape.cell_warps() / kSchedulersPerSm +
                       cost_("mma_team.transfer", 0.048, "us/KiB") * kibibytes;
    // A layer starts a chunk after the one below, and takes half a chunk's time to get it.
    const float lag = 1.5 * (plan_.layers - 1) * std::min(plan_.mma.chunk_steps(), problem_.steps);
    return mma_waves(step, lag) - own_projection();
  }

  // A step takes as long as one tile's way round the team, or as the turns of all tiles. Where the two are
  // close, they hinder each other.
  float mma_grid() const {
    const int gates = problem_.cell.gates, hops = problem_.backward && gates > 1 ? 2 : 1;
    const float weights = round_up(problem_.hidden, kGridDepthStep) * gates / (4.f * kMostGridDepth);
    const float round = cost_("mma_grid.exchange", 0.5, "us/hop") * hops +
                        cost_("mma_grid.product", 0.63, "us/LSTM of 1024") * weights;
    const float products = (1 + 2 * weights) / 3, owners = (gates + 4) / 8.f / plan_.owner_groups;
    const float turns = cost_("mma_grid.turn", 0.7, "us/LSTM tile") * std::max(products, owners) *
                        (plan_.columns / kMmaColumns) * (hops + 1) / 2;
    return mma_waves(scaling() * std::cbrt(std::pow(round, 3) + std::pow(turns, 3)));
  }

  // A wgmma takes as long for one sequence as for all, but the cells of an unused tile are skipped.
  float mma_wide() const {
    const WideShape shape{problem_.cell, round_up(problem_.hidden, kWideDepthStep), plan_.split};
    const int input_products =
        plan_.mma.projects_input * plan_.mma.source_bytes / (kFragmentSide * kHalfBytes) * shape.gate_pairs();
    const float cells =
        plan_.columns / kMmaColumns * (problem_.cell.gates + 1) / 5.f * (shape.parts() > 1 ? kSlowCell : 1);
    const float step =
        cost_("mma_wide.latency", 0.47, "us/step") +
        cost_("mma_wide.product", 0.92, "us/32 wgmmas") * (shape.fragments().count + input_products) / 32 +
        cost_("mma_wide.cells", 0.072, "us/LSTM tile") * cells;
    return mma_waves(scaling() * step) - own_projection();
  }

  // The GEMMs that project the input of this many steps.
  float whole_projection(float input_size, float steps) const {
    return (projection(input_size) * steps + cost_("projection.latency", 4.2, "us")) * problem_.directions;
  }

  float mean_steps() const {
    return problem_.packed ? float(problem_.rows) / problem_.batch : problem_.steps;
  }

 private:
  int exchanges() const { return problem_.cell.exchanges(); }

  // The arithmetic of a GEMM that forms one step's sums.
  float products(float depth) const {
    return gemm_per_billion(problem_.dtype, problem_.allow_tf32, device_, cost_) * sums_ * depth / 1e9f /
           device_.sm_count;
  }

  float own_projection() const {
    return plan_.mma.projects_input ? whole_projection(problem_.input_size, mean_steps()) : 0;
  }

  // Each wave of an MMA strategy's teams stages its weights anew, and in a stack fills its pipeline anew.
  float mma_waves(float step, float lag = 0) const {
    const int64_t waves = ceil_div(plan_.jobs * plan_.layers, plan_.resident_teams);
    return (cost_("mma_team.start", 5.9, "us") + start_of_wave(1) + step * lag) * waves +
           step * steps_in(waves);
  }

  // What it adds to a step to keep float32 within the range of float16, and to move twice the bytes.
  float scaling() const { return size_ == 4 ? cost_("mma_team.scaling", 1.35, "x a 16-bit step") : 1; }

  // What a mover reads from shared memory for a step and 32 units. An exact product takes three times as
  // long.
  float projection_loads(const MmaShape& shape) const {
    const bool is_exact = plan_.mma.projects_exactly && shape.kernel.split == Split::Both &&
                          (plan_.layers == 1 || !problem_.allow_tf32);
    return float(plan_.mma.ring_columns) / kFragmentSide * plan_.mma.source_bytes / kProjectedBytes *
           (shape.sums() + 2) * (is_exact ? 3 : 1);
  }

  // A persistent backward pass first transposes the weights, in a launch of its own.
  float transposition() const { return problem_.backward * cost_("transposition", 5.8, "us"); }

  // Each wave of teams loads its weights anew.
  float start_of_wave(int blocks_per_sm) const {
    const float kibibytes =
        blocks_per_sm * plan_.units * problem_.cell.gates * problem_.hidden * size_ / 1024;
    return cost_("team.start", 0.8, "us") + (size_ == 8) * cost_("team.double_start", 1.9, "us") +
           (plan_.strategy == Strategy::Cluster) * cost_("cluster.start", 0.67, "us") +
           cost_("team.weights", 0.018, "SM us/KiB") * kibibytes;
  }

  // Where the host cannot see the lengths, `steps` is only a bound. A persistent kernel stops by itself.
  float likely_steps() const {
    return problem_.packed ? problem_.steps
                           : std::min<int64_t>(problem_.steps, 2 * problem_.rows / problem_.batch);
  }

  // Packed sequences are sorted, so only the first wave of tiles is as long as the longest.
  float steps_in(int64_t waves) const {
    return likely_steps() + (waves - 1) * std::min(likely_steps(), mean_steps());
  }

  float exchange(int blocks_per_sm) const {
    if (plan_.strategy == Strategy::Block) return cost_("block.latency", 0.19, "us/exchange") * exchanges();
    const int vectors = problem_.matrix().vectors(),
              operand_size = plan_.tensor_cores ? size_ : std::max<int>(size_, sizeof(float));
    const float kilobytes = vectors * plan_.columns * problem_.hidden * operand_size / 1024.f;
    if (plan_.strategy == Strategy::Grid) {
      const float latency = plan_.l2.is_polled ? cost_("grid.polled_latency", 0.8, "us/exchange")
                                               : cost_("grid.latency", 1.3, "us/exchange");
      return latency * exchanges() + cost_("grid.arrival", 0.0042, "us/block") * plan_.blocks +
             cost_("grid.transfer", 0.051, "us/KiB") * kilobytes;
    }
    return cost_("cluster.latency", 0.28, "us/exchange") * exchanges() +
           cost_("cluster.store", 0.0051, "us/block/vector") * plan_.blocks * vectors +
           cost_("cluster.transfer", 0.032, "us/KiB") * kilobytes * blocks_per_sm;
  }

  // A round is one pass over a thread's weights: for one column, or for an MMA's eight.
  float product(int blocks_per_sm) const {
    const int warps = ceil_div(plan_.units * plan_.slices * (plan_.tensor_cores ? 2 : 1), kWarpSize);
    const int queued = ceil_div(warps * blocks_per_sm, kSchedulersPerSm);
    const float light =
        plan_.tensor_cores
            ? ceil_div(plan_.columns, 8) * (cost_("mma.round", 0.13, "us/96 words") +
                                            cost_("mma.queued_warp", 0.066, "us/96 words") * queued)
            : plan_.columns * (cost_("fma.round", 0.055, "us/96 words") +
                               cost_("fma.queued_warp", 0.061, "us/96 words") * queued);
    return light * plan_.words / kUnitWords;
  }

  float gates() const {
    const float wide =
        (plan_.width == 4) * cost_("gates.wide", 0.115, "us/96 words") * plan_.words / kUnitWords;
    return cost_("gates.partial_sum", 0.003, "us/sum") * plan_.slices * plan_.width *
               problem_.matrix().sums() +
           (plan_.first_owner == 0) * cost_("gates.both_roles", 0.039, "us/step") + wide +
           (size_ == 8) * cost_("gates.double", 0.6, "us/step");
  }

  const Plan& plan_;
  const Problem& problem_;
  const DeviceLimits& device_;
  Costs cost_;
  float size_, sums_;  // bytes of an element; elements of one step's projection
};

}  // namespace

float gemm_per_billion(DType dtype, bool allow_tf32, const DeviceLimits& device, Costs cost) {
  constexpr const char* kUnit = "SM us/1e9 products";
  if (dtype == DType::Float64) return cost("gemm.double_products", 3850, kUnit);
  if (!device.has_tensor_cores_for(dtype, allow_tf32)) return cost("gemm.float_products", 8400, kUnit);
  return dtype == DType::Float32 ? cost("gemm.tf32_products", 1100, kUnit)
                                 : cost("gemm.half_products", 320, kUnit);
}

float estimate_microseconds(const Plan& plan, const Problem& problem, const DeviceLimits& device,
                            Costs cost) {
  const Estimator estimator(plan, problem, device, cost);
  switch (plan.strategy) {
    case Strategy::Stepwise: return estimator.stepwise();
    case Strategy::Fused: return estimator.fused();
    case Strategy::Warp: return estimator.warp();
    case Strategy::Mma: return estimator.mma();
    case Strategy::MmaGrid: return estimator.mma_grid();
    case Strategy::MmaWide: return estimator.mma_wide();
    default: return estimator.teams();
  }
}

float hand_over_microseconds(const Problem& problem, const DeviceLimits& device) {
  constexpr float kLatency = 6;  // us: a small GEMM, between two streams
  const Plan any{};
  const Estimator estimator(any, problem, device, Costs());
  return estimator.projection(problem.hidden) * estimator.mean_steps() + kLatency;
}

int best_chunk_count(const Problem& problem, int layers, const Plan& shared, float otherwise,
                     const DeviceLimits& device) {
  // Read off some 300 timings of nine stacks on an H100, beside a slow host.
  constexpr float kChunkStart = 4;  // us: a launch, and the loading of the weights
  constexpr float kLeastGain = 1.1;
  // us that an eager call takes to queue one layer, and each of its chunks
  const float host_per_layer = problem.backward ? 60 : 10, host_per_chunk = problem.backward ? 20 : 14;
  // The GEMMs need the whole card either way.
  const float gemms = (layers - 1) * hand_over_microseconds(problem, device);
  int best = 1;
  float least = otherwise / kLeastGain;
  for (int chunks = 2; chunks <= problem.steps; ++chunks) {
    const float host = layers * (host_per_layer + chunks * host_per_chunk);
    if (host >= least) break;
    const float time = (chunks + layers - 1) * (shared.microseconds / chunks + kChunkStart) + gemms;
    if (time < least) best = chunks, least = std::max(time, host);
  }
  return best;
}

}  // namespace paddle_ops::rnn
