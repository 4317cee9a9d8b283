// One GRU layer, in one or two directions. Every array is contiguous and 16-byte aligned.
//
// A "row" is one step of one sequence. H is `hidden`, D is `directions`, and G is the cell's count of gates.
#pragma once

#include "api/activation.h"
#include "api/context.h"
#include "api/dtype.h"

namespace paddle_ops::rnn {

// The counts of a cell: all that the planners, the GEMMs and the kernels' storage know of it.
//
// A gate is an H-wide block of the weights and biases. It has a product with the input and one with the
// state. A step forms one sum for each gate, in order, and then one more for each gate that is not joint.
struct CellShape {
  int gates;
  int joint_gates;   // the first ones, whose two products add up to one sum
  int direct_gates;  // the first ones, which multiply the state itself; the others, an operand made from it
  int states;
  int slots;  // H-wide blocks that a step saves for the backward pass

  // How often in a step every unit needs a vector of all units.
  constexpr int exchanges() const { return direct_gates < gates ? 2 : 1; }
  constexpr int sums() const { return 2 * gates - joint_gates; }

  // The sum that holds a gate's product with the state.
  constexpr int recurrent_sum(int gate) const {
    return gate < joint_gates ? gate : gate + gates - joint_gates;
  }
  // The slot in which the backward pass leaves that product's gradient. A gate that is not direct has the
  // same gradient for both products, and its second slot takes the operand.
  constexpr int recurrent_gradient(int gate) const {
    return gate < direct_gates ? recurrent_sum(gate) : gate;
  }
};

// The gates are reset, update and candidate.
constexpr CellShape gru_shape(bool reset_after) {
  return {.gates = 3, .joint_gates = 2, .direct_gates = reset_after ? 3 : 2, .states = 1, .slots = 4};
}

// Which cell a layer has, and what may vary within it.
struct CellOptions {
  bool reset_after;         // r * (h W + b) as in torch, or (r * h) W + b as in Paddle
  bool update_first;        // stored update, reset, candidate; for reset-before cells only
  bool update_keeps_state;  // the update gate weighs the old state instead of the candidate
  Activation activation, gate_activation;

  constexpr CellShape shape() const { return gru_shape(reset_after); }

  constexpr bool has_usual_activations() const {
    return activation == Activation::Tanh && gate_activation == Activation::Sigmoid;
  }
  constexpr CellOptions with_usual_activations() const {
    return {reset_after, update_first, update_keeps_state, Activation::Tanh, Activation::Sigmoid};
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
  Pointer weight_ih;         // [G H, input_size]; null if the input is already projected
  Pointer weight_hh;         // [G H, H]
  Pointer bias_ih, bias_hh;  // [G H] each, or null
};

constexpr int kMaxDirections = 2;

struct Layer {
  DType dtype;
  bool allow_tf32;
  CellOptions cell;
  Sequences sequences;
  int64_t input_size;
  int hidden;
  int directions;
  bool reverse;    // of a single direction; the second of two always is
  bool projected;  // the input holds the gates' sums, in one direction
  Parameters<const void*> parameters[kMaxDirections];
  const void* input;          // [rows, input_size]
  const void* initial_state;  // [D, batch, H], or null for zeros
  // For bfloat16 only: the initial and final states, and their gradients, are float32.
  bool wide_states;
  const void* initial_operand;  // the initial state in `dtype`, as the products take it
};

// The kernels and GEMMs work on whole packs. Other sizes run padded with zeros.
constexpr int size_multiple(DType dtype) { return size_of(dtype) == 2 ? 8 : 4; }

struct ForwardParams {
  Layer layer;
  void* output;       // [rows, D, H]
  void* final_state;  // [D, batch, H]
  void* gates;        // [rows, D, slots, padded H], or null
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
