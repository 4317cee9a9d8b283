// Layers that run one way, each on the output of the one below.
//
// Where the card has room they overlap. The MMA strategy takes them all in one launch. For others time is cut
// into chunks, and each layer takes them in order on a stream of its own, a chunk behind the layer that feeds
// it. Another stream between the two runs the GEMM that hands a chunk over:
//
//   layer 0     [ chunk 0 ][ chunk 1 ][ chunk 2 ]
//   hand-over              [0]        [1]        [2]
//   layer 1                   [ chunk 0 ][ chunk 1 ][ chunk 2 ]
//
// A chunk's rows are used by one stream at a time, so all layers can share an array that nobody reads later.
#include <numeric>
#include <vector>

#include "ops/rnn/layers/dropout.h"
#include "ops/rnn/layers/layer.h"
#include "runtime/side_streams.h"

namespace paddle_ops::rnn {
namespace {

// The sizes of the layer that takes this one's output.
Layer above(Layer layer) {
  layer.input_size = layer.hidden, layer.input_padding = 0;
  return layer;
}

// Finds each layer's part of the stack's arrays.
class Layers {
 public:
  Layers(const Layer& first, const Stack& stack) : first_(first), stack_(stack) {}

  Layer layer(int index, const void* input) const {
    Layer layer = first_;
    if (index < stack_.layers - 1) layer.output_padding = 0;
    if (index == 0) return layer;
    layer = above(layer), layer.input = input;
    layer.parameters[0] = stack_.parameters[index - 1];
    layer.initial_states = states(first_.initial_states, index);
    layer.initial_operand = skip(first_.initial_operand, first_.dtype, index * first_.sequences.batch);
    return layer;
  }

  template <class Pointer>
  StateArrays<Pointer> states(StateArrays<Pointer> arrays, int index) const {
    const DType type = first_.wide_states ? DType::Float32 : first_.dtype;
    for (Pointer& array : arrays) array = skip(array, type, index * first_.sequences.batch);
    return arrays;
  }

  template <class Pointer>
  Pointer gates(Pointer saved, int index) const {
    return skip(saved, first_.dtype, index * first_.cell_shape.slots * first_.sequences.rows);
  }

  template <class Pointer>
  Pointer output(Pointer saved, int index) const {
    return skip(gates(saved, stack_.layers), first_.dtype, index * first_.sequences.rows);
  }

  // The dropout mask on the input of this layer, or null.
  const bool* kept(int index) const {
    const bool drops = stack_.kept && index > 0 && index < stack_.layers;
    return drops ? stack_.kept + (index - 1) * first_.sequences.rows * first_.hidden : nullptr;
  }

  // Applies that mask, if there is one. Returns the array that holds the result.
  const void* drop(Context& context, int index, const Rows& rows, const void* from, void* to) const {
    if (!kept(index)) return from;
    rnn::drop(context, first_, rows, from, kept(index), stack_.kept_scale, to);
    return to;
  }

 private:
  // Past this many vectors of H. Null stays null.
  template <class Pointer>
  Pointer skip(Pointer array, DType type, int64_t vectors) const {
    return array ? advance(array, type, vectors * first_.hidden) : nullptr;
  }

  const Layer& first_;
  const Stack& stack_;
};

struct Chunk {
  int first, end;
  Rows rows;
};

std::vector<Chunk> cut(const Sequences& all, int chunk_steps) {
  std::vector<Chunk> chunks;
  for (int64_t first = 0, row = 0; first < all.steps; first += chunk_steps) {
    const int end = std::min<int64_t>(first + chunk_steps, all.steps);
    Rows rows{row, (end - first) * all.step_rows};
    if (all.batch_sizes) {
      rows.count = std::reduce(all.batch_sizes + first, all.batch_sizes + end);
    } else if (all.batch_rows > 1) {  // batch first
      rows.runs = all.batch, rows.apart = all.batch_rows;
    }
    chunks.push_back({int(first), end, rows});
    row += rows.count;
  }
  return chunks;
}

// In these rows, the first blocks of `to` become those of `from` times the weight.
void hand_over(Context& context, const Layer& layer, const Rows& rows, const void* from, int from_blocks,
               const MatrixView& weight, const void* to, int to_blocks, std::span<char> workspace) {
  const auto in_rows = [&](const void* array, int blocks, int64_t columns) {
    const int64_t stride = blocks * layer.hidden;
    return MatrixView{advance(array, layer.dtype, rows.first * stride),
                      rows.count,
                      columns,
                      stride,
                      false,
                      rows.apart * stride};
  };
  multiply(
      context, in_rows(from, from_blocks, weight.rows), weight, in_rows(to, to_blocks, weight.columns),
      {.dtype = layer.dtype, .allow_tf32 = layer.allow_tf32, .batches = rows.runs, .workspace = workspace});
}

template <class Recurrence>
RunWindow prepare_windows(Context& context, Recurrence& recurrence, const Plan& plan) {
  recurrence.window.carry = allocate_carry(context, recurrence.layer);
  if (plan.strategy == Strategy::Stepwise) return prepare_stepwise(context, recurrence);
  recurrence = for_persistent(context, recurrence, plan);
  return [&](int first, int end, const auto& await_input) {
    await_input();
    recurrence.window.first = first, recurrence.window.end = end;
    run_persistent(context, recurrence, plan);
  };
}

// Takes each chunk through the recurrences in their order. `feed(i, rows, workspace)` comes before the i-th,
// if not the first.
template <class Recurrence, class Feed>
void run_overlapped(Context& context, std::vector<Recurrence> recurrences, const Plan& plan,
                    const std::vector<Chunk>& chunks, Feed feed) {
  std::vector<RunWindow> windows;
  for (Recurrence& recurrence : recurrences) windows.push_back(prepare_windows(context, recurrence, plan));
  constexpr size_t kWorkspaceBytes = 1 << 20;  // for cuBLAS, on each hand-over's stream
  char* workspaces = static_cast<char*>(context.scratch((recurrences.size() - 1) * kWorkspaceBytes));
  SideStreams streams(context, 2 * recurrences.size() - 1);
  for (const Chunk& chunk : chunks) {
    for (size_t i = 0; i < recurrences.size(); ++i) {
      streams.switch_to(2 * i);
      windows[i](chunk.first, chunk.end, [&] {
        if (i == 0) return;
        streams.switch_to(2 * i - 2);
        streams.continue_on(2 * i - 1);
        feed(i, chunk.rows, {workspaces + (i - 1) * kWorkspaceBytes, kWorkspaceBytes});
        streams.continue_on(2 * i);
      });
    }
  }
}

std::optional<Overlap> overlap_of(const Context& context, const Layer& layer, int layers, bool backward) {
  if (layer.sequences.rows == 0 || layers == 1) return std::nullopt;
  return plan_overlap(layer, layers, backward, context.device, context.plan_rank);
}

}  // namespace

std::pair<Plan, Plan> outer_plans(const Context& context, const Layer& layer, int layers, bool backward) {
  if (const auto overlap = overlap_of(context, layer, layers, backward))
    return {overlap->plan, overlap->plan};
  const auto plan_of = [&](const Layer& own) {
    return plan_recurrence(own, backward, context.device, context.plan_rank);
  };
  return {plan_of(layer), plan_of(layers > 1 ? above(layer) : layer)};
}

void forward_stack(Context& context, const ForwardParams& params, const Stack& stack) {
  const Layer& first = params.layer;
  const Layers layers(first, stack);
  const auto overlap = overlap_of(context, first, stack.layers, false);
  // With nothing to save, overlapping layers all write one array, which is the output if that has whole
  // packs. Others alternate with a second array, since a layer may read its input while it writes.
  const auto allocate_if = [&](bool needed, void* otherwise) {
    return needed && !params.gates ? allocate_rows(context, first, 1) : otherwise;
  };
  void* shared = allocate_if(first.output_padding && (overlap || stack.layers > 2), params.output);
  void* second = allocate_if(!overlap, shared);
  const bool is_one_launch = overlap && overlap->is_one_launch();
  void* dropped = stack.kept && (params.gates || is_one_launch) ? allocate_rows(context, first, 1) : nullptr;
  const auto output_of = [&](int index) {
    const int from_top = stack.layers - 1 - index;
    return from_top == 0  ? params.output
           : params.gates ? layers.output(params.gates, index)
           : from_top % 2 ? second
                          : shared;
  };
  const auto input_of = [&](int index, const Rows& rows) {
    return layers.drop(context, index, rows, output_of(index - 1), dropped ? dropped : output_of(index - 1));
  };
  const auto params_of = [&](int index, const void* input) {
    return ForwardParams{layers.layer(index, input), output_of(index),
                         layers.states(params.final_states, index), layers.gates(params.gates, index)};
  };

  if (!overlap) {
    for (int index = 0; index < stack.layers; ++index) {
      const ScratchScope scope(context);
      forward_layer(context,
                    params_of(index, index > 0 ? input_of(index, {0, first.sequences.rows}) : nullptr));
    }
    return;
  }
  for (int index = 0; index < stack.layers; ++index) {
    if (index == 0 || output_of(index) != output_of(index - 1))
      zero_past_lengths(context, first, output_of(index), layers.layer(index, nullptr).output_width());
  }
  const ForwardRecurrence lowest = begin_forward(context, params_of(0, nullptr), overlap->plan);
  if (is_one_launch) {
    Pipeline<ForwardRecurrence> pipeline{
        .stages = {lowest}, .kept_scale = float(stack.kept_scale), .dropped = dropped};
    for (int index = 1; index < stack.layers; ++index) {
      pipeline.stages[index] = {params_of(index, dropped ? dropped : output_of(index - 1))};
      pipeline.kept[index - 1] = layers.kept(index);
    }
    return run_mma(context, pipeline, overlap->plan);
  }
  std::vector<ForwardRecurrence> recurrences{lowest};
  const int blocks = recurrences[0].projection_blocks;
  for (int index = 1; index < stack.layers; ++index) {
    const ForwardParams own = params_of(index, nullptr);
    recurrences.push_back({own, own.gates ? own.gates : recurrences[0].input_projection, blocks});
  }
  run_overlapped(context, recurrences, overlap->plan, cut(first.sequences, overlap->chunk_steps),
                 [&](int index, const Rows& rows, std::span<char> workspace) {
                   const ForwardRecurrence& fed = recurrences[index];
                   hand_over(context, first, rows, input_of(index, rows), 1, weight_ih_of(fed.layer, 0).t(),
                             fed.input_projection, blocks, workspace);
                 });
}

void backward_stack(Context& context, const BackwardParams& params, const Stack& stack) {
  const Layer& first = params.layer;
  const Layers layers(first, stack);
  const int top = stack.layers - 1;
  const Rows all_rows{0, first.sequences.rows};
  const auto overlap = overlap_of(context, first, stack.layers, true);
  // A layer has read its output's gradient by the time it writes its input's, so one array holds them all.
  void* grad_between = overlap && overlap->is_one_launch() ? nullptr : allocate_rows(context, first, 1);
  const auto params_of = [&](int index) {
    return BackwardParams{layers.layer(index, layers.output(params.gates, index - 1)),
                          index == top ? params.output : layers.output(params.gates, index),
                          layers.gates(params.gates, index),
                          index == top ? params.grad_output : grad_between,
                          layers.states(params.grad_final_states, index),
                          index == 0 ? params.grad_input : grad_between,
                          layers.states(params.grad_initial_states, index),
                          {index == 0 ? params.grads[0] : stack.grads[index - 1]},
                          params.may_overwrite_gates};
  };
  // The input that the layer saw was not saved.
  const auto redo_dropout = [&](int index, Layer& layer) {
    if (stack.kept && index > 0)
      layer.input = layers.drop(context, index, all_rows, layer.input, allocate_rows(context, first, 1));
  };

  if (!overlap) {
    for (int index = top; index >= 0; --index) {
      const ScratchScope scope(context);
      BackwardParams own = params_of(index);
      redo_dropout(index, own.layer);
      backward_layer(context, own);
      layers.drop(context, index, all_rows, grad_between, grad_between);
    }
    return;
  }
  std::vector<BackwardRecurrence> from_top;
  for (int index = top; index >= 0; --index) from_top.push_back(begin_backward(context, params_of(index)));
  if (overlap->is_one_launch()) {
    Pipeline<BackwardRecurrence> pipeline{.kept_scale = float(stack.kept_scale)};
    for (int depth = 0; depth <= top; ++depth) {
      provide_bias_sums(context, from_top[depth], overlap->plan);
      pipeline.stages[depth] = from_top[depth], pipeline.kept[depth] = layers.kept(top - depth + 1);
    }
    run_mma(context, pipeline, overlap->plan);
  } else {
    std::vector<Chunk> chunks = cut(first.sequences, overlap->chunk_steps);
    std::ranges::reverse(chunks);
    run_overlapped(context, from_top, overlap->plan, chunks,
                   [&](int depth, const Rows& rows, std::span<char> workspace) {
                     const BackwardRecurrence& above = from_top[depth - 1];
                     hand_over(context, first, rows, above.grad_gates, first.cell_shape.slots,
                               weight_ih_of(above.layer, 0), grad_between, 1, workspace);
                     layers.drop(context, top - depth + 1, rows, grad_between, grad_between);
                   });
  }
  for (int index = top; index >= 0; --index) redo_dropout(index, from_top[top - index].layer);
  form_gradients(context, from_top);
}

}  // namespace paddle_ops::rnn
