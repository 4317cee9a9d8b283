// The entry points. A layer whose sizes are not whole packs runs as a slightly larger one, whose extra
// units and inputs meet only zero weights and so reach no real unit: one launch pads, and one crops. The
// input, the output and its gradient stay in place where the kernels that touch them can take any size.
#include "api/cast.h"
#include "ops/rnn/layers/layer.h"
#include "ops/rnn/step/plan.h"
#include "ops/shared/repack.h"
#include "runtime/launch.cuh"

namespace paddle_ops::rnn {
namespace {

// The sizes of a call's arrays.
struct Shapes {
  Shapes(const Layer& layer, int layers) : Shapes(layer, layers * layer.directions, layer.cell_shape.gates) {}

  Shapes(const Layer& layer, int recurrences, int gates)
      : input(layer.takes_projection ? Extents{layer.sequences.rows, layer.cell_shape.inputs(), layer.hidden}
                                     : Extents{1, layer.sequences.rows, layer.input_size}),
        output{layer.sequences.rows, layer.directions, layer.hidden},
        operand{recurrences, layer.sequences.batch, layer.hidden},
        // A float32 element is copied as two of 16 bits.
        state{recurrences, layer.sequences.batch, layer.hidden * (layer.wide_states ? 2 : 1)},
        other_states{recurrences * (layer.cell_shape.states - 1), state[1], state[2]},
        first_layer{{gates, layer.hidden, layer.input_size},
                    {gates, layer.hidden, layer.hidden},
                    {1, gates, layer.hidden},
                    {1, gates, layer.hidden}},
        upper_layer{first_layer.weight_hh, first_layer.weight_hh, first_layer.bias_ih, first_layer.bias_hh} {}

  Extents input, output, operand, state, other_states;
  Parameters<Extents> first_layer, upper_layer;
};

// The layer with a copy of its input, if that is a view.
Layer with_contiguous_input(Context& context, Layer layer) {
  if (!layer.view_stride) return layer;
  const MatrixView view = input_of(layer);
  const int64_t count = view.rows * view.columns;
  cast::Layout layout;
  layout.append(view.columns, view.transposed ? view.stride : 1);
  layout.append(view.rows, view.transposed ? 1 : view.stride);
  void* copy = context.scratch(count * size_of(layer.dtype));
  cast::run(context, {view.data, copy, layer.dtype, layer.dtype, count}, layout);
  layer.input = copy, layer.view_stride = 0, layer.view_is_transposed = false;
  return layer;
}

// Whether a single step can read its input in place.
bool reads_in_place(const Layer& layer, bool takes_transposed) {
  const MatrixView input = input_of(layer);
  // The kernels expect rows of whole packs to start on packs, and cuBLAS may hold a stride in an int.
  const bool is_whole = layer.input_size % size_multiple(layer.dtype) == 0;
  return (takes_transposed || !input.transposed) && (!is_whole || input.moves_in_packs(layer.dtype)) &&
         input.stride <= INT32_MAX;
}

// The layer with whole packs, and the paddings that the input and the output go without.
Layer with_arrays_in_place(const Context& context, const Layer& given, int layers, bool backward) {
  Layer layer = with_whole_packs(given);
  const int input_padding = layer.input_size - given.input_size, output_padding = layer.hidden - given.hidden;
  if ((input_padding == 0 && output_padding == 0) || layer.sequences.batch == 0) return layer;
  // The smallest asynchronous copy is a word.
  const auto is_whole_words = [&](int padding) {
    return padding * size_of(layer.dtype) % sizeof(uint32_t) == 0;
  };
  const auto [first, last] = outer_plans(context, layer, layers, backward);
  const bool reads_any_input = first.mma.projects_input && is_whole_words(input_padding);
  const bool takes_any_output = (last.strategy == Strategy::Mma || last.strategy == Strategy::MmaWide) &&
                                (!backward || is_whole_words(output_padding));
  layer.input_padding = reads_any_input ? input_padding : 0,
  layer.output_padding = takes_any_output ? output_padding : 0;
  return layer;
}

// Gives the padded array for each that a call reads or writes.
class Padding {
 public:
  Padding(Context& context, const Layer& layer, int layers, bool backward)
      : padded_(with_arrays_in_place(context, layer, layers, backward)),
        before_(context, layer.dtype),
        after_(context, layer.dtype),
        given_(layer, layers),
        whole_(padded_, layers) {
    const Activation gates =
        layer.cell.kind == CellKind::Plain ? layer.cell.activation : layer.cell.gate_activation;
    has_bounded_gates_ =
        !layer.cell_shape.is_own && (gates == Activation::Sigmoid || gates == Activation::Tanh);
  }

  const void* of(const void* array, Extents Shapes::* shape) {
    return before_.resized(array, given_.*shape, whole_.*shape);
  }
  void* of(void* array, Extents Shapes::* shape) {
    return after_.staged_for(array, whole_.*shape, given_.*shape);
  }

  template <class Pointer>
  Pointer of_output(Pointer array) {
    return padded_.output_padding ? array : of(array, &Shapes::output);
  }

  template <class Pointer>
  StateArrays<Pointer> of(StateArrays<Pointer> states) {
    return {of(states[0], &Shapes::state), of(states[1], &Shapes::other_states)};
  }

  Parameters<const void*> of(const Parameters<const void*>& own, Parameters<Extents> Shapes::* shapes) {
    const Parameters<Extents>&from = given_.*shapes, &to = whole_.*shapes;
    // Bounded gates absorb an infinite input or state, but zero weights would turn it into NaN in the extra
    // units, from where it spreads. So those take the last real unit's weights.
    return {before_.resized(own.weight_ih, from.weight_ih, to.weight_ih, has_bounded_gates_),
            before_.resized(own.weight_hh, from.weight_hh, to.weight_hh, has_bounded_gates_),
            before_.resized(own.bias_ih, from.bias_ih, to.bias_ih),
            before_.resized(own.bias_hh, from.bias_hh, to.bias_hh)};
  }

  Parameters<void*> of(const Parameters<void*>& own, Parameters<Extents> Shapes::* shapes) {
    const Parameters<Extents>&from = whole_.*shapes, &to = given_.*shapes;
    return {after_.staged_for(own.weight_ih, from.weight_ih, to.weight_ih),
            after_.staged_for(own.weight_hh, from.weight_hh, to.weight_hh),
            after_.staged_for(own.bias_ih, from.bias_ih, to.bias_ih),
            after_.staged_for(own.bias_hh, from.bias_hh, to.bias_hh)};
  }

  Layer of(const Layer& layer) {
    Layer padded = padded_;
    if (!padded.input_padding) padded.input = of(layer.input, &Shapes::input);
    padded.initial_states = of(layer.initial_states);
    padded.initial_operand =
        layer.wide_states ? of(layer.initial_operand, &Shapes::operand) : padded.initial_states[0];
    for (int d = 0; d < layer.directions; ++d)
      padded.parameters[d] = of(layer.parameters[d], &Shapes::first_layer);
    return padded;
  }

  Stack of(Stack stack) {
    for (int i = 0; i < stack.layers - 1; ++i) {
      stack.parameters[i] = of(stack.parameters[i], &Shapes::upper_layer);
      stack.grads[i] = of(stack.grads[i], &Shapes::upper_layer);
    }
    return stack;
  }

  void pad() { before_.run(); }
  void crop() { after_.run(); }

 private:
  Layer padded_;
  Repacker before_, after_;
  Shapes given_, whole_;
  bool has_bounded_gates_;
};

}  // namespace

void forward(Context& context, const ForwardParams& given, const Stack& stack) {
  ForwardParams params = given;
  Layer& layer = params.layer;
  if (layer.sequences.batch == 0) return zero_past_lengths(context, layer, params.output, layer.hidden);
  layer.sequences = with_tables(context, layer.sequences);
  const auto kernel =
      stack.layers == 1 ? plan_single_step(layer, context.device, context.plan_rank) : std::nullopt;
  if (!kernel || !reads_in_place(layer, kernel == StepKernel::Gemms))
    layer = with_contiguous_input(context, layer);
  if (kernel) {
    if (kernel == StepKernel::Dots) return run_dot_step(context, params);
    if (kernel == StepKernel::Gemms) return run_gemm_step(context, params);
    if (kernel == StepKernel::Wgmma) return run_wgmma_steps(context, params);
    return run_tiled_step(context, params, kernel == StepKernel::LargeTiles);
  }

  const auto run = [&](const Stack& own) {
    stack.layers == 1 ? forward_layer(context, params) : forward_stack(context, params, own);
  };
  if (!stack.kept && skips_padding(layer)) return run(stack);
  Padding padding(context, layer, stack.layers, false);
  params = {padding.of(layer), padding.of_output(params.output), padding.of(params.final_states),
            params.gates};
  const Stack padded = padding.of(stack);
  padding.pad();
  run(padded);
  padding.crop();
}

void backward(Context& context, const BackwardParams& given, const Stack& stack) {
  BackwardParams params = given;
  Layer& layer = params.layer;
  const bool is_unpadded_step = stack.layers == 1 && skips_padding_backward(layer, context.device);
  if (!is_unpadded_step || !reads_in_place(layer, false)) layer = with_contiguous_input(context, layer);
  const auto run = [&](const Stack& own) {
    stack.layers == 1 ? backward_layer(context, params) : backward_stack(context, params, own);
  };
  if (is_unpadded_step || (!stack.kept && skips_padding(layer))) {
    layer.sequences = with_tables(context, layer.sequences);
    // Otherwise the gradients would not lie over the saved gates, or would not start on a pack.
    params.may_overwrite_gates &= layer.hidden % size_multiple(layer.dtype) == 0;
    return run(stack);
  }
  Padding padding(context, layer, stack.layers, true);
  params = {padding.of(layer),
            padding.of_output(given.output),
            given.gates,
            padding.of_output(given.grad_output),
            padding.of(given.grad_final_states),
            padding.of(given.grad_input, &Shapes::input),
            padding.of(given.grad_initial_states),
            {},
            given.may_overwrite_gates};
  for (int d = 0; d < layer.directions; ++d)
    params.grads[d] = padding.of(given.grads[d], &Shapes::first_layer);
  layer.sequences = with_tables(context, layer.sequences);
  const Stack padded = padding.of(stack);
  padding.pad();
  run(padded);
  padding.crop();
}

}  // namespace paddle_ops::rnn
