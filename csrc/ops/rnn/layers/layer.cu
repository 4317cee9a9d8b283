// A layer's passes: the projection of every step's input, the recurrence, and the gradients.
#include "ops/rnn/layers/layer.h"
#include "runtime/independent_gemms.h"
#include "runtime/launch.cuh"

namespace paddle_ops::rnn {
namespace {

size_t bytes_of_rows(const Layer& layer, int64_t width) {
  return layer.sequences.rows * layer.directions * width * size_of(layer.dtype);
}

Plan plan_for(const Context& context, const Layer& layer, bool backward) {
  return plan_recurrence(layer, backward, context.device, context.plan_rank);
}

void project(Context& context, const Layer& layer, void* input_projection, int blocks) {
  if (suits_narrow_projection(layer)) return run_narrow_projection(context, layer, input_projection, blocks);
  IndependentGemms gemms(context);
  for (int d = 0; d < layer.directions; ++d) {
    gemms.add(input_of(layer), weight_ih_of(layer, d).t(),
              blocks_of(layer, input_projection, blocks, d, 0, layer.cell_shape.gates),
              {layer.dtype, layer.allow_tf32});
  }
  gemms.finish();
}

}  // namespace

MatrixView blocks_of(const Layer& layer, const void* data, int blocks, int direction, int first, int count) {
  const int64_t hidden = layer.hidden;
  return {advance(data, layer.dtype, (direction * blocks + first) * hidden), layer.sequences.rows,
          count * hidden, layer.directions * blocks * hidden};
}

MatrixView input_of(const Layer& layer) {
  return {layer.input, layer.sequences.rows, layer.input_size, layer.input_stride(),
          layer.view_is_transposed};
}

MatrixView weight_ih_of(const Layer& layer, int direction) {
  return {layer.parameters[direction].weight_ih, layer.cell_shape.gates * layer.hidden, layer.input_size,
          layer.input_size};
}

void* allocate_rows(Context& context, const Layer& layer, int blocks) {
  return context.scratch(bytes_of_rows(layer, blocks * layer.hidden));
}

void zero_past_lengths(Context& context, const Layer& layer, void* array, int width) {
  if (array && (layer.sequences.has_padding() || layer.sequences.batch == 0))
    fill_bytes(context, array, bytes_of_rows(layer, width), 0);
}

ForwardRecurrence begin_forward(Context& context, const ForwardParams& params, const Plan& plan) {
  const Layer& layer = params.layer;
  const CellShape cell = layer.cell_shape;
  if (layer.takes_projection) return {params, layer.input, cell.inputs()};
  if (plan.mma.projects_input) return {params};
  // In training the gates overwrite their own projections.
  void* input_projection = params.gates ? params.gates : allocate_rows(context, layer, cell.gates);
  const int blocks = params.gates ? cell.slots : cell.gates;
  project(context, layer, input_projection, blocks);
  return {params, input_projection, blocks};
}

BackwardRecurrence begin_backward(Context& context, const BackwardParams& params) {
  const Layer& layer = params.layer;
  const CellShape cell = layer.cell_shape;
  // The thread that reads a step's gates is the one that writes their gradients, so one array can hold both.
  // Rows past a length would keep what they hold, and must be zero.
  void* grad_gates = params.may_overwrite_gates && !layer.sequences.has_padding()
                         ? const_cast<void*>(params.gates)
                         : allocate_rows(context, layer, cell.slots);
  void* previous_states = cell.has_spare_slot() ? nullptr : allocate_rows(context, layer, 1);
  zero_past_lengths(context, layer, grad_gates, cell.slots * layer.hidden);
  zero_past_lengths(context, layer, previous_states, layer.hidden);
  return {params, grad_gates, previous_states};
}

void forward_layer(Context& context, const ForwardParams& params) {
  const Plan plan = plan_for(context, params.layer, false);
  if (plan.strategy == Strategy::Fused) return run_wgmma_steps(context, params);
  const ForwardRecurrence recurrence = begin_forward(context, params, plan);
  zero_past_lengths(context, params.layer, params.output, params.layer.output_width());
  run_recurrence(context, recurrence, plan);
}

void backward_layer(Context& context, const BackwardParams& params) {
  BackwardRecurrence recurrence = begin_backward(context, params);
  if (params.layer.sequences.batch > 0) {
    const Plan plan = plan_for(context, params.layer, true);
    provide_bias_sums(context, recurrence, plan);
    if (!run_recurrence(context, recurrence, plan)) recurrence.bias_sums = nullptr;
  }
  form_gradients(context, {&recurrence, 1});
}

}  // namespace paddle_ops::rnn
