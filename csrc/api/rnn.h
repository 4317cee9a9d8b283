// One GRU layer, in one or two directions. Every array is contiguous and 16-byte aligned.
//
// A "row" is one step of one sequence. H is `hidden`, and D is `directions`.
#pragma once

#include "api/activation.h"
#include "api/context.h"
#include "api/dtype.h"

namespace paddle_ops::rnn {

struct Cell {
  bool reset_after;         // r * (h W + b) as in torch, or (r * h) W + b as in Paddle
  bool update_first;        // stored update, reset, candidate; for reset-before cells only
  bool update_keeps_state;  // the update gate weighs the old state instead of the candidate
  Activation activation, gate_activation;

  constexpr bool has_usual_activations() const {
    return activation == Activation::Tanh && gate_activation == Activation::Sigmoid;
  }
};

// Step t of sequence b is row `(starts ? starts[b] : b * batch_rows) + t * step_rows`. The host never reads
// the device arrays, so kernels clamp what they find there.
struct Sequences {
  int steps;  // no sequence is longer
  int64_t batch, rows;
  int64_t step_rows, batch_rows;
  const int64_t* lengths;  // [batch], or null
  const int64_t* starts;   // [batch], or null
  const int32_t* resets;   // [rows], or null
};

template <class Pointer>
struct Parameters {
  Pointer weight_ih;         // [3H, input_size]; null if the input is already projected
  Pointer weight_hh;         // [3H, H]
  Pointer bias_ih, bias_hh;  // [3H] each, or null
};

constexpr int kMaxDirections = 2;

struct Layer {
  DType dtype;
  bool allow_tf32;
  Cell cell;
  Sequences sequences;
  int64_t input_size;
  int hidden;
  int directions;
  bool reverse;    // of a single direction; the second of two always is
  bool projected;  // the input holds the three gates' sums, in one direction
  Parameters<const void*> parameters[kMaxDirections];
  const void* input;          // [rows, input_size]
  const void* initial_state;  // [D, batch, H], or null for zeros
  // For bfloat16 only: the initial and final states, and their gradients, are float32.
  bool wide_states;
  const void* initial_operand;  // the initial state in `dtype`, as the products take it
};

// The kernels and GEMMs work on whole packs. Other sizes run padded with zeros.
constexpr int size_multiple(DType dtype) { return size_of(dtype) == 2 ? 8 : 4; }

// Kept for the backward pass: reset, update, candidate, and the candidate's recurrent sum.
constexpr int kSavedGates = 4;

struct ForwardParams {
  Layer layer;
  void* output;       // [rows, D, H]
  void* final_state;  // [D, batch, H]
  void* gates;        // [rows, D, kSavedGates, padded H], or null
};

// The input's rows past a length must be finite. Any gradient may be null, coming in or going out.
struct BackwardParams {
  Layer layer;
  const void *output, *gates;
  const void *grad_output, *grad_final_state;
  void *grad_input, *grad_initial_state;
  Parameters<void*> grads[kMaxDirections];
  bool may_overwrite_gates = false;  // nothing will read them again
};

void forward(Context& context, const ForwardParams& params);
void backward(Context& context, const BackwardParams& params);

}  // namespace paddle_ops::rnn
