// Cuts a recurrent call into the parts that the kernels, torch or the reference can take.
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/gru.h>
#include <ATen/ops/lstm.h>
#include <ATen/ops/rnn_relu.h>
#include <ATen/ops/rnn_tanh.h>

#include "binding/dispatch.h"
#include "binding/rnn_layer.h"

namespace paddle_ops::binding {
namespace {

// The call for `count` of another's layers, on the output of the layer below them.
RnnCall part_of(const RnnCall& whole, int64_t first, int64_t count, const Tensor& below) {
  const RnnOptions& options = whole.options;
  if (count == options.layers) return whole;
  const auto own = [&](const MaybeTensor& states) {
    return present(states)
               ? MaybeTensor(states->narrow(0, first * options.directions, count * options.directions))
               : std::nullopt;
  };
  const int64_t each = options.directions * options.parameters_each();
  RnnCall part = whole;
  part.input = below, part.hx = own(whole.hx), part.cx = own(whole.cx);
  part.parameters = whole.parameters.slice(first * each, count * each);
  part.options.layers = count;
  return part;
}

RnnResults joined(const std::vector<RnnResults>& parts) {
  if (parts.size() == 1) return parts[0];
  const auto all = [&](Tensor RnnResults::* state) {
    variable_list states;
    for (const RnnResults& part : parts) states.push_back(part.*state);
    return states[0].defined() ? at::cat(states) : Tensor();
  };
  return {parts.back().output, all(&RnnResults::h_n), all(&RnnResults::c_n)};
}

// Only the kernels take flat states.
template <class Run>
RnnResults with_stacked_states(RnnCall call, Run run) {
  call.options.flat_states = false;
  for (MaybeTensor* state : {&call.hx, &call.cx}) {
    if (present(*state)) *state = (*state)->unsqueeze(0);
  }
  RnnResults results = run(call);
  for (Tensor* state : {&results.h_n, &results.c_n}) {
    // A view could not be detached in place.
    if (state->defined())
      *state =
          is_tracing() ? state->select(0, 0) : internals::untracked_view(*state, state->sym_sizes().slice(1));
  }
  return results;
}

// The reference holds an LSTM's two states side by side, in one tensor.
RnnResults reference_layer(const RnnCall& call, at::TensorList projections) {
  const RnnOptions& options = call.options;
  const std::string_view activation = name_of(Activation(options.activation));
  const std::string_view gate_activation = name_of(Activation(options.gate_activation));
  if (options.is_dynamic_gru) {
    const rnn::Parameters<Tensor> own = options.parameters_of(call.parameters, 0);
    const variable_list results = call_reference(
        "dynamic_gru", {call.input, call.lengths, own.weight_hh, own.bias_ih,
                        present(call.hx) ? call.hx->select(0, 0) : Tensor(), bool(options.reverse),
                        bool(options.update_keeps_state), activation, gate_activation});
    return {results[0], results[1].unsqueeze(0)};
  }
  const MaybeTensor states = present(call.cx) ? at::cat({*call.hx, *call.cx}, 2) : call.hx;
  const variable_list results = call_reference(
      "rnn_layer", {options.name(), call.input, states, call.parameters, projections,
                    bool(options.has_bias_ih), bool(options.has_bias_hh), call.lengths, call.resets,
                    call.batch_sizes, bool(options.reverse), bool(options.batch_first),
                    bool(options.reset_after), activation, gate_activation, bool(options.wide_states)});
  if (!options.is_lstm()) return {results[0], results[1]};
  const auto copy_of = [&](std::optional<c10::SymInt> first, std::optional<c10::SymInt> end) {
    return results[1].slice_symint(2, first, end).clone(at::MemoryFormat::Contiguous);
  };
  return {results[0], copy_of({}, call.hidden()), copy_of(call.hidden(), {})};
}

// On the CPU, torch's own layer takes half the reference's time.
bool suits_torch(const RnnCall& call) {
  const RnnOptions& options = call.options;
  const bool has_cell = options.cell().kind != rnn::CellKind::Gru ||
                        (options.reset_after && options.cell().has_usual_activations());
  return is_plain_cpu(call.input, call.hx, call.cx, call.parameters) && !is_tracing() &&
         call.input.numel() > 0 && has_cell && !options.reverse && !options.wide_states &&
         options.has_bias_ih == options.has_bias_hh && !present(call.lengths) && !present(call.resets) &&
         !present(call.batch_sizes);
}

RnnResults layer_in_torch(const RnnCall& call) {
  const RnnOptions& options = call.options;
  const auto or_zeros = [&](const MaybeTensor& state) {
    return present(state) ? *state : call.input.new_zeros_symint(call.state_sizes());
  };
  const std::tuple arguments(call.parameters, bool(options.has_bias_ih), /*num_layers=*/1, /*dropout=*/0.,
                             /*train=*/false, options.directions == 2, bool(options.batch_first));
  RnnResults results;
  std::apply(
      [&](auto... others) {
        const Tensor hx = or_zeros(call.hx);
        if (options.is_lstm()) {
          std::tie(results.output, results.h_n, results.c_n) =
              at::lstm(call.input, {hx, or_zeros(call.cx)}, others...);
        } else {
          std::tie(results.output, results.h_n) =
              options.cell().kind == rnn::CellKind::Gru       ? at::gru(call.input, hx, others...)
              : options.cell().activation == Activation::Relu ? at::rnn_relu(call.input, hx, others...)
                                                              : at::rnn_tanh(call.input, hx, others...);
        }
      },
      arguments);
  results.output = results.output.contiguous();
  return results;
}

// How many layers the kernels get at once, so that they can overlap them. A single step has a faster kernel,
// and two layers of more units than this need more than a cluster each.
int64_t layers_at_once(const RnnCall& call) {
  constexpr int kMaxStackedUnits = 512;
  const c10::SymInt steps = present(call.batch_sizes) ? call.batch_sizes->sym_size(0)
                                                      : call.input.sym_size(call.options.batch_first ? 1 : 0);
  const bool stacks = call.options.directions == 1 &&
                      TORCH_STATICALLY_KNOWN_TRUE(call.hidden().sym_le(kMaxStackedUnits)) &&
                      !TORCH_STATICALLY_KNOWN_TRUE(steps.sym_le(1));
  return stacks ? rnn::kMaxStackLayers : 1;
}

}  // namespace

RnnResults run_rnn_reference(const RnnCall& call, at::TensorList projections) {
  if (call.options.flat_states)
    return with_stacked_states(call, [&](const RnnCall& own) { return run_rnn_reference(own, projections); });
  std::vector<RnnResults> parts;
  for (int64_t layer = 0; layer < call.options.layers; ++layer) {
    Tensor input = layer == 0 ? call.input : parts.back().output;
    if (layer > 0 && present(call.kept))
      input = input * call.kept->select(0, layer - 1).narrow_symint(-1, 0, call.hidden()) *
              call.options.kept_scale();
    parts.push_back(reference_layer(part_of(call, layer, 1, input), projections));
  }
  return joined(parts);
}

RnnResults run_rnn_layers(const RnnCall& call, at::TensorList projections) {
  const RnnOptions& options = call.options;
  const bool on_kernels = suits_kernels(call.input, call.hx, call.cx, call.parameters, projections);
  if (on_kernels && options.layers == 1 && projections.empty()) return run_rnn_kernels(call);
  if (options.flat_states)
    return with_stacked_states(call, [&](const RnnCall& own) { return run_rnn_layers(own, projections); });

  const int64_t at_once = on_kernels && projections.empty() ? layers_at_once(call) : 1;
  std::vector<RnnResults> parts;
  for (int64_t first = 0; first < options.layers; first += at_once) {
    Tensor input = first == 0 ? call.input : std::exchange(parts.back().output, {});
    if (first > 0 && options.dropout() > 0) input = at::dropout(input, options.dropout(), /*train=*/true);
    RnnCall part = part_of(call, first, std::min(at_once, options.layers - first), input);
    if (part.options.layers > 1 && options.dropout() > 0) {
      c10::SymDimVector sizes(input.sym_sizes());
      sizes.back() = call.padded_hidden();
      sizes.insert(sizes.begin(), part.options.layers - 1);
      part.kept = input.new_empty_symint(sizes, at::kBool).bernoulli_(1 - options.dropout());
    }
    if (!projections.empty()) {
      const at::TensorList own = projections.slice(first * options.directions, options.directions);
      parts.push_back(on_kernels ? run_projected_lstm(part, own) : run_rnn_reference(part, own));
    } else {
      parts.push_back(on_kernels          ? run_rnn_kernels(part)
                      : suits_torch(part) ? layer_in_torch(part)
                                          : run_rnn_reference(part));
    }
  }
  return joined(parts);
}

}  // namespace paddle_ops::binding
