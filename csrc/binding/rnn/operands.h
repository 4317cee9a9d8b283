// Describes a recurrent call to the kernels.
#pragma once

#include <numeric>
#include <optional>

#include "binding/common/context.h"
#include "binding/common/matrix_operand.h"
#include "binding/rnn/call.h"
#include "binding/rnn/held_arrays.h"
#include "binding/rnn/precision.h"

namespace paddle_ops::binding {

class RnnOperands : HeldArrays {
 public:
  RnnOperands(const Checks& check, const RnnCall& call) : HeldArrays(check, call.input), call_(call) {
    const RnnOptions& options = call.options;
    const at::ScalarType dtype = call.input.scalar_type();
    TORCH_CHECK(!options.wide_states || dtype == at::kBFloat16, check.op,
                ": input must have dtype BFloat16, but has ", dtype);
    const int64_t hidden = call.hidden().expect_int(), gates = options.gates() * hidden;
    layer = {.dtype = dtype_of(call.input),
             .cell = options.cell_options(),
             .cell_shape = options.cell_options().shape(),
             .sequences = options.is_dynamic_gru      ? end_to_end()
                          : present(call.batch_sizes) ? packed()
                                                      : padded(),
             .input_size = call.input.size(-1),
             .hidden = c10::checked_convert<int>(hidden, "the hidden size"),
             .directions = int(options.directions),
             .reverse = bool(options.reverse),
             .takes_projection = options.is_dynamic_gru,
             .wide_states = bool(options.wide_states)};
    layer.allow_split = call_.options.is_cell_module ? matmul_allows_tf32() : rnn_allows_tf32();
    layer.allow_tf32 = layer.allow_split && !torch_is_exact(layer, options.is_cell_module);
    rnn::Sequences& all = layer.sequences;
    hold_input(layer.takes_projection ? gates : layer.input_size);
    TORCH_CHECK(present(call.cx) == (options.is_lstm() && present(call.hx)), check.op,
                ": an LSTM takes both states or neither, and the other cells one");
    layer.initial_states = {states("hx", call.hx), states("cx", call.cx)};
    layer.initial_operand = options.wide_states && present(call.hx) ? hold(binding::cast(*call.hx, dtype))
                                                                    : layer.initial_states[0];
    all.lengths = static_cast<const int64_t*>(hold("lengths", call.lengths, at::kLong, all.batch));
    if (present(call.resets))
      all.resets = static_cast<const int32_t*>(
          hold("resets", binding::cast(*call.resets, at::kInt), at::kInt, all.rows));

    for (int i = 0; i < options.recurrences(); ++i) {
      const rnn::Parameters<Tensor> own = options.parameters_of(call.parameters, i);
      const bool is_first_layer = i < layer.directions;
      // By way of a reference: GCC 12 miscompiles a braced list that is assigned to a conditional.
      auto& parameters = is_first_layer ? layer.parameters[i] : stack.parameters[i - 1];
      parameters = {hold("weight_ih", own.weight_ih, gates * (is_first_layer ? layer.input_size : hidden)),
                    hold("weight_hh", own.weight_hh, gates * hidden), hold("bias_ih", own.bias_ih, gates),
                    hold("bias_hh", own.bias_hh, gates)};
    }
    stack.layers = options.layers;
    stack.kept =
        static_cast<const bool*>(hold("the dropout mask", call.dropout_mask, at::kBool,
                                      (stack.layers - 1) * all.rows * call.padded_hidden().expect_int()));
    stack.kept_scale = options.dropout < 1 ? 1 / (1 - options.dropout) : 0;
  }

  // The address of an array [recurrences, batch, H].
  const void* states(const char* name, const MaybeTensor& tensor) {
    return hold(name, tensor, call_.options.state_dtype(call_.input),
                call_.options.recurrences() * layer.sequences.batch * layer.hidden);
  }

  // The address of an array [rows, width].
  const void* rows(const char* name, const MaybeTensor& tensor, int64_t width) {
    return hold(name, tensor, layer.sequences.rows * width);
  }

  rnn::Layer layer;
  rnn::Stack stack{};

 private:
  static int checked_steps(int64_t steps) { return c10::checked_convert<int>(steps, "the number of steps"); }

  // A loop gives a cell views, such as `x[:, t]`, whose copy would be a second launch for each step.
  void hold_input(int64_t width) {
    const Tensor& input = call_.input;
    check_.holds("input", input, input, input.scalar_type(), layer.sequences.rows * width);
    const bool is_lone_step =
        layer.sequences.steps == 1 && call_.options.layers == 1 && !layer.takes_projection;
    if (!is_lone_step || (input.is_contiguous() && is_aligned(data(input)))) {
      layer.input = hold(input);
      return;
    }
    const MatrixView& view = view_.emplace(input).matrix;
    layer.input = view.data, layer.view_stride = view.stride, layer.view_is_transposed = view.transposed;
  }

  rnn::Sequences padded() const {
    const bool batch_first = call_.options.batch_first;
    const int64_t steps = call_.input.size(batch_first ? 1 : 0),
                  batch = call_.input.size(batch_first ? 0 : 1);
    return {checked_steps(steps), batch, steps * batch, batch_first ? 1 : batch, batch_first ? steps : 1};
  }

  rnn::Sequences end_to_end() {
    const int64_t rows = call_.input.size(0), longest = call_.options.longest;
    const Tensor valid = call_.lengths->clamp(0, rows);
    return {.steps = checked_steps(longest < 0 ? rows : longest),
            .batch = valid.size(0),
            .rows = rows,
            .step_rows = 1,
            .starts = static_cast<const int64_t*>(hold(valid.cumsum(0).sub_(valid)))};
  }

  // The kernels trust these sizes, and a compiled graph sees their values only here.
  rnn::Sequences packed() {
    const Tensor& given = *call_.batch_sizes;
    TORCH_CHECK(given.is_cpu() && given.scalar_type() == at::kLong && given.numel() > 0 &&
                    !present(call_.lengths) && !present(call_.resets),
                check_.op,
                ": batch_sizes must be int64, on the CPU and not empty, with no lengths or resets beside it");
    const at::IntArrayRef sizes(static_cast<const int64_t*>(hold(given)), given.numel());
    const int64_t rows = call_.input.size(0);
    TORCH_CHECK_VALUE(std::ranges::is_sorted(sizes, std::greater()) && sizes.back() > 0 && sizes[0] <= rows &&
                          std::reduce(sizes.begin(), sizes.end()) == rows,
                      check_.op, ": batch_sizes must be positive, never rise, and add up to the input's ",
                      rows, " rows");
    return {
        .steps = checked_steps(sizes.size()), .batch = sizes[0], .rows = rows, .batch_sizes = sizes.data()};
  }

  const RnnCall& call_;
  std::optional<MatrixOperand> view_;
};

}  // namespace paddle_ops::binding
