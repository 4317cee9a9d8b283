// The recurrence as a cuBLAS GEMM and a gate kernel a step, or two of each for a reset-before cell. A thread
// owns one pack of units of one sequence, and only launches synchronise. Any size, type and card.
#include <optional>

#include "device/ptx.cuh"
#include "ops/cast/plan.h"
#include "ops/rnn/cells/gru.cuh"
#include "ops/rnn/recurrence.h"
#include "runtime/gemm.h"
#include "runtime/launch.cuh"

namespace paddle_ops::rnn {
namespace {

constexpr int kThreads = 128;
template <class T>
constexpr int kUnitsPerThread = sizeof(T) == 2 ? 8 : 4;

enum class Phase {
  Start,   // before the first step
  First,   // a step; in a reset-before cell, the part before its second GEMM
  Second,  // the part after it
};

struct Step {
  int direction, index;
  Phase phase;
  void* state;    // [batch, H]: the state, or its gradient
  void* sums;     // [batch, 3H]: the recurrent sums, or their gradients
  void* operand;  // [batch, H]: r * h, or its gradient, in a reset-before cell
};

template <class T>
struct Owner {
  int64_t sequence;
  int unit;
  Walk walk;
  T *state, *sums, *operand;

  __device__ Owner(const Layer& layer, const Step& step) {
    const int64_t at = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * kUnitsPerThread<T>;
    sequence = at / layer.hidden;
    unit = at - sequence * layer.hidden;
    walk = Walk(layer, step.direction, sequence);
    state = static_cast<T*>(step.state) + at;
    sums = static_cast<T*>(step.sums) + sequence * 3 * layer.hidden + unit;
    operand = static_cast<T*>(step.operand) + at;
  }
};

template <class T, int kWidth = kUnitsPerThread<T>>
__global__ void __launch_bounds__(kThreads)
    forward_gates(PADDLE_OPS_IN_PLACE ForwardRecurrence params, Step step) {
  const Layer& layer = params.layer;
  await_previous_kernel();
  const Owner<T> own(layer, step);
  if (own.sequence >= layer.sequences.batch) return;
  // The final state carries the state from step to step. If it is wide, the GEMM reads a rounded copy.
  const int64_t in_states = state_offset(layer, step.direction, own.sequence, own.unit);
  const auto carry = [&](int next_step, const Values<T, kWidth>& state) {
    const auto carried = zero_if(own.walk.resets_before(layer, next_step), state);
    store_values(own.state, carried);
    if (has_wide_states<T>(layer)) store_state<T>(layer, params.final_state, in_states, carried);
  };
  if (step.phase == Phase::Start)
    return carry(0, load_state<T, kWidth>(layer, layer.initial_state, in_states));
  if (!own.walk.has(step.index)) return;

  const auto in_row = [&](int blocks) {
    return row_offset(layer, own.walk.row(step.index), step.direction, blocks, own.unit);
  };
  const T* projected = static_cast<const T*>(params.projected) + in_row(params.projected_gates);
  const auto gate_of = [&](const T* row, int gate) {
    return load_values<kWidth>(row + gates_of(layer).offset(gate));
  };
  const Biases<T, kWidth> biases(layer, step.direction, own.unit);
  const auto state = load_state<T, kWidth>(layer, params.final_state, in_states);
  auto reset = gate_of(projected, kReset) + biases.reset + gate_of(own.sums, kReset);
  auto update = gate_of(projected, kUpdate) + biases.update + gate_of(own.sums, kUpdate);
  if (!layer.cell.reset_after && step.phase == Phase::First) {
    return store_values(own.operand, activate_simple(layer.cell.gate_activation, reset) * state);
  }

  const auto recurrent = biases.recurrent + gate_of(own.sums, kCandidate);
  auto candidate = gate_of(projected, kCandidate) + biases.candidate;
  activate_gates(layer.cell, reset, update);
  candidate = activate_simple(layer.cell.activation,
                              candidate + (layer.cell.reset_after ? reset * recurrent : recurrent));
  const auto next = blend(layer.cell, update, candidate, state);
  store_values(static_cast<T*>(params.output) + in_row(1), next);
  carry(step.index + 1, next);
  store_gates_if(params.gates, gates_of(layer), static_cast<T*>(params.gates) + in_row(kSavedGates),
                 std::array{reset, update, candidate, recurrent});
}

// The GEMM after this kernel adds to the state's gradient, so whatever must not reach it is zeroed here.
template <class T, int kWidth = kUnitsPerThread<T>>
__global__ void __launch_bounds__(kThreads)
    backward_gates(PADDLE_OPS_IN_PLACE BackwardRecurrence params, Step step) {
  using Units = Values<T, kWidth>;
  const Layer& layer = params.layer;
  await_previous_kernel();
  const Owner<T> own(layer, step);
  if (own.sequence >= layer.sequences.batch) return;
  const int64_t in_states = state_offset(layer, step.direction, own.sequence, own.unit);
  const auto pass_on = [&](int gate, const Units& grad) {
    store_values(own.sums + gates_of(layer).offset(gate), grad);
  };
  if (step.phase == Phase::Start) {
    for (int gate = 0; gate < 3; ++gate) pass_on(gate, {});
    return store_values(own.state, load_state<T, kWidth>(layer, params.grad_final_state, in_states));
  }
  if (!own.walk.has(step.index)) return;

  const auto in_row = [&](int index, int blocks) {
    return row_offset(layer, own.walk.row(index), step.direction, blocks, own.unit);
  };
  const auto saved = [&](int gate) {
    return load_or_zero<T, kWidth>(params.gates,
                                   in_row(step.index, kSavedGates) + gates_of(layer).offset(gate));
  };
  const bool was_reset = own.walk.resets_before(layer, step.index);
  const Units previous =
      zero_if(was_reset, step.index > 0 ? load_or_zero<T, kWidth>(params.output, in_row(step.index - 1, 1))
                                        : load_or_zero<T, kWidth>(layer.initial_operand, in_states));
  const Units grad =
      load_values<kWidth>(own.state) + load_or_zero<T, kWidth>(params.grad_output, in_row(step.index, 1));
  BlendGradients blended(layer.cell, grad, saved(kUpdate), saved(kCandidate), previous);
  if (!layer.cell.reset_after && step.phase == Phase::First) return pass_on(kCandidate, blended.candidate);

  const Units reset = saved(kReset);
  Units grad_reset, fourth;
  if (layer.cell.reset_after) {
    grad_reset = blended.candidate * saved(kRecurrent);
    fourth = blended.candidate * reset;
    pass_on(kCandidate, zero_if(was_reset, fourth));
  } else {
    const Units grad_operand = load_values<kWidth>(own.operand);
    grad_reset = grad_operand * previous;
    fourth = reset * previous;
    blended.state = blended.state + grad_operand * reset;
  }
  grad_reset = through_activation(layer.cell.gate_activation, grad_reset, reset);
  pass_on(kReset, zero_if(was_reset, grad_reset));
  pass_on(kUpdate, zero_if(was_reset, blended.update));
  store_values(own.state, zero_if(was_reset, blended.state));
  store_values(static_cast<T*>(params.previous_states) + in_row(step.index, 1), previous);
  store_gates_if(true, gates_of(layer), static_cast<T*>(params.grad_gates) + in_row(step.index, kSavedGates),
                 std::array{grad_reset, blended.update, blended.candidate, fourth});
}

// The buffers that all steps reuse, as GEMM operands.
class Buffers {
 public:
  Buffers(Context& context, const Layer& layer)
      : layer_(layer),
        sums_(allocate(context, 3)),
        operand_(layer.cell.reset_after ? nullptr : allocate(context, 1)) {}

  void* allocate(Context& context, int blocks) const {
    return context.scratch(layer_.sequences.batch * blocks * hidden() * size_of(layer_.dtype));
  }
  void* of_direction(void* states, int direction) const {
    return advance(states, layer_.dtype, direction * layer_.sequences.batch * hidden());
  }

  // The gates whose recurrent product takes the state itself.
  int direct_gates() const { return layer_.cell.reset_after ? 3 : 2; }

  Matrix states(const void* data) const { return {data, layer_.sequences.batch, hidden(), hidden()}; }
  Matrix operand() const { return states(operand_); }
  Matrix sums(int first, int count) const {
    return {advance(sums_, layer_.dtype, first * hidden()), layer_.sequences.batch, count * hidden(),
            3 * hidden()};
  }
  Matrix weight(int direction, int first, int count) const {
    const void* rows =
        advance(layer_.parameters[direction].weight_hh, layer_.dtype, first * hidden() * hidden());
    return {rows, count * hidden(), hidden(), hidden()};
  }

  Step step(int direction, int index, Phase phase, void* state) const {
    return {direction, index, phase, state, sums_, operand_};
  }
  LaunchShape shape() const {
    return {ceil_div(layer_.sequences.batch * hidden(), kThreads * size_multiple(layer_.dtype)), kThreads};
  }

 private:
  int64_t hidden() const { return layer_.hidden; }

  const Layer& layer_;
  void *sums_, *operand_;
};

}  // namespace

void run_stepwise(Context& context, const ForwardRecurrence& params) {
  const Layer& layer = params.layer;
  const Buffers buffers(context, layer);
  const GemmOptions options{layer.dtype, layer.allow_tf32};
  void* states = layer.wide_states ? buffers.allocate(context, layer.directions) : params.final_state;
  for (int d = 0; d < layer.directions; ++d) {
    void* state = buffers.of_direction(states, d);
    const auto gates = [&](int index, Phase phase) {
      with_float_type(layer.dtype, [&]<class T>() {
        launch(context, "gru_stepwise", forward_gates<T>, buffers.shape(), params,
               buffers.step(d, index, phase, state));
      });
    };
    const int direct = buffers.direct_gates();
    const Gemm first(context, buffers.states(state), buffers.weight(d, 0, direct).t(),
                     buffers.sums(0, direct), options);
    std::optional<Gemm> second;
    if (direct < 3)
      second.emplace(context, buffers.operand(), buffers.weight(d, 2, 1).t(), buffers.sums(2, 1), options);

    gates(0, Phase::Start);
    for (int index = 0; index < layer.sequences.steps; ++index) {
      first.run();
      gates(index, Phase::First);
      if (!second) continue;
      second->run();
      gates(index, Phase::Second);
    }
  }
}

void run_stepwise(Context& context, const BackwardRecurrence& params) {
  const Layer& layer = params.layer;
  const Buffers buffers(context, layer);
  const GemmOptions options{layer.dtype, layer.allow_tf32};
  const GemmOptions adding{.dtype = layer.dtype, .allow_tf32 = layer.allow_tf32, .accumulate = true};
  // The GEMMs add to the state's gradient, so it has their type until the end.
  const bool in_place = params.grad_initial_state && !layer.wide_states;
  void* grads = in_place ? params.grad_initial_state : buffers.allocate(context, layer.directions);
  for (int d = 0; d < layer.directions; ++d) {
    void* grad = buffers.of_direction(grads, d);
    const auto gates = [&](int index, Phase phase) {
      with_float_type(layer.dtype, [&]<class T>() {
        launch(context, "gru_grad_stepwise", backward_gates<T>, buffers.shape(), params,
               buffers.step(d, index, phase, grad));
      });
    };
    const int direct = buffers.direct_gates();
    const Gemm last(context, buffers.sums(0, direct),
                    as_right_operand(context, layer, buffers.weight(d, 0, direct)), buffers.states(grad),
                    adding);
    std::optional<Gemm> middle;
    if (direct < 3)
      middle.emplace(context, buffers.sums(2, 1), buffers.weight(d, 2, 1), buffers.operand(), options);

    gates(0, Phase::Start);
    for (int index = layer.sequences.steps - 1; index >= 0; --index) {
      gates(index, Phase::First);
      if (middle) {
        middle->run();
        gates(index, Phase::Second);
      }
      if (index > 0 || params.grad_initial_state) last.run();
    }
  }
  if (in_place || !params.grad_initial_state) return;
  cast::run_flat(context, {grads, params.grad_initial_state, layer.dtype, DType::Float32,
                           layer.directions * layer.sequences.batch * layer.hidden});
}

}  // namespace paddle_ops::rnn
