// The entry points. A layer whose sizes are not whole packs runs as a slightly larger one, whose extra
// units and inputs meet only zero weights and so reach no real unit: one launch pads, and one crops.
#include <utility>

#include "ops/rnn/recurrence.h"
#include "ops/shared/repack.h"
#include "runtime/launch.cuh"

namespace paddle_ops::rnn {
namespace {

// The sizes of a layer's arrays.
struct Shapes {
  explicit Shapes(const Layer& layer) : Shapes(layer, layer.cell.shape().gates) {}

  Shapes(const Layer& layer, int gates)
      : input(layer.projected ? Extents{layer.sequences.rows, gates, layer.hidden}
                              : Extents{1, layer.sequences.rows, layer.input_size}),
        output{layer.sequences.rows, layer.directions, layer.hidden},
        operand{layer.directions, layer.sequences.batch, layer.hidden},
        // A float32 element is copied as two of 16 bits.
        state{layer.directions, layer.sequences.batch, layer.hidden * (layer.wide_states ? 2 : 1)},
        parameters{{gates, layer.hidden, layer.input_size},
                   {gates, layer.hidden, layer.hidden},
                   {1, gates, layer.hidden},
                   {1, gates, layer.hidden}} {}

  Extents input, output, operand, state;
  Parameters<Extents> parameters;
};

template <class Pointer, class Convert>
Parameters<Pointer> convert_each(const Parameters<Pointer>& arrays, const Shapes& from, const Shapes& to,
                                 Convert convert) {
  return {convert(arrays.weight_ih, from.parameters.weight_ih, to.parameters.weight_ih),
          convert(arrays.weight_hh, from.parameters.weight_hh, to.parameters.weight_hh),
          convert(arrays.bias_ih, from.parameters.bias_ih, to.parameters.bias_ih),
          convert(arrays.bias_hh, from.parameters.bias_hh, to.parameters.bias_hh)};
}

Layer pad(Repacker& before, const Layer& layer) {
  Layer padded = layer;
  padded.hidden = round_up(layer.hidden, size_multiple(layer.dtype));
  padded.input_size = round_up(layer.input_size, size_multiple(layer.dtype));
  const Shapes given(layer), whole(padded);
  padded.input = before.resized(layer.input, given.input, whole.input);
  padded.initial_state = before.resized(layer.initial_state, given.state, whole.state);
  padded.initial_operand = layer.wide_states
                               ? before.resized(layer.initial_operand, given.operand, whole.operand)
                               : padded.initial_state;
  // Bounded gates absorb an infinite input, but zero weights would turn it into NaN in the extra units, from
  // where it spreads. So those take the last real unit's input weights.
  const Activation gates = layer.cell.gate_activation;
  const bool is_bounded = gates == Activation::Sigmoid || gates == Activation::Tanh;
  for (int d = 0; d < layer.directions; ++d) {
    Parameters<const void*> own = layer.parameters[d];
    const void* weight_ih = std::exchange(own.weight_ih, nullptr);
    own = convert_each(own, given, whole, [&](auto... job) { return before.resized(job...); });
    own.weight_ih =
        before.resized(weight_ih, given.parameters.weight_ih, whole.parameters.weight_ih, is_bounded);
    padded.parameters[d] = own;
  }
  return padded;
}

}  // namespace

void forward(Context& context, const ForwardParams& params) {
  if (params.layer.sequences.batch == 0) {
    return fill_bytes(context, params.output,
                      params.layer.sequences.rows * params.layer.hidden * size_of(params.layer.dtype), 0);
  }
  if (const auto kernel = plan_single_step(params.layer, context.device); kernel && context.plan_rank == 0) {
    if (kernel == StepKernel::Dots) return run_dot_step(context, params);
    if (kernel == StepKernel::Wgmma) return run_wgmma_steps(context, params);
    return run_tiled_step(context, params, kernel == StepKernel::LargeTiles);
  }
  Repacker before(context, params.layer.dtype), after(context, params.layer.dtype);
  const Layer layer = pad(before, params.layer);
  const Shapes given(params.layer), whole(layer);
  const ForwardParams padded{layer, after.staged_for(params.output, whole.output, given.output),
                             after.staged_for(params.final_state, whole.state, given.state), params.gates};
  before.run();
  forward_aligned(context, padded);
  after.run();
}

void backward(Context& context, const BackwardParams& params) {
  Repacker before(context, params.layer.dtype), after(context, params.layer.dtype);
  const Layer layer = pad(before, params.layer);
  const Shapes given(params.layer), whole(layer);
  BackwardParams padded{layer,
                        before.resized(params.output, given.output, whole.output),
                        params.gates,
                        before.resized(params.grad_output, given.output, whole.output),
                        before.resized(params.grad_final_state, given.state, whole.state),
                        after.staged_for(params.grad_input, whole.input, given.input),
                        after.staged_for(params.grad_initial_state, whole.state, given.state)};
  padded.may_overwrite_gates = params.may_overwrite_gates;
  for (int d = 0; d < layer.directions; ++d) {
    padded.grads[d] =
        convert_each(params.grads[d], whole, given, [&](auto... job) { return after.staged_for(job...); });
  }
  before.run();
  backward_aligned(context, padded);
  after.run();
}

}  // namespace paddle_ops::rnn
