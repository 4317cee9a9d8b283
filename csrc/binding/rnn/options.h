// The options of a recurrent call. They have the same names in this struct, in the private operators'
// schemas, and in `Options` of paddle_ops/_ops/recurrence.py.
#pragma once

#include "api/rnn.h"
#include "binding/common/arguments.h"

namespace paddle_ops::binding {

// In the order of `rnn::CellKind`.
inline constexpr std::array<std::string_view, 3> kCellNames{"GRU", "LSTM", "RNN"};

struct RnnOptions {
  rnn::CellKind cell = rnn::CellKind::Gru;
  int64_t layers = 1, directions = 1;
  bool has_bias_ih = false, has_bias_hh = false, has_weight_hr = false;
  bool reverse = false, batch_first = false;
  double dropout = 0;
  bool reset_after = true, update_keeps_state = true;
  Activation activation = Activation::Tanh, gate_activation = Activation::Sigmoid;
  bool is_cell_module = false;  // so TF32 follows torch's matmul flag, and autocast caches its casts
  // Paddle's form: sequences lie end to end, the input holds W_ih x, and the update gate comes first.
  bool is_dynamic_gru = false;
  int64_t longest = -1;      // the longest of those sequences, if the host knows it
  bool wide_states = false;  // the initial and final states are float32, beside bfloat16
  bool flat_states = false;  // the one recurrence's states are [batch, H]

  // Exported programs hold these arguments by name, so none may be renamed or go.
  static constexpr const char* kSchema =
      "str cell, int layers, int directions, bool has_bias_ih, bool has_bias_hh, bool has_weight_hr, "
      "bool reverse, bool batch_first, float dropout, bool reset_after, bool update_keeps_state, "
      "str activation, str gate_activation, bool is_cell_module, bool is_dynamic_gru, int longest, "
      "bool wide_states, bool flat_states";

  auto as_arguments() const {
    return std::tuple(kCellNames[int(cell)], layers, directions, has_bias_ih, has_bias_hh, has_weight_hr,
                      reverse, batch_first, dropout, reset_after, update_keeps_state, name_of(activation),
                      name_of(gate_activation), is_cell_module, is_dynamic_gru, longest, wide_states,
                      flat_states);
  }

  template <class... Arguments>
  static RnnOptions from_arguments(Arguments... arguments) {
    return {Field<Arguments>{arguments}...};
  }

  const char* name() const { return kCellNames[int(cell)].data(); }
  bool is_lstm() const { return cell == rnn::CellKind::Lstm; }

  rnn::CellOptions cell_options() const {
    return {cell,       reset_after,    /*update_first=*/is_dynamic_gru, update_keeps_state,
            activation, gate_activation};
  }
  int64_t gates() const { return rnn::shape_of(cell).gates; }

  // A recurrence is one layer in one direction. Its parameters are in torch's order: those present of
  // weight_ih, weight_hh, bias_ih, bias_hh and weight_hr.
  int64_t recurrences() const { return layers * directions; }
  int64_t parameters_each() const { return !is_dynamic_gru + 1 + has_bias_ih + has_bias_hh + has_weight_hr; }

  rnn::Parameters<Tensor> parameters_of(at::TensorList parameters, int recurrence) const {
    const Tensor* next = parameters.data() + recurrence * parameters_each();
    const auto take = [&](bool is_present) { return is_present ? *next++ : Tensor(); };
    return {take(!is_dynamic_gru), take(true), take(has_bias_ih), take(has_bias_hh)};
  }
  const Tensor& weight_hr_of(at::TensorList parameters, int recurrence) const {
    return parameters[(recurrence + 1) * parameters_each() - 1];
  }

  at::ScalarType state_dtype(const Tensor& input) const {
    return wide_states ? at::kFloat : input.scalar_type();
  }

 private:
  // An argument, which turns into an enum by its name.
  template <class Argument>
  struct Field {
    Argument argument;

    operator Argument() const { return argument; }
    operator Activation() const { return Checks{"GRU"}.activation("activation", argument, Activation::Tanh); }
    operator rnn::CellKind() const {
      const auto found = std::ranges::find(kCellNames, argument);
      TORCH_CHECK_VALUE(found != kCellNames.end(), "cell must be GRU, LSTM or RNN, but is '", argument, "'");
      return rnn::CellKind(found - kCellNames.begin());
    }
  };
};

using RnnOptionArguments = decltype(RnnOptions().as_arguments());

}  // namespace paddle_ops::binding
