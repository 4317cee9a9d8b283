// The one private operator under every recurrent op: a layer in one or two directions, or a short stack.
#pragma once

#include <bit>

#include "api/rnn.h"
#include "binding/arguments.h"

namespace paddle_ops::binding {

// Crosses the dispatcher as a list of integers, which exported programs can hold: append only.
struct RnnOptions {
  int64_t directions = 1;
  int64_t has_bias_ih = false, has_bias_hh = false;
  int64_t reverse = false, batch_first = false, reset_after = true;
  int64_t activation = int64_t(Activation::Tanh), gate_activation = int64_t(Activation::Sigmoid);
  int64_t matmul_precision = false;  // TF32 follows torch's matmul flag, as in torch's cell modules
  int64_t is_dynamic_gru = false;    // stored as one flag; ask for what it implies by the names below
  int64_t update_keeps_state = true;
  int64_t longest = -1;         // of sequences that lie end to end, if the host knows it
  int64_t wide_states = false;  // the initial and final states are float32, beside bfloat16
  int64_t kind = int64_t(rnn::CellKind::Gru);
  int64_t layers = 1;
  int64_t dropout_bits = 0;     // of the probability, as a double
  int64_t flat_states = false;  // of one recurrence, they are [batch, H]

  bool is_projected() const { return is_dynamic_gru; }   // the input holds the gates' sums: no weight_ih
  bool is_end_to_end() const { return is_dynamic_gru; }  // the input is [rows, features], without padding
  bool is_update_first() const { return is_dynamic_gru; }
  bool is_lstm() const { return kind == int64_t(rnn::CellKind::Lstm); }

  double dropout() const { return std::bit_cast<double>(dropout_bits); }
  double kept_scale() const { return dropout() < 1 ? 1 / (1 - dropout()) : 0; }

  rnn::CellOptions cell() const {
    return {rnn::CellKind(kind),      bool(reset_after),      is_update_first(),
            bool(update_keeps_state), Activation(activation), Activation(gate_activation)};
  }

  // The cell's name among torch's modules.
  const char* name() const { return std::array{"GRU", "LSTM", "RNN"}.at(kind); }

  // A recurrence is one layer in one direction. Its parameters are those present of weight_ih, weight_hh,
  // bias_ih and bias_hh.
  int64_t recurrences() const { return layers * directions; }
  int64_t parameters_each() const { return 1 + !is_projected() + has_bias_ih + has_bias_hh; }

  rnn::Parameters<Tensor> parameters_of(at::TensorList parameters, int recurrence) const {
    const Tensor* next = parameters.data() + recurrence * parameters_each();
    const auto take = [&](bool is_present) { return is_present ? *next++ : Tensor(); };
    return {take(!is_projected()), take(true), take(has_bias_ih), take(has_bias_hh)};
  }

  at::ScalarType state_dtype(const Tensor& input) const {
    return wide_states ? at::kFloat : input.scalar_type();
  }
};

// Checked arguments.
struct RnnCall {
  Tensor input;
  MaybeTensor hx, cx;  // [recurrences, batch, H]; an LSTM has both or neither
  at::TensorList parameters;
  MaybeTensor lengths, resets;  // int64 and bool, on the input's device
  MaybeTensor batch_sizes;      // of a packed input, on the CPU
  MaybeTensor kept;             // the mask of `rnn::Stack`
  c10::SymInt batch;
  RnnOptions options;

  c10::SymInt hidden() const { return parameters[options.is_projected() ? 0 : 1].sym_size(1); }
  c10::SymInt padded_hidden() const {
    const int multiple = rnn::size_multiple(dtype_of(input));
    return (hidden() + (multiple - 1)) / multiple * multiple;
  }
  c10::SymDimVector state_sizes() const {
    if (options.flat_states) return {batch, hidden()};
    return {options.recurrences(), batch, hidden()};
  }
};

struct RnnResults {
  Tensor output, h_n, c_n;  // the last is undefined but for an LSTM
};

// Any number of layers, by whoever can compute them. An LSTM may have a `weight_hr` for each recurrence.
RnnResults run_rnn_layers(const RnnCall& call, at::TensorList projections);

// The operator itself.
RnnResults run_rnn_kernels(const RnnCall& call);
// The same in plain torch, or one layer with projections.
RnnResults run_rnn_reference(const RnnCall& call, at::TensorList projections = {});
// An LSTM layer with projections, on the kernels.
RnnResults run_projected_lstm(const RnnCall& call, at::TensorList projections);

}  // namespace paddle_ops::binding
