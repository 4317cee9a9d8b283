// A recurrent call on its way from public.cpp, which checks it, through layers.cpp, which decides who
// computes it, to the private operator in operator.cpp.
#pragma once

#include "binding/rnn/options.h"

namespace paddle_ops::binding {

struct RnnCall {
  Tensor input;
  MaybeTensor hx, cx;  // [recurrences, batch, H]; an LSTM has both or neither
  at::TensorList parameters;
  MaybeTensor lengths, resets;  // int64 and bool, on the input's device
  MaybeTensor batch_sizes;      // those of a packed input, on the CPU
  MaybeTensor dropout_mask;     // `rnn::Stack::kept`
  c10::SymInt batch;
  RnnOptions options;

  // The width of h. With `weight_hr`, the cell has more `units` than that.
  c10::SymInt hidden() const { return parameters[options.is_dynamic_gru ? 0 : 1].sym_size(1); }
  c10::SymInt units() const {
    return options.has_weight_hr ? options.weight_hr_of(parameters, 0).sym_size(1) : hidden();
  }
  c10::SymInt padded_hidden() const {
    const int multiple = rnn::size_multiple(dtype_of(input));
    return (hidden() + (multiple - 1)) / multiple * multiple;
  }
  c10::SymDimVector state_sizes(const c10::SymInt& width) const {
    if (options.flat_states) return {batch, width};
    return {options.recurrences(), batch, width};
  }
};

struct RnnResults {
  Tensor output, h_n, c_n;  // the last is undefined but for an LSTM
};

// Runs any number of layers, on the kernels or by the formula.
RnnResults run_rnn_layers(const RnnCall& call);

// Runs one layer in one or two directions, or a short stack, on the kernels.
RnnResults run_rnn_kernels(const RnnCall& call);
// Runs one LSTM layer with `weight_hr` on the kernels.
RnnResults run_lstm_with_weight_hr(const RnnCall& call);
// Hands a call over to Python. torch's own layer is faster than a loop, but has fewer derivatives.
RnnResults run_rnn_formula(const RnnCall& call, bool may_use_torchs_layer);

}  // namespace paddle_ops::binding
