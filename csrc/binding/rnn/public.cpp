// The public recurrent operators: each checks its own conventions and restates them as an RnnCall.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/rnn_tanh_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/zeros.h>

#include <future>
#include <map>
#include <numeric>

#include "binding/common/context.h"
#include "binding/common/operators.h"
#include "binding/rnn/call.h"

namespace paddle_ops::binding {
namespace {

// This check is an operator, so that a compiled graph checks the values each time it runs. With `add_up` the
// lengths must total `limit`, and otherwise none may exceed it.
Tensor check_lengths_kernel(const Tensor& lengths, c10::SymInt limit, bool add_up) {
  Tensor checked = lengths.clone(at::MemoryFormat::Contiguous);
  if (lengths.is_meta()) return checked;
  const at::IntArrayRef values(checked.const_data_ptr<int64_t>(), checked.numel());
  for (int64_t length : values) {
    TORCH_CHECK_VALUE(length >= 0 && length <= limit, "lengths must be in [0, ", limit, "], but one is ",
                      length);
  }
  const int64_t total = std::accumulate(values.begin(), values.end(), int64_t(0));
  TORCH_CHECK_VALUE(!add_up || total == limit, "dynamic_gru: lengths must add up to the input's ", limit,
                    " rows, but add up to ", total);
  return checked;
}

using CheckLengths = PrivateOperator<check_lengths_kernel>;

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
  const bool replays =
      internals::is_real(lengths) && !at::isTensorSubclassLike(lengths) && is_capturing(input.device());
  return binding::cast((replays ? lengths : checked).to(input.device(), /*non_blocking=*/true), at::kLong);
}

RnnOptions with_activations(const Checks& check, RnnOptions options, std::string_view activation,
                            std::string_view gate_activation) {
  options.activation = check.activation("activation", activation, Activation::Tanh);
  options.gate_activation = check.activation("gate_activation", gate_activation, Activation::Tanh);
  return options;
}

// `mode` is as in torch.nn.RNNBase.
RnnOptions with_mode(RnnOptions options, std::string_view mode) {
  if (mode == "GRU") return options;
  TORCH_CHECK_VALUE(mode == "LSTM" || mode == "RNN_TANH" || mode == "RNN_RELU",
                    "mode must be GRU, LSTM, RNN_TANH or RNN_RELU, but is '", mode, "'");
  options.cell = mode == "LSTM" ? rnn::CellKind::Lstm : rnn::CellKind::Plain;
  options.activation = mode == "RNN_RELU" ? Activation::Relu : Activation::Tanh;
  return options;
}

// The dtype in which torch's own layers run under autocast. It depends on torch's version and on whether
// cuDNN takes the input, so a tiny layer is asked, on a thread that no tracer or mode of the caller's can
// see.
at::ScalarType torchs_autocast_dtype(const Tensor& input, at::ScalarType autocast) {
  if (!input.is_cuda() || !at::hasCUDA()) return autocast;
  static std::mutex mutex;
  static std::map<std::tuple<at::ScalarType, at::ScalarType, bool>, at::ScalarType> known;
  const std::tuple key(input.scalar_type(), autocast, at::globalContext().userEnabledCuDNN());
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(key); found != known.end()) return found->second;
  const auto ask = [options = at::dtype(input.scalar_type()).device(input.device()), autocast] {
    at::autocast::set_autocast_enabled(at::kCUDA, true);
    at::autocast::set_autocast_dtype(at::kCUDA, autocast);
    const Tensor zero = at::zeros({1, 1, 1}, options);
    return std::get<0>(at::compositeimplicitautograd::rnn_tanh(zero, zero,
                                                               at::zeros({2, 1, 1}, options).unbind(), false,
                                                               1, 0, false, false, false))
        .scalar_type();
  };
  return known[key] = std::async(std::launch::async, ask).get();
}

// torch casts a layer's parameters anew at each call, and so sees a change within an autocast block.
Tensor autocast_to(at::ScalarType dtype, const Tensor& tensor) {
  return autocast_dtype(tensor) ? tensor.to(dtype) : tensor;
}

void apply_autocast(RnnCall& call, variable_list& parameters, bool torch_dtypes) {
  auto dtype = autocast_dtype(call.input);
  if (!dtype) return;
  if (torch_dtypes) dtype = torchs_autocast_dtype(call.input, *dtype);
  RnnOptions& options = call.options;
  // Rounding a layer's state to bfloat16 between calls would add up over a stream of them. A cell's state is
  // its output too, and has the dtype that torch gives it.
  options.wide_states = !options.is_cell_module && !torch_dtypes && dtype == at::kBFloat16;
  call.input = call.input.to(*dtype);
  for (Tensor& parameter : parameters)
    parameter = options.is_cell_module ? autocast_down(parameter) : autocast_to(*dtype, parameter);
  for (MaybeTensor* state : {&call.hx, &call.cx}) {
    if (present(*state)) *state = autocast_to(options.state_dtype(call.input), **state);
  }
}

void check_parameters(const Checks& check, const RnnCall& call) {
  const RnnOptions& options = call.options;
  const Tensor& input = call.input;
  check.rank("weight_hh", call.parameters[1], 2);
  if (options.has_weight_hr) check.rank("weight_hr", options.weight_hr_of(call.parameters, 0), 2);
  const c10::SymInt width = call.hidden(), units = call.units(), gates = units * options.gates();
  TORCH_CHECK(units > 0 && width > 0, check.op, ": weight_hh must have at least one unit, but has shape ",
              call.parameters[1].sym_sizes());
  // torch's layers raise a ValueError for an input of another dtype than theirs.
  TORCH_CHECK_VALUE(options.flat_states || input.dtype() == call.parameters[0].dtype(), check.op,
                    ": input must have dtype ", call.parameters[0].scalar_type(),
                    ", as weight_ih does, but has ", input.scalar_type());
  check.dense_floating("input", input);
  for (int i = 0; i < options.recurrences(); ++i) {
    const rnn::Parameters<Tensor> own = options.parameters_of(call.parameters, i);
    const bool is_first_layer = i < options.directions;
    check.operand("weight_hh", own.weight_hh, input, {gates, width});
    if (is_first_layer) check.features("weight_ih", own.weight_ih, input);
    check.operand("weight_ih", own.weight_ih, input,
                  {gates, is_first_layer ? input.sym_size(-1) : width * options.directions});
    if (options.has_bias_ih) check.operand("bias_ih", own.bias_ih, input, {gates});
    if (options.has_bias_hh) check.operand("bias_hh", own.bias_hh, input, {gates});
    if (options.has_weight_hr)
      check.operand("weight_hr", options.weight_hr_of(call.parameters, i), input, {width, units});
  }
}

// Applies autocast to a call as the user made it, checks it, and runs it.
RnnResults run_checked(const Checks& check, RnnCall call, variable_list parameters,
                       bool torch_dtypes = false) {
  apply_autocast(call, parameters, torch_dtypes);
  call.parameters = parameters;
  const RnnOptions& options = call.options;
  const Tensor& input = call.input;
  const bool is_packed = present(call.batch_sizes);
  check.dense("input", input);
  check.rank("input", input, is_packed ? 2 : 3);
  check_parameters(check, call);
  if (!is_packed) call.batch = input.sym_size(options.batch_first ? 0 : 1);

  const auto check_state = [&](const char* name, const MaybeTensor& state, const c10::SymInt& width) {
    if (!present(state)) return;
    check.dense_on_device(name, *state, input);
    check.dtype(name, *state, options.state_dtype(input));
    check.shape(name, *state, call.state_sizes(width));
  };
  TORCH_CHECK(present(call.cx) == (options.is_lstm() && present(call.hx)), check.op,
              ": an LSTM takes both states or neither, and the other cells one");
  check_state("hx", call.hx, call.hidden());
  check_state("cx", call.cx, call.units());
  if (present(call.resets)) {
    check.dense_on_device("resets", *call.resets, input);
    // Agents hold their `done` flags as floats.
    if (call.resets->is_floating_point()) call.resets = call.resets->ne(0);
    check.dtype("resets", *call.resets, at::kBool);
    check.shape("resets", *call.resets, input.sym_sizes().slice(0, 2));
  }
  if (present(call.lengths)) {
    check.shape("lengths", *call.lengths, {call.batch});
    call.lengths =
        lengths_on_device(check, *call.lengths, input, input.sym_size(options.batch_first ? 1 : 0), false);
  }
  return run_rnn_layers(call);
}

variable_list list_parameters(const Tensor& weight_ih, const Tensor& weight_hh, const MaybeTensor& bias_ih,
                              const MaybeTensor& bias_hh, const MaybeTensor& weight_hr = {}) {
  variable_list parameters;
  parameters.reserve(5);
  parameters.push_back(weight_ih), parameters.push_back(weight_hh);
  for (const MaybeTensor* parameter : {&bias_ih, &bias_hh, &weight_hr}) {
    if (present(*parameter)) parameters.push_back(**parameter);
  }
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
  const RnnOptions options = with_activations(check,
                                              {.has_bias_ih = present(bias_ih),
                                               .has_bias_hh = present(bias_hh),
                                               .reverse = reverse,
                                               .batch_first = batch_first,
                                               .reset_after = reset_after,
                                               .flat_states = true},
                                              activation, gate_activation);
  const RnnResults results =
      run_checked(check, {.input = input, .hx = hx, .lengths = lengths, .resets = resets, .options = options},
                  list_parameters(weight_ih, weight_hh, bias_ih, bias_hh));
  return {results.output, results.h_n};
}

TensorTriple lstm(const Tensor& input, const MaybeTensor& hx, const MaybeTensor& cx, const Tensor& weight_ih,
                  const Tensor& weight_hh, const MaybeTensor& bias_ih, const MaybeTensor& bias_hh,
                  const MaybeTensor& weight_hr, const MaybeTensor& lengths, const MaybeTensor& resets,
                  bool reverse, bool batch_first) {
  const RnnOptions options{.cell = rnn::CellKind::Lstm,
                           .has_bias_ih = present(bias_ih),
                           .has_bias_hh = present(bias_hh),
                           .has_weight_hr = present(weight_hr),
                           .reverse = reverse,
                           .batch_first = batch_first,
                           .flat_states = true};
  const auto [output, h_n, c_n] = run_checked(
      {"lstm"},
      {.input = input, .hx = hx, .cx = cx, .lengths = lengths, .resets = resets, .options = options},
      list_parameters(weight_ih, weight_hh, bias_ih, bias_hh, weight_hr));
  return {output, h_n, c_n};
}

variable_list rnn_layers(std::string_view mode, const Tensor& input, const MaybeTensor& hx,
                         const MaybeTensor& cx, at::TensorList parameters, const MaybeTensor& lengths,
                         const MaybeTensor& resets, const MaybeTensor& batch_sizes, c10::SymInt batch,
                         bool has_biases, int64_t layers, double dropout, bool bidirectional,
                         bool batch_first, bool reset_after, std::string_view activation,
                         std::string_view gate_activation, bool torch_dtypes) {
  RnnOptions options{.layers = layers,
                     .directions = 1 + bidirectional,
                     .has_bias_ih = has_biases,
                     .has_bias_hh = has_biases,
                     .batch_first = batch_first && !present(batch_sizes),
                     .dropout = dropout,
                     .reset_after = reset_after};
  options = with_mode(with_activations({"GRU"}, options, activation, gate_activation), mode);
  const Checks check{options.name()};
  TORCH_CHECK_VALUE(dropout >= 0 && dropout <= 1, check.op, ": dropout must be in [0, 1], but is ", dropout);
  TORCH_CHECK_VALUE(!present(batch_sizes) || (!present(lengths) && !present(resets)), check.op,
                    ": lengths and resets need a padded input, but input is a PackedSequence");
  const int64_t count = parameters.size(), each = options.parameters_each();
  options.has_weight_hr = options.is_lstm() && count == options.recurrences() * (each + 1);
  TORCH_CHECK(layers > 0 && count == options.recurrences() * options.parameters_each(), check.op,
              ": parameters must hold ", each, " tensors for each layer and direction, but holds ", count);

  auto [output, h_n, c_n] =
      run_checked(check, {input, hx, cx, {}, lengths, resets, batch_sizes, {}, batch, options},
                  parameters.vec(), torch_dtypes);
  // A braced list would copy each tensor twice.
  variable_list results(options.is_lstm() ? 3 : 2);
  results[0] = std::move(output), results[1] = std::move(h_n);
  if (options.is_lstm()) results[2] = std::move(c_n);
  return results;
}

variable_list rnn_cell(std::string_view mode, const Tensor& input, const MaybeTensor& hx,
                       const MaybeTensor& cx, const Tensor& weight_ih, const Tensor& weight_hh,
                       const MaybeTensor& bias_ih, const MaybeTensor& bias_hh) {
  const RnnOptions options = with_mode({.has_bias_ih = present(bias_ih),
                                        .has_bias_hh = present(bias_hh),
                                        .is_cell_module = true,
                                        .flat_states = true},
                                       mode);
  const Checks check{std::array{"GRUCell", "LSTMCell", "RNNCell"}[int(options.cell)]};
  check.rank("input", input, 2);
  const auto as_one_step = [&] {
    // A view that autograd need not know of takes half the time.
    std::optional<at::AutoDispatchBelowADInplaceOrView> guard;
    if (!at::GradMode::is_enabled() && suits_kernels(input)) guard.emplace();
    return input.unsqueeze(0);
  };
  const RnnResults results =
      run_checked(check, {.input = as_one_step(), .hx = hx, .cx = cx, .options = options},
                  list_parameters(weight_ih, weight_hh, bias_ih, bias_hh));
  if (options.is_lstm()) return {results.h_n, results.c_n};
  return {results.h_n};
}

Tensor dynamic_gru(const Tensor& given_input, const Tensor& lengths, const Tensor& given_weight,
                   const MaybeTensor& given_bias, const MaybeTensor& given_h0, bool is_reverse,
                   bool origin_mode, std::string_view activation, std::string_view gate_activation) {
  const Checks check{"dynamic_gru"};
  const auto cast = [](const Tensor& tensor) {
    return autocast_to(autocast_dtype(tensor).value_or(at::kFloat), tensor);
  };
  const Tensor input = cast(given_input), weight = cast(given_weight);
  MaybeTensor bias = present(given_bias) ? maybe(cast(*given_bias)) : std::nullopt,
              h0 = present(given_h0) ? maybe(cast(*given_h0)) : std::nullopt;
  check.dense_floating("input", input);
  check.rank("input", input, 2);
  check.rank("weight", weight, 2);
  check.rank("lengths", lengths, 1);
  const c10::SymInt size = weight.sym_size(0), rows = input.sym_size(0);
  TORCH_CHECK(size > 0, "dynamic_gru: weight must have at least one unit, but has shape ",
              weight.sym_sizes());
  const c10::SymInt gates = size * rnn::shape_of(rnn::CellKind::Gru).gates;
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
  RnnOptions options{.has_bias_ih = present(bias),
                     .reverse = is_reverse,
                     .reset_after = false,
                     .update_keeps_state = origin_mode,
                     .is_dynamic_gru = true};
  options = with_activations(check, options, activation, gate_activation);
  const Tensor device_lengths = lengths_on_device(check, lengths, input, rows, true);
  if (is_readable_on_host(lengths, input.device()) && lengths.numel() > 0)
    options.longest = lengths.max().item<int64_t>();

  variable_list parameters{to_torch_layout(weight)};
  if (present(bias)) parameters.push_back(*bias);
  const RnnCall call{input, h0, {}, parameters, device_lengths, {}, {}, {}, lengths.sym_size(0), options};
  return run_rnn_layers(call).output;
}

TORCH_LIBRARY_FRAGMENT(paddle_ops, library) {
  define_public<gru>(library, "gru",
                     "(Tensor input, Tensor? hx, Tensor weight_ih, Tensor weight_hh, Tensor? bias_ih=None, "
                     "Tensor? bias_hh=None, Tensor? lengths=None, Tensor? resets=None, bool reverse=False, "
                     "bool batch_first=False, bool reset_after=True, str activation='tanh', "
                     "str gate_activation='sigmoid') -> (Tensor, Tensor)");
  define_public<lstm>(
      library, "lstm",
      "(Tensor input, Tensor? hx, Tensor? cx, Tensor weight_ih, Tensor weight_hh, "
      "Tensor? bias_ih=None, Tensor? bias_hh=None, Tensor? weight_hr=None, Tensor? lengths=None, "
      "Tensor? resets=None, bool reverse=False, bool batch_first=False) -> (Tensor, Tensor, Tensor)");
  define_public<rnn_layers>(
      library, "_rnn_layers",
      "(str mode, Tensor input, Tensor? hx, Tensor? cx, Tensor[] parameters, Tensor? lengths, "
      "Tensor? resets, Tensor? batch_sizes, SymInt batch, bool has_biases, int layers, float dropout, "
      "bool bidirectional, bool batch_first, bool reset_after, str activation, str gate_activation, "
      "bool torch_dtypes=False) -> Tensor[]");
  define_public<rnn_cell>(
      library, "_rnn_cell",
      "(str mode, Tensor input, Tensor? hx, Tensor? cx, Tensor weight_ih, Tensor weight_hh, Tensor? bias_ih, "
      "Tensor? bias_hh) -> Tensor[]");
  define_public<dynamic_gru>(
      library, "dynamic_gru",
      "(Tensor input, Tensor lengths, Tensor weight, Tensor? bias=None, Tensor? h0=None, "
      "bool is_reverse=False, bool origin_mode=False, str activation='tanh', "
      "str gate_activation='sigmoid') -> Tensor");
  CheckLengths::define(library, "_check_lengths", "(Tensor lengths, SymInt limit, bool add_up) -> Tensor",
                       nullptr, c10::DispatchKey::CPU);
}

}  // namespace paddle_ops::binding
