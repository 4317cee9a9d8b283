// The one private operator under gru, gru_layer, gru_cell and dynamic_gru.
#pragma once

#include "api/rnn.h"
#include "binding/arguments.h"

namespace paddle_ops::binding {

// Crosses the dispatcher as a list of integers, which exported programs can hold: append only.
struct GruOptions {
  int64_t directions = 1;
  int64_t has_bias_ih = false, has_bias_hh = false;
  int64_t reverse = false, batch_first = false, reset_after = true;
  int64_t activation = int64_t(Activation::Tanh), gate_activation = int64_t(Activation::Sigmoid);
  int64_t matmul_precision = false;  // TF32 follows torch's matmul flag, as in torch's GRUCell
  int64_t is_dynamic_gru = false;    // stored as one flag; ask for what it implies by the names below
  int64_t update_keeps_state = true;
  int64_t longest = -1;         // of sequences that lie end to end, if the host knows it
  int64_t wide_states = false;  // hx and the final state are float32, beside bfloat16

  bool is_projected() const { return is_dynamic_gru; }   // the input holds the gates' sums: no weight_ih
  bool is_end_to_end() const { return is_dynamic_gru; }  // the input is [rows, features], without padding
  bool is_update_first() const { return is_dynamic_gru; }

  rnn::CellOptions cell() const {
    return {bool(reset_after), is_update_first(), bool(update_keeps_state), Activation(activation),
            Activation(gate_activation)};
  }

  // A direction's parameters are those present of weight_ih, weight_hh, bias_ih and bias_hh.
  int64_t parameters_per_direction() const { return 1 + !is_projected() + has_bias_ih + has_bias_hh; }

  at::ScalarType state_dtype(const Tensor& input) const {
    return wide_states ? at::kFloat : input.scalar_type();
  }

  rnn::Parameters<Tensor> parameters_of(at::TensorList parameters, int direction) const {
    const Tensor* next = parameters.data() + direction * parameters_per_direction();
    const auto take = [&](bool is_present) { return is_present ? *next++ : Tensor(); };
    return {take(!is_projected()), take(true), take(has_bias_ih), take(has_bias_hh)};
  }
};

// Checked arguments: hx is [D, B, H], and lengths (int64) and resets (bool) are on the input's device.
// Returns the output and the final state.
TensorPair run_gru_layer(const Tensor& input, const MaybeTensor& hx, at::TensorList parameters,
                         const MaybeTensor& lengths, const MaybeTensor& resets, const GruOptions& options);

}  // namespace paddle_ops::binding
