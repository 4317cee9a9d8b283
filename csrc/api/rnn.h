// One recurrent layer in one or two directions, or a stack of layers in one. Every array is contiguous and
// 16-byte aligned, but for the input of a single step.
//
// A "row" is one step of one sequence. H is `hidden`, D is `directions`, and G is the cell's count of gates.
#pragma once

#include "api/activation.h"
#include "api/dtype.h"

namespace paddle_ops {
class Context;
}

namespace paddle_ops::rnn {

// The counts of a cell: all that the planners, the GEMMs and the kernels' storage know of it.
//
// A gate is an H-wide block of the weights and biases. It has a product with the input and one with the
// state. A step forms one sum for each gate, in order, then one for each extra input, and then one more for
// each gate that is not joint. The gates' sums are their pre-activations.
struct CellShape {
  int gates;
  int joint_gates;    // the first ones, whose two products add up to one sum
  int direct_gates;   // the first ones, which multiply the state itself; the others, an operand made from it
  int operand_gates;  // the first ones, which that operand depends on
  int states;         // the first is the output, and the only one that meets the weights
  int slots;          // H-wide blocks that a step saves for the backward pass

  // A user's own cell, which is compiled at run time, takes an input that is already projected.
  bool is_own = false;
  int extra_inputs = 0;  // H-wide blocks of that input that follow the gates'
  int constants = 0;     // the last states, which no step changes, such as peepholes
  int outputs = 0;       // the last slots, which hold further outputs, and backward their gradients
  bool reduces = false;  // it takes sums over all units, as a norm does

  // How often in a step every unit needs a vector of all units.
  constexpr int exchanges() const { return direct_gates < gates ? 2 : 1; }
  constexpr int inputs() const { return gates + extra_inputs; }
  constexpr int sums() const { return inputs() + gates - joint_gates; }
  // The values for each unit that a thread holds beyond the LSTM's, for which the registers are budgeted.
  constexpr int extra_values() const { return std::max(0, 2 * (states - 2) + slots - 5); }

  // Whether the backward pass has a slot left for the state that a step started from.
  constexpr bool has_spare_slot() const { return slots > sums(); }

  // The sum that holds a gate's product with the state.
  constexpr int recurrent_sum(int gate) const {
    return gate < joint_gates ? gate : gate + inputs() - joint_gates;
  }
  // The slot in which the backward pass leaves that product's gradient. A gate that is not direct has the
  // same gradient for both products, and its second slot takes the operand.
  constexpr int recurrent_gradient(int gate) const {
    return gate < direct_gates ? recurrent_sum(gate) : gate;
  }
};

constexpr int kMaxGates = 5;
// A cell that reduces may need a block for a sequence, with a thread for each unit.
constexpr int kMaxReducedUnits = 1024;

// Exported programs can hold these numbers: append only.
enum class CellKind { Gru, Lstm, Plain, Own };

constexpr CellShape own_shape(int gates, int direct_gates, int extra_inputs, int states, int constants,
                              int slots, int outputs, bool reduces) {
  return {gates, direct_gates, direct_gates, direct_gates, states, slots,
          true,  extra_inputs, constants,    outputs,      reduces};
}

// Compiles the kernels of an own cell.
class CellCompiler {
 public:
  // `instance` names a kernel template of that header with its arguments, among which the cell is `Own`.
  virtual const void* kernel(const char* header, const char* instance, bool for_sm90a) const = 0;

 protected:
  ~CellCompiler() = default;
};

constexpr CellShape shape_of(CellKind kind, bool reset_after = true) {
  if (kind == CellKind::Lstm)
    return {.gates = 4, .joint_gates = 4, .direct_gates = 4, .states = 2, .slots = 5};
  if (kind == CellKind::Plain)
    return {.gates = 1, .joint_gates = 1, .direct_gates = 1, .states = 1, .slots = 1};
  return {.gates = 3,
          .joint_gates = 2,
          .direct_gates = reset_after ? 3 : 2,
          .operand_gates = reset_after ? 0 : 1,
          .states = 1,
          .slots = 4};
}

// Which cell a layer has, and what may vary within it. The LSTM has no options, and the plain cell only its
// activation.
struct CellOptions {
  CellKind kind;
  bool reset_after;         // r * (h W + b) as in torch, or (r * h) W + b as in Paddle
  bool update_first;        // stored update, reset, candidate; for reset-before cells only
  bool update_keeps_state;  // the update gate weighs the old state instead of the candidate
  Activation activation, gate_activation;

  // The cell of this kind as torch has it, with tanh.
  static constexpr CellOptions torchs(CellKind kind = {}) {
    return {kind, true, false, true, Activation::Tanh, Activation::Sigmoid};
  }

  constexpr bool operator==(const CellOptions&) const = default;
  constexpr CellShape shape() const { return shape_of(kind, reset_after); }

  constexpr bool has_usual_activations() const {
    return activation == Activation::Tanh && gate_activation == Activation::Sigmoid;
  }
  constexpr CellOptions with_usual_activations() const {
    return {kind, reset_after, update_first, update_keeps_state, Activation::Tanh, Activation::Sigmoid};
  }
};

// Step t of sequence b is row `(starts ? starts[b] : b * batch_rows) + t * step_rows`. The host does not
// check the device arrays, so kernels clamp what they find there.
//
// Packed sequences are sorted by length, and step t has a row for each of the first `batch_sizes[t]`. From
// those the core fills `lengths` and `step_starts`, and the row is `step_starts[t] + b`.
struct Sequences {
  int steps;  // no sequence is longer
  int64_t batch, rows;
  int64_t step_rows, batch_rows;
  const int64_t* lengths;      // [batch], or null
  const int64_t* starts;       // [batch], or null
  const int32_t* resets;       // [rows], or null
  const int64_t* batch_sizes;  // [steps] on the host, or null
  const int64_t* step_starts;

  // Whether some rows may belong to no sequence.
  constexpr bool has_padding() const { return lengths && !batch_sizes; }
};

template <class Pointer>
struct Parameters {
  Pointer weight_ih;         // [G H, input_size]; null if the input is already projected
  Pointer weight_hh;         // [G H, H]
  Pointer bias_ih, bias_hh;  // [G H] each, or null
};

constexpr int kMaxDirections = 2;

// The cell's first state as [D, batch, H], and its others as [states - 1, D, batch, H].
template <class Pointer>
using StateArrays = std::array<Pointer, 2>;

struct Layer {
  DType dtype;
  bool allow_tf32;
  bool allow_split;  // a float32 product may be made of narrower ones, with 22 bits in all
  CellOptions cell;
  CellShape cell_shape;
  Sequences sequences;
  int64_t input_size;
  int hidden;
  int directions;
  bool reverse;           // a single direction runs backward in time, as the second of two always does
  bool takes_projection;  // the input already holds W_ih x, for one direction
  Parameters<const void*> parameters[kMaxDirections];
  const void* input;                        // [rows, input_size]
  StateArrays<const void*> initial_states;  // or all null, for zeros
  // For bfloat16 only: the initial and final states, and their gradients, are float32.
  bool wide_states;
  const void* initial_operand;  // the first initial state in `dtype`, as the products take it
  // Set by the core: what the rows of the input, and of each direction's output and its gradient, lack of the
  // padded sizes, where they are used in place.
  int input_padding, output_padding;
  // A lone layer of one step may take a view at any address, such as `x[:, t]`. As in a MatrixView, or zero.
  int64_t view_stride;
  bool view_is_transposed;
  const CellCompiler* compiler;  // of an own cell

  constexpr int64_t input_width() const { return input_size - input_padding; }
  constexpr int64_t input_stride() const { return view_stride ? view_stride : input_width(); }
  constexpr int output_width() const { return hidden - output_padding; }
};

// The kernels and GEMMs work on whole packs. Other sizes run padded with zeros.
constexpr int size_multiple(int element_size) { return kPackBytes / element_size; }
constexpr int size_multiple(DType dtype) { return size_multiple(size_of(dtype)); }

constexpr Layer with_whole_packs(Layer layer) {
  layer.hidden = round_up(layer.hidden, size_multiple(layer.dtype));
  layer.input_size = round_up(layer.input_size, size_multiple(layer.dtype));
  return layer;
}

struct ForwardParams {
  Layer layer;
  void* output;  // [rows, D, H]
  StateArrays<void*> final_states;
  void* gates;  // [rows, D, slots, padded H], or null
};

// The input's rows past a length must be finite. Any gradient may be null, coming in or going out.
struct BackwardParams {
  Layer layer;
  const void *output, *gates;
  const void* grad_output;
  StateArrays<const void*> grad_final_states;
  void* grad_input;
  StateArrays<void*> grad_initial_states;
  Parameters<void*> grads[kMaxDirections];
  bool may_overwrite_gates = false;  // nothing will read them again
};

// A layer takes a stream, and so do the GEMMs between two. CUDA runs eight streams side by side.
constexpr int kMaxStackLayers = 4;

// The layers above the first, which run forward in time. With any, the states are [layers, batch, H], the
// output is the last layer's, and `gates` holds each layer's array and then the padded outputs of all but the
// last.
struct Stack {
  int layers = 1;
  Parameters<const void*> parameters[kMaxStackLayers - 1];
  Parameters<void*> grads[kMaxStackLayers - 1];
  // Dropout between the layers: [layers - 1, rows, padded H] or null, and the factor for what is kept.
  const bool* kept;
  double kept_scale;
};

// The blocks of padded H that `gates` holds for each row.
constexpr int saved_blocks(const CellShape& cell, int directions, int layers) {
  return layers * directions * cell.slots + layers - 1;
}

void forward(Context& context, const ForwardParams& params, const Stack& stack);
void backward(Context& context, const BackwardParams& params, const Stack& stack);

}  // namespace paddle_ops::rnn
