// The part of a layer that is sequential in time. H is a multiple of size_multiple here.
#pragma once

#include "ops/rnn/plan.h"
#include "runtime/gemm.h"

namespace paddle_ops::rnn {

// Rows past a length are neither read nor written.
struct ForwardRecurrence : ForwardParams {
  const void* projected;  // [rows, D, projected_gates, H], without biases; may be `gates` itself
  int projected_gates;
};

struct BackwardRecurrence : BackwardParams {
  // [rows, D, slots, H]: the gradients of the sums, but see `CellShape::recurrent_gradient`. May be `gates`
  // itself.
  void* grad_gates;
  void* previous_states;  // [rows, D, H]: the state that each step started from
};

// A layer of one step, of any sizes.
void run_dot_step(Context& context, const ForwardParams& params);
void run_tiled_step(Context& context, const ForwardParams& params, bool large);
// Every step of a layer, in a launch each.
void run_wgmma_steps(Context& context, const ForwardParams& params);

// Fills the first G blocks of a [rows, D, blocks, H] array.
void run_narrow_projection(Context& context, const Layer& layer, void* projected, int blocks);

void run_stepwise(Context& context, const ForwardRecurrence& params);
void run_stepwise(Context& context, const BackwardRecurrence& params);

// Instantiated in a file for each pass and type, to compile side by side. For the backward pass each gate's
// block of weight_hh comes transposed.
template <DType kType, class Recurrence>
void run_persistent(Context& context, const Recurrence& params, const Plan& plan);

void run_recurrence(Context& context, const ForwardRecurrence& params, const Plan& plan);
void run_recurrence(Context& context, const BackwardRecurrence& params, const Plan& plan);

// A contiguous weight that will multiply every row from the right, in the layout that is faster.
Matrix as_right_operand(Context& context, const Layer& layer, const Matrix& weight);

// The whole layer, for sizes that need no padding.
void forward_aligned(Context& context, const ForwardParams& params);
void backward_aligned(Context& context, const BackwardParams& params);

}  // namespace paddle_ops::rnn
