// The public GRU operators: each checks its own conventions and restates them as one layer.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/cat.h>

#include <numeric>

#include "binding/context.h"
#include "binding/dispatch.h"
#include "binding/gru_layer.h"

namespace paddle_ops::binding {
namespace {

// An operator, so that a compiled graph checks the values each time it runs. With `add_up` the lengths must
// total `limit`, and otherwise none may exceed it.
Tensor check_lengths_kernel(const Tensor& lengths, c10::SymInt limit, bool add_up) {
  Tensor checked = lengths.clone(at::MemoryFormat::Contiguous);
  if (lengths.is_meta()) return checked;
  const at::IntArrayRef values(checked.const_data_ptr<int64_t>(), checked.numel());
  for (int64_t length : values) {
    TORCH_CHECK_VALUE(length >= 0 && length <= limit, "gru: lengths must be in [0, ", limit, "], but one is ",
                      length);
  }
  const int64_t total = std::accumulate(values.begin(), values.end(), int64_t(0));
  TORCH_CHECK_VALUE(!add_up || total == limit, "dynamic_gru: lengths must add up to the input's ", limit,
                    " rows, but add up to ", total);
  return checked;
}

using CheckLengths = Primitive<check_lengths_kernel>;

Tensor lengths_on_device(const Checks& check, const Tensor& lengths, const Tensor& input,
                         const c10::SymInt& limit, bool add_up) {
  TORCH_CHECK(at::isIntegralType(lengths.scalar_type(), /*includeBool=*/false), check.op,
              ": lengths must have an integer dtype, but has ", lengths.scalar_type());
  if (!lengths.is_cpu()) {
    check.dense_on_device("lengths", lengths, input);
    return binding::cast(lengths, at::kLong);
  }
  // A trace or an ONNX graph must hold none of our operators.
  if (is_tracing() || is_foreign_subclass(lengths)) return lengths.to(input.device(), at::kLong);
  const Tensor checked = CheckLengths::call(lengths.to(at::kLong), limit, add_up);
  // Each replay of a CUDA graph copies again, from memory that must be pinned and outlive it: the caller's.
  const bool replays = !at::isTensorSubclassLike(lengths) && is_capturing(input.device());
  return binding::cast((replays ? lengths : checked).to(input.device(), /*non_blocking=*/true), at::kLong);
}

GruOptions with_activations(const Checks& check, GruOptions options, std::string_view activation,
                            std::string_view gate_activation) {
  options.activation = int64_t(check.activation("activation", activation, Activation::Tanh));
  options.gate_activation = int64_t(check.activation("gate_activation", gate_activation, Activation::Tanh));
  return options;
}

// `hx` comes as [D, B, H] if `stacked`, and otherwise as [B, H]; the final state leaves in the same shape.
TensorPair run_padded(const Checks& check, Tensor input, MaybeTensor hx, bool stacked,
                      variable_list parameters, MaybeTensor lengths, const MaybeTensor& resets,
                      GruOptions options) {
  // Rounding a layer's state to bfloat16 between calls would add up over a stream of them. A cell's state is
  // its output too, and has the dtype that torch gives it.
  const bool is_cell = options.matmul_precision;
  options.wide_states = !is_cell && autocast_dtype(input) == at::kBFloat16;
  const Casts casts = is_cell ? Casts::Cached : Casts::Fresh;
  input = autocast_down(input, casts);
  if (present(hx) && autocast_dtype(*hx)) hx = hx->to(options.state_dtype(input));
  for (Tensor& parameter : parameters) parameter = autocast_down(parameter, casts);
  check.dense_floating("input", input);
  check.rank("input", input, 3);
  check.rank("weight_hh", parameters[1], 2);
  const c10::SymInt hidden = parameters[1].sym_size(1), gates = hidden * options.cell().shape().gates;
  const c10::SymInt steps = input.sym_size(options.batch_first ? 1 : 0),
                    batch = input.sym_size(options.batch_first ? 0 : 1);
  TORCH_CHECK(hidden > 0, check.op, ": weight_hh must have at least one unit, but has shape ",
              parameters[1].sym_sizes());

  for (int d = 0; d < options.directions; ++d) {
    const rnn::Parameters<Tensor> own = options.parameters_of(parameters, d);
    check.operand("weight_hh", own.weight_hh, input, {gates, hidden});
    check.features("weight_ih", own.weight_ih, input);
    check.operand("weight_ih", own.weight_ih, input, {gates, input.sym_size(2)});
    if (options.has_bias_ih) check.operand("bias_ih", own.bias_ih, input, {gates});
    if (options.has_bias_hh) check.operand("bias_hh", own.bias_hh, input, {gates});
  }
  if (present(hx)) {
    const c10::SymInt sizes[] = {options.directions, batch, hidden};
    check.dense_on_device("hx", *hx, input);
    check.dtype("hx", *hx, options.state_dtype(input));
    check.shape("hx", *hx, c10::SymIntArrayRef(sizes).slice(stacked ? 0 : 1));
    if (!stacked) hx = hx->unsqueeze(0);
  }
  if (present(resets)) {
    check.dense_on_device("resets", *resets, input);
    check.dtype("resets", *resets, at::kBool);
    check.shape("resets", *resets, input.sym_sizes().slice(0, 2));
  }
  if (present(lengths)) {
    check.shape("lengths", *lengths, {batch});
    lengths = lengths_on_device(check, *lengths, input, steps, false);
  }
  const auto [output, final_state] = run_gru_layer(input, hx, parameters, lengths, resets, options);
  if (stacked) return {output, final_state};
  // A view could not be detached in place.
  return {output,
          is_tracing() ? final_state.select(0, 0) : internals::untracked_view(final_state, {batch, hidden})};
}

variable_list list_parameters(const Tensor& weight_ih, const Tensor& weight_hh, const MaybeTensor& bias_ih,
                              const MaybeTensor& bias_hh) {
  variable_list parameters{weight_ih, weight_hh};
  if (present(bias_ih)) parameters.push_back(*bias_ih);
  if (present(bias_hh)) parameters.push_back(*bias_hh);
  return parameters;
}

// Paddle's weight is labelled [D, 3D], but holds a [D, 2D] matrix and then a [D, D] one.
Tensor to_torch_layout(const Tensor& weight) {
  const c10::SymInt size = weight.sym_size(0);
  const Tensor blocks = weight.reshape_symint({3, size, size});
  return at::cat({blocks.narrow(0, 0, 2).reshape_symint({size, size * 2}).t(), blocks.select(0, 2).t()});
}

}  // namespace

TensorPair gru(const Tensor& input, const MaybeTensor& hx, const Tensor& weight_ih, const Tensor& weight_hh,
               const MaybeTensor& bias_ih, const MaybeTensor& bias_hh, const MaybeTensor& lengths,
               const MaybeTensor& resets, bool reverse, bool batch_first, bool reset_after,
               std::string_view activation, std::string_view gate_activation) {
  const Checks check{"gru"};
  const GruOptions options{1, present(bias_ih), present(bias_hh), reverse, batch_first, reset_after};
  return run_padded(check, input, hx, false, list_parameters(weight_ih, weight_hh, bias_ih, bias_hh), lengths,
                    resets, with_activations(check, options, activation, gate_activation));
}

TensorPair gru_layer(const Tensor& input, const MaybeTensor& hx, at::TensorList parameters, bool has_biases,
                     const MaybeTensor& lengths, const MaybeTensor& resets, bool batch_first,
                     bool reset_after, std::string_view activation, std::string_view gate_activation) {
  const Checks check{"GRU"};
  const int64_t each = has_biases ? 4 : 2, count = parameters.size();
  TORCH_CHECK(count == each || count == 2 * each, "GRU: parameters must hold ", each,
              " tensors for each of one or two directions, but holds ", count);
  const GruOptions options{count / each, has_biases, has_biases, false, batch_first, reset_after};
  return run_padded(check, input, hx, true, parameters.vec(), lengths, resets,
                    with_activations(check, options, activation, gate_activation));
}

Tensor gru_cell(const Tensor& input, const MaybeTensor& hx, const Tensor& weight_ih, const Tensor& weight_hh,
                const MaybeTensor& bias_ih, const MaybeTensor& bias_hh) {
  const Checks check{"GRUCell"};
  check.rank("input", input, 2);
  const GruOptions options{
      .has_bias_ih = present(bias_ih), .has_bias_hh = present(bias_hh), .matmul_precision = true};
  return std::get<1>(run_padded(check, input.unsqueeze(0), hx, false,
                                list_parameters(weight_ih, weight_hh, bias_ih, bias_hh), {}, {}, options));
}

Tensor dynamic_gru(const Tensor& given_input, const Tensor& lengths, const Tensor& given_weight,
                   const MaybeTensor& given_bias, const MaybeTensor& given_h0, bool is_reverse,
                   bool origin_mode, std::string_view activation, std::string_view gate_activation) {
  const Checks check{"dynamic_gru"};
  const Tensor input = autocast_down(given_input, Casts::Fresh),
               weight = autocast_down(given_weight, Casts::Fresh);
  MaybeTensor bias = autocast_down(given_bias, Casts::Fresh), h0 = autocast_down(given_h0, Casts::Fresh);
  check.dense_floating("input", input);
  check.rank("input", input, 2);
  check.rank("weight", weight, 2);
  check.rank("lengths", lengths, 1);
  const c10::SymInt size = weight.sym_size(0), rows = input.sym_size(0);
  TORCH_CHECK(size > 0, "dynamic_gru: weight must have at least one unit, but has shape ",
              weight.sym_sizes());
  const c10::SymInt gates = size * rnn::gru_shape(false).gates;
  check.operand("weight", weight, input, {size, gates});
  check.shape("input", input, {rows, gates});
  if (present(bias)) {
    if (bias->dim() == 2 && bias->sym_size(0) == 1) bias = bias->squeeze(0);
    check.operand("bias", *bias, input, {gates});
  }
  if (present(h0)) {
    check.operand("h0", *h0, input, {lengths.sym_size(0), size});
    h0 = h0->unsqueeze(0);
  }
  GruOptions options{.has_bias_ih = present(bias),
                     .reverse = is_reverse,
                     .reset_after = false,
                     .is_dynamic_gru = true,
                     .update_keeps_state = origin_mode};
  options = with_activations(check, options, activation, gate_activation);
  const Tensor device_lengths = lengths_on_device(check, lengths, input, rows, true);
  // A traced or captured graph must not keep one call's lengths.
  const bool readable = lengths.is_cpu() && !at::isTensorSubclassLike(lengths) && !is_tracing() &&
                        !is_capturing(input.device());
  if (readable && lengths.numel() > 0) options.longest = lengths.max().item<int64_t>();

  variable_list parameters{to_torch_layout(weight)};
  if (present(bias)) parameters.push_back(*bias);
  return std::get<0>(run_gru_layer(input, h0, parameters, device_lengths, {}, options));
}

TORCH_LIBRARY_FRAGMENT(paddle_ops, library) {
  define_public<gru>(library, "gru",
                     "(Tensor input, Tensor? hx, Tensor weight_ih, Tensor weight_hh, Tensor? bias_ih=None, "
                     "Tensor? bias_hh=None, Tensor? lengths=None, Tensor? resets=None, bool reverse=False, "
                     "bool batch_first=False, bool reset_after=True, str activation='tanh', "
                     "str gate_activation='sigmoid') -> (Tensor, Tensor)");
  define_public<gru_layer>(
      library, "_gru_layer",
      "(Tensor input, Tensor? hx, Tensor[] parameters, bool has_biases, Tensor? lengths, "
      "Tensor? resets, bool batch_first, bool reset_after, str activation, "
      "str gate_activation) -> (Tensor, Tensor)");
  define_public<gru_cell>(library, "_gru_cell",
                          "(Tensor input, Tensor? hx, Tensor weight_ih, Tensor weight_hh, Tensor? bias_ih, "
                          "Tensor? bias_hh) -> Tensor");
  define_public<dynamic_gru>(
      library, "dynamic_gru",
      "(Tensor input, Tensor lengths, Tensor weight, Tensor? bias=None, Tensor? h0=None, "
      "bool is_reverse=False, bool origin_mode=False, str activation='tanh', "
      "str gate_activation='sigmoid') -> Tensor");
  CheckLengths::define(library, "_check_lengths", "(Tensor lengths, SymInt limit, bool add_up) -> Tensor",
                       nullptr, c10::DispatchKey::CPU);
}

}  // namespace paddle_ops::binding
