// A layer or a stack of them whose sizes are whole packs, and the parts of a layer's passes.
#pragma once

#include "ops/rnn/layers/strategies.h"

namespace paddle_ops::rnn {

void forward_layer(Context& context, const ForwardParams& params);
void backward_layer(Context& context, const BackwardParams& params);

void forward_stack(Context& context, const ForwardParams& params, const Stack& stack);
void backward_stack(Context& context, const BackwardParams& params, const Stack& stack);

// Scratch for a [rows, D, blocks, H] array.
void* allocate_rows(Context& context, const Layer& layer, int blocks);
// For a [rows, D, width] array, of which the recurrence writes only the rows within a length.
void zero_past_lengths(Context& context, const Layer& layer, void* array, int width);

// Projects the input of every step, unless the plan does.
ForwardRecurrence begin_forward(Context& context, const ForwardParams& params, const Plan& plan);
// Finds room for what the recurrence writes.
BackwardRecurrence begin_backward(Context& context, const BackwardParams& params);
// Has the recurrence add up the biases' gradients, if its plan can and that saves a pass.
void provide_bias_sums(Context& context, BackwardRecurrence& params, const Plan& plan);
// After the recurrences: the gradients of each layer's parameters, and of the last one's input.
void form_gradients(Context& context, std::span<const BackwardRecurrence> layers);

// Some of the H-wide blocks in one direction of a [rows, D, blocks, H] array.
MatrixView blocks_of(const Layer& layer, const void* data, int blocks, int direction, int first, int count);
MatrixView input_of(const Layer& layer);
MatrixView weight_ih_of(const Layer& layer, int direction);
// A contiguous weight that will multiply every row from the right, in the layout that is faster.
MatrixView as_right_operand(Context& context, const Layer& layer, const MatrixView& weight);

// The plans of a stack's first and last layer, or twice that of a lone one.
std::pair<Plan, Plan> outer_plans(const Context& context, const Layer& layer, int layers, bool backward);

// Fills the device tables of packed sequences. Others stay as they are.
Sequences with_tables(Context& context, Sequences sequences);

}  // namespace paddle_ops::rnn
