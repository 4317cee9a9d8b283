// The recurrence as a cuBLAS GEMM and a gate kernel a step, or two of each for a cell with two exchanges.
// Two directions run side by side. Any size, type and card.
#include <optional>
#include <vector>

#include "ops/cast/plan.h"
#include "ops/rnn/cells/built_in.cuh"
#include "ops/rnn/layers/layer.h"
#include "ops/rnn/layers/own_kernel.h"
#include "ops/rnn/step/gates.cuh"
#include "runtime/gemm.h"
#include "runtime/launch.cuh"
#include "runtime/side_streams.h"

namespace paddle_ops::rnn {
namespace {

// The sequences that a step's launches cover. In a packed batch they are the first few, rounded up by at most
// an eighth, since cuBLAS chooses a kernel anew for each count.
int64_t sequences_at(const Sequences& all, int index) {
  if (!all.batch_sizes) return all.batch;
  const int64_t live = all.batch_sizes[index];
  return std::min(all.batch, round_up(live, std::max<int64_t>(8, next_power_of_two(live) / 16)));
}

// Where sequences lie end to end and the host does not know their lengths, `steps` is the count of all their
// rows. Launching that many would take `batch` times too long, which is worse than waiting for the lengths.
int steps_to_launch(Context& context, const Sequences& all) {
  if (!all.starts || all.steps < all.rows || all.batch == 1 || is_capturing(context.stream)) return all.steps;
  std::vector<int64_t> lengths(all.batch);
  check(cudaMemcpyAsync(lengths.data(), all.lengths, all.batch * sizeof(int64_t), cudaMemcpyDeviceToHost,
                        context.stream),
        "copy of the lengths");
  check(cudaStreamSynchronize(context.stream), "wait for the lengths");
  return std::clamp<int64_t>(std::ranges::max(lengths), 0, all.steps);
}

// Whether each direction gets a stream. One step would not repay the events.
bool forks(const Layer& layer) { return layer.directions > 1 && layer.sequences.steps > 1; }

// What the steps of one direction reuse, as GEMM operands of `sequences` rows.
class Direction {
 public:
  Direction(Context& context, const Layer& layer, int number, void* states, void* carry,
            bool is_on_side_stream)
      : layer_(layer),
        number_(number),
        state_(advance(states, layer.dtype, number * layer.sequences.batch * hidden())),
        sums_(allocate(context, layer, layer.cell_shape.gates)),
        operand_(layer.cell_shape.exchanges() == 1 ? nullptr : allocate(context, layer, 1)),
        carry_(carry) {
    // Side streams must take no scratch of their own.
    constexpr size_t kWorkspaceBytes = 4 << 20;
    if (is_on_side_stream)
      workspace_ = {static_cast<char*>(context.scratch(kWorkspaceBytes)), kWorkspaceBytes};
  }

  // A [blocks, batch, H] array.
  static void* allocate(Context& context, const Layer& layer, int blocks) {
    return context.scratch(layer.sequences.batch * blocks * layer.hidden * size_of(layer.dtype));
  }

  MatrixView state(int64_t sequences) const { return {state_, sequences, hidden(), hidden()}; }
  MatrixView operand(int64_t sequences) const { return {operand_, sequences, hidden(), hidden()}; }
  MatrixView sums(int first, int count, int64_t sequences) const {
    return {advance(sums_, layer_.dtype, first * hidden()), sequences, count * hidden(),
            layer_.cell_shape.gates * hidden()};
  }
  MatrixView weight(int first, int count) const {
    const void* rows =
        advance(layer_.parameters[number_].weight_hh, layer_.dtype, first * hidden() * hidden());
    return {rows, count * hidden(), hidden(), hidden()};
  }

  GemmOptions options(bool accumulate = false) const {
    return {.dtype = layer_.dtype,
            .allow_tf32 = layer_.allow_tf32,
            .accumulate = accumulate,
            .workspace = workspace_};
  }
  GateJob job(int index, Phase phase) const {
    return {number_, index, phase, state_, sums_, operand_, carry_};
  }

 private:
  int64_t hidden() const { return layer_.hidden; }

  const Layer& layer_;
  int number_;
  void *state_, *sums_, *operand_, *carry_;
  std::span<char> workspace_;
};

// `states` is [D, batch, H].
std::vector<Direction> directions_of(Context& context, const Layer& layer, const Window& window,
                                     void* states) {
  const bool is_overlapped = window.carry;
  void* carry = is_overlapped || layer.cell_shape.states == 1 ? window.carry : allocate_carry(context, layer);
  std::vector<Direction> directions;
  for (int d = 0; d < layer.directions; ++d)
    directions.emplace_back(context, layer, d, states, carry, is_overlapped || forks(layer));
  return directions;
}

template <class Run>
void for_each_direction(Context& context, const Layer& layer, Run run) {
  std::optional<SideStreams> streams;
  if (forks(layer)) streams.emplace(context, layer.directions);
  for (int d = 0; d < layer.directions; ++d) {
    if (streams) streams->switch_to(d);
    run(d);
  }
}

// A pack, but for float64: the exponentials of four units make a step take 5 us instead of 2.
constexpr int units_per_thread(int element_size) { return element_size == 8 ? 1 : kPackBytes / element_size; }

template <class Recurrence>
class GateKernel {
 public:
  GateKernel(Context& context, const Recurrence& params)
      : context_(context),
        params_(params),
        name_(kernel_name(params.layer, kBackward ? "grad_stepwise" : "stepwise")) {
    const Layer& layer = params.layer;
    if (layer.cell_shape.is_own) {
      kernel_ = own_kernel(
          context, layer, "step/gates.cuh",
          instance(kBackward ? "backward_gates" : "forward_gates", element_name(layer.dtype), "Own", width_));
      return;
    }
    with_type_and_cell(layer, [&]<class T, class Cell>() {
      constexpr int kWidest = units_per_thread(sizeof(T));
      if (layer.hidden % kWidest == 0) width_ = kWidest;
      if constexpr (kBackward) {
        kernel_ = width_ == 1 ? backward_gates<T, Cell, 1> : backward_gates<T, Cell, kWidest>;
      } else {
        kernel_ = forward_gates<T, Cell, kWidest>;
      }
    });
  }

  void run(const GateJob& job, int64_t sequences) const {
    const Layer& layer = params_.layer;
    const int threads = layer.cell_shape.reduces ? layer.hidden : kGateThreads;
    launch(context_, name_.c_str(), kernel_, {ceil_div(sequences * layer.hidden, threads * width_), threads},
           params_, job);
  }

 private:
  static constexpr bool kBackward = std::is_same_v<Recurrence, BackwardRecurrence>;

  Context& context_;
  const Recurrence& params_;
  std::string name_;
  void (*kernel_)(Recurrence, GateJob);
  int width_ = 1;
};

}  // namespace

RunWindow prepare_stepwise(Context& context, const ForwardRecurrence& params) {
  const Layer& layer = params.layer;
  const Sequences& all = layer.sequences;
  const int direct = layer.cell_shape.direct_gates, others = layer.cell_shape.gates - direct;
  const int steps = steps_to_launch(context, all);
  void* states =
      layer.wide_states ? Direction::allocate(context, layer, layer.directions) : params.final_states[0];

  return [=, &context, &layer, &all, gates = GateKernel(context, params),
          directions = directions_of(context, layer, params.window, states)](int first_step, int end_step,
                                                                             const auto& await_input) {
    const int end = std::min(end_step, steps);
    for_each_direction(context, layer, [&](int d) {
      const Direction& own = directions[d];
      if (first_step == 0) gates.run(own.job(0, Phase::Start), all.batch);
      for (int index = first_step; index < end;) {
        const int64_t sequences = sequences_at(all, index);
        const ScratchScope workspaces(context);
        const Gemm first(context, own.state(sequences), own.weight(0, direct).t(),
                         own.sums(0, direct, sequences), own.options());
        std::optional<Gemm> second;
        if (others > 0)
          second.emplace(context, own.operand(sequences), own.weight(direct, others).t(),
                         own.sums(direct, others, sequences), own.options());
        for (; index < end && sequences_at(all, index) == sequences; ++index) {
          first.run();
          if (index == first_step) await_input();
          gates.run(own.job(index, Phase::First), sequences);
          if (!second) continue;
          second->run();
          gates.run(own.job(index, Phase::Second), sequences);
        }
      }
    });
  };
}

RunWindow prepare_stepwise(Context& context, const BackwardRecurrence& params) {
  const Layer& layer = params.layer;
  const Sequences& all = layer.sequences;
  const int direct = layer.cell_shape.direct_gates, others = layer.cell_shape.gates - direct;
  const int steps = steps_to_launch(context, all);
  // The GEMMs add to the first state's gradient, so it has their type until the end.
  void* const wanted = params.grad_initial_states[0];
  const bool in_place = wanted && !layer.wide_states;
  void* grads = in_place ? wanted : Direction::allocate(context, layer, layer.directions);
  const std::vector<Direction> directions = directions_of(context, layer, params.window, grads);
  std::vector<MatrixView> weights;
  for (const Direction& own : directions)
    weights.push_back(as_right_operand(context, layer, own.weight(0, direct)));

  return [=, &context, &layer, &all, gates = GateKernel(context, params)](int first_step, int end_step,
                                                                          const auto& await_input) {
    await_input();
    for_each_direction(context, layer, [&](int d) {
      const Direction& own = directions[d];
      if (end_step >= steps) gates.run(own.job(steps - 1, Phase::Start), all.batch);
      for (int index = std::min(end_step, steps) - 1; index >= first_step;) {
        const int64_t sequences = sequences_at(all, index);
        const ScratchScope workspaces(context);
        const Gemm last(context, own.sums(0, direct, sequences), weights[d], own.state(sequences),
                        own.options(true));
        std::optional<Gemm> middle;
        if (others > 0)
          middle.emplace(context, own.sums(direct, others, sequences), own.weight(direct, others),
                         own.operand(sequences), own.options());
        for (; index >= first_step && sequences_at(all, index) == sequences; --index) {
          if (index < steps - 1) gates.run(own.job(index, Phase::First), sequences);
          if (middle) {
            middle->run();
            gates.run(own.job(index, Phase::Second), sequences);
          }
          if (index > 0 || wanted) last.run();
        }
      }
    });
    if (first_step > 0 || in_place || !wanted) return;
    cast::run_flat(context,
                   {grads, wanted, layer.dtype, DType::Float32, layer.directions * all.batch * layer.hidden});
  };
}

}  // namespace paddle_ops::rnn
