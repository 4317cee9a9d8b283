// output = activation(input @ weight + bias), and its gated form.
#pragma once

#include "api/activation.h"
#include "api/context.h"
#include "api/matrix.h"

namespace paddle_ops::fc {

struct Problem {
  MatrixView input;   // [M, K]
  MatrixView weight;  // [K, N]; transposed for torch's layout
  DType dtype;
  Activation activation;
  bool allow_tf32;

  constexpr int64_t rows() const { return input.rows; }
  constexpr int64_t depth() const { return input.columns; }
  constexpr int64_t columns() const { return weight.columns; }
};

// All but the two matrices are contiguous and 16-byte aligned.
struct ForwardParams {
  Problem problem;
  const void* bias;  // may be null
  void* output;
  void* preactivation;  // written if not null
};

struct BackwardParams {
  Problem problem;
  const void* grad_output;
  const void* saved;                           // the preactivation if `slope_needs_input`, or else the output
  void *grad_input, *grad_weight, *grad_bias;  // each may be null
  bool grad_weight_transposed;                 // stored [N, K] instead of [K, N]
  bool adds_to_grad_input = false;
};

// The base is the gate, whose activated output is multiplied by input @ up_weight + up_bias.
struct GatedParams : ForwardParams {
  MatrixView up_weight;  // it has the sizes of the gate's weight
  const void* up_bias;   // may be null
  void* up_output;       // written if the preactivation is
};

// From the gated output's gradient to those of both pre-activations, which `backward` then takes on.
struct GateBackwardParams {
  DType dtype;
  Activation activation;
  int64_t count;
  const void *grad_output, *preactivation, *up_output;
  void *grad_preactivation, *grad_up_output;
};

void forward(Context& context, const ForwardParams& params);
void backward(Context& context, const BackwardParams& params);
void gated_forward(Context& context, const GatedParams& params);
void gate_backward(Context& context, const GateBackwardParams& params);

}  // namespace paddle_ops::fc
