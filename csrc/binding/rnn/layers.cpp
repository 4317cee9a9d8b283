// Decides who computes a recurrent call, and cuts it into the parts that the kernels can take.
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>

#include "binding/common/operators.h"
#include "binding/rnn/call.h"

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

// Only the private operator takes flat states.
template <class Run>
RnnResults with_stacked_states(RnnCall call, Run run) {
  if (!std::exchange(call.options.flat_states, false)) return run(call);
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

// How many layers the kernels get at once, so that they can overlap them. A single step has a faster kernel,
// and two layers of more units than this need more than a cluster each. In float64 they overlap stepwise.
int64_t layers_at_once(const RnnCall& call) {
  constexpr int kMaxStackedUnits = 512;
  const c10::SymInt steps = present(call.batch_sizes) ? call.batch_sizes->sym_size(0)
                                                      : call.input.sym_size(call.options.batch_first ? 1 : 0);
  const bool stacks = call.options.directions == 1 && !call.options.has_weight_hr &&
                      (call.input.scalar_type() == at::kDouble ||
                       TORCH_STATICALLY_KNOWN_TRUE(call.hidden().sym_le(kMaxStackedUnits))) &&
                      !TORCH_STATICALLY_KNOWN_TRUE(steps.sym_le(1));
  return stacks ? rnn::kMaxStackLayers : 1;
}

RnnResults run_in_parts(const RnnCall& call) {
  const RnnOptions& options = call.options;
  const int64_t at_once = layers_at_once(call);
  std::vector<RnnResults> parts;
  for (int64_t first = 0; first < options.layers; first += at_once) {
    Tensor input = first == 0 ? call.input : std::exchange(parts.back().output, {});
    if (first > 0 && options.dropout > 0) input = at::dropout(input, options.dropout, /*train=*/true);
    RnnCall part = part_of(call, first, std::min(at_once, options.layers - first), input);
    if (part.options.layers > 1 && options.dropout > 0) {
      c10::SymDimVector sizes(input.sym_sizes());
      sizes.back() = call.padded_hidden();
      sizes.insert(sizes.begin(), part.options.layers - 1);
      part.dropout_mask = input.new_empty_symint(sizes, at::kBool).bernoulli_(1 - options.dropout);
    }
    parts.push_back(options.has_weight_hr ? run_lstm_with_weight_hr(part) : run_rnn_kernels(part));
  }
  return joined(parts);
}

}  // namespace

RnnResults run_rnn_formula(const RnnCall& call, bool may_use_torchs_layer) {
  const auto guard = internals::without_autocast();  // which has been applied
  return with_stacked_states(call, [&](const RnnCall& own) {
    variable_list results = call_formula<variable_list>(
        "recurrence", own.input, own.hx, own.cx, own.parameters.vec(), own.lengths, own.resets,
        own.batch_sizes, own.dropout_mask, own.options.as_arguments(), may_use_torchs_layer);
    results.resize(3);
    return RnnResults{results[0], results[1], results[2]};
  });
}

RnnResults run_rnn_layers(const RnnCall& call) {
  const auto& [input, hx, cx, parameters, lengths, resets, batch_sizes, dropout_mask, batch, options] = call;
  if (!suits_kernels(input, hx, cx, parameters) ||
      (options.is_cell_module && needs_torchs_matmul(input.scalar_type()))) {
    // On a GPU torch's layer is cuDNN's, which would copy weights that are not in one buffer, and warn.
    return run_rnn_formula(call, (input.is_cpu() || is_tracing()) && internals::is_real(input) &&
                                     !is_opaque(hx, cx, parameters) &&
                                     !is_transformed(input, hx, cx, parameters));
  }
  if (options.layers == 1 && !options.has_weight_hr) return run_rnn_kernels(call);
  return with_stacked_states(call, run_in_parts);
}

}  // namespace paddle_ops::binding
