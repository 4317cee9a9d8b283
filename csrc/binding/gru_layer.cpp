#include "binding/gru_layer.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/gru.h>

#include <cstring>

#include "binding/context.h"
#include "binding/dispatch.h"

namespace paddle_ops::binding {
namespace {

at::IntArrayRef as_integers(const GruOptions& options) {
  return {reinterpret_cast<const int64_t*>(&options), sizeof(options) / sizeof(int64_t)};
}

// Options that a shorter, older list lacks keep their defaults.
GruOptions from_integers(at::IntArrayRef integers, at::TensorList parameters) {
  GruOptions options;
  std::memcpy(static_cast<void*>(&options), integers.data(),
              std::min(sizeof(options), integers.size() * sizeof(int64_t)));
  TORCH_CHECK(options.directions >= 1 && options.directions <= rnn::kMaxDirections &&
                  int64_t(parameters.size()) == options.directions * options.parameters_per_direction(),
              "gru: ", parameters.size(), " parameters do not fit the options ", integers);
  return options;
}

// Of one row and direction.
c10::SymInt saved_gates_width(const Tensor& input, const c10::SymInt& hidden, const GruOptions& options) {
  const int multiple = rnn::size_multiple(dtype_of(input));
  return (hidden + (multiple - 1)) / multiple * multiple * options.cell().shape().slots;
}

c10::SymDimVector state_sizes(const Tensor& input, at::TensorList parameters, const MaybeTensor& lengths,
                              const GruOptions& options) {
  const c10::SymInt batch =
      options.is_end_to_end() ? lengths->sym_size(0) : input.sym_size(options.batch_first ? 0 : 1);
  return {options.directions, batch, parameters[options.is_projected() ? 0 : 1].sym_size(1)};
}

// Describes a layer to the kernels, and keeps alive the copies that this takes.
class LayerView {
 public:
  LayerView(const Checks& check, const Tensor& input, const MaybeTensor& hx, at::TensorList parameters,
            const MaybeTensor& lengths, const MaybeTensor& resets, const GruOptions& options)
      : check_(check), input_(input), options_(options) {
    const at::ScalarType dtype = input.scalar_type();
    TORCH_CHECK(!options.wide_states || dtype == at::kBFloat16, check.op,
                ": input must have dtype BFloat16, but has ", dtype);
    const int64_t hidden = parameters[options.is_projected() ? 0 : 1].size(1),
                  gates = options.cell().shape().gates * hidden;
    layer = {
        .dtype = dtype_of(input),
        .allow_tf32 = options.matmul_precision ? matmul_allows_tf32() : rnn_allows_tf32(),
        .cell = options.cell(),
        .sequences = options.is_end_to_end() ? end_to_end(input, *lengths, options) : padded(input, options),
        .input_size = input.size(-1),
        .hidden = c10::checked_convert<int>(hidden, "the hidden size"),
        .directions = int(options.directions),
        .reverse = bool(options.reverse),
        .projected = options.is_projected(),
        .wide_states = bool(options.wide_states)};
    rnn::Sequences& all = layer.sequences;
    layer.input = keep("input", input, dtype, all.rows * (layer.projected ? gates : layer.input_size));
    layer.initial_state = keep_states("hx", hx);
    layer.initial_operand =
        options.wide_states && present(hx) ? keep(binding::cast(*hx, dtype)) : layer.initial_state;
    all.lengths = static_cast<const int64_t*>(keep("lengths", lengths, at::kLong, all.batch));
    if (present(resets))
      all.resets =
          static_cast<const int32_t*>(keep("resets", binding::cast(*resets, at::kInt), at::kInt, all.rows));
    for (int d = 0; d < layer.directions; ++d) {
      const rnn::Parameters<Tensor> own = options.parameters_of(parameters, d);
      layer.parameters[d] = {keep("weight_ih", own.weight_ih, dtype, gates * layer.input_size),
                             keep("weight_hh", own.weight_hh, dtype, gates * hidden),
                             keep("bias_ih", own.bias_ih, dtype, gates),
                             keep("bias_hh", own.bias_hh, dtype, gates)};
    }
  }

  // [D, batch, H]
  const void* keep_states(const char* name, const MaybeTensor& tensor) {
    return keep(name, tensor, options_.state_dtype(input_),
                layer.directions * layer.sequences.batch * layer.hidden);
  }

  // [rows, D, width]
  const void* keep_rows(const char* name, const MaybeTensor& tensor, int64_t width) {
    return keep(name, tensor, input_.scalar_type(), layer.sequences.rows * layer.directions * width);
  }

  rnn::Layer layer;

 private:
  const void* keep(const MaybeTensor& tensor) { return data(kept_.emplace_back(packed(tensor))); }

  const void* keep(const char* name, const MaybeTensor& tensor, at::ScalarType dtype, int64_t count) {
    check_.holds(name, tensor, input_, dtype, count);
    return keep(tensor);
  }

  static int checked_steps(int64_t steps) { return c10::checked_convert<int>(steps, "the number of steps"); }

  static rnn::Sequences padded(const Tensor& input, const GruOptions& options) {
    const int64_t steps = input.size(options.batch_first ? 1 : 0),
                  batch = input.size(options.batch_first ? 0 : 1);
    return {checked_steps(steps), batch, steps * batch, options.batch_first ? 1 : batch,
            options.batch_first ? steps : 1};
  }

  rnn::Sequences end_to_end(const Tensor& input, const Tensor& lengths, const GruOptions& options) {
    const int64_t rows = input.size(0);
    const Tensor valid = lengths.clamp(0, rows);
    return {.steps = checked_steps(options.longest < 0 ? rows : options.longest),
            .batch = lengths.size(0),
            .rows = rows,
            .step_rows = 1,
            .starts = static_cast<const int64_t*>(keep(valid.cumsum(0).sub_(valid)))};
  }

  Checks check_;
  Tensor input_;
  const GruOptions& options_;
  c10::SmallVector<Tensor, 16> kept_;
};

// Returns the output, the final state, and the gates if they are to be kept.
TensorTriple gru_forward_kernel(const Tensor& input, const MaybeTensor& hx, at::TensorList parameters,
                                const MaybeTensor& lengths, const MaybeTensor& resets,
                                at::IntArrayRef integers, bool keep) {
  const GruOptions options = from_integers(integers, parameters);
  const c10::SymDimVector state = state_sizes(input, parameters, lengths, options);
  const auto for_each_row = [&](bool wanted, const c10::SymInt& width) {
    c10::SymDimVector sizes(input.sym_sizes());
    sizes.back() = width * options.directions;
    return allocate_if(wanted, input, sizes, input.scalar_type());
  };
  Tensor output = for_each_row(true, state[2]),
         gates = for_each_row(keep, saved_gates_width(input, state[2], options));
  Tensor final_state = allocate(input, state, options.state_dtype(input));
  on_gpu(input, [&](Context& context) {
    const LayerView view({"gru"}, input, hx, parameters, lengths, resets, options);
    kernels().rnn_forward(context,
                          {view.layer, mutable_data(output), mutable_data(final_state), mutable_data(gates)});
  });
  return {output, final_state, gates};
}

// The padding may hold NaN, which its zero gradients would not keep out of a sum over rows.
Tensor without_padding(const Tensor& input, const Tensor& lengths, bool batch_first) {
  const Tensor past = at::arange(input.size(batch_first ? 1 : 0), lengths.options()).unsqueeze(1).ge(lengths);
  return input.masked_fill((batch_first ? past.t() : past).unsqueeze(2), 0);
}

// Bit i of `wanted` asks for the gradient of the i-th of input, hx and the parameters. Returns just those.
template <bool kOverwritesGates>
std::vector<Tensor> gru_backward_kernel(const MaybeTensor& grad_output, const MaybeTensor& grad_final_state,
                                        const Tensor& output, const Tensor& gates, const Tensor& input,
                                        const MaybeTensor& hx, at::TensorList parameters,
                                        const MaybeTensor& lengths, const MaybeTensor& resets,
                                        at::IntArrayRef integers, int64_t wanted) {
  static_assert(2 + rnn::kMaxDirections * sizeof(rnn::Parameters<Tensor>) / sizeof(Tensor) < 64,
                "a bit for each");
  const GruOptions options = from_integers(integers, parameters);
  std::vector<Tensor> grads;
  const auto add = [&](const Tensor& like) {
    grads.push_back(wanted >> grads.size() & 1 ? allocate(input, like.sym_sizes(), like.scalar_type())
                                               : Tensor());
  };
  add(input);
  add(hx.value_or(Tensor()));
  std::ranges::for_each(parameters, add);

  on_gpu(output, [&](Context& context) {
    const Checks check{"gru's backward pass"};
    check.dense_on_device("the output", output, input);
    const bool has_padding = present(lengths) && !options.is_end_to_end();
    LayerView view(check, has_padding ? without_padding(input, *lengths, options.batch_first) : input, hx,
                   parameters, lengths, resets, options);
    const int64_t hidden = view.layer.hidden;
    rnn::BackwardParams params{
        view.layer,
        view.keep_rows("the output", output, hidden),
        view.keep_rows("the saved gates", gates, saved_gates_width(input, hidden, options).expect_int()),
        view.keep_rows("grad_output", grad_output, hidden),
        view.keep_states("the gradient of h_n", grad_final_state),
        mutable_data(grads[0]),
        mutable_data(grads[1])};
    params.may_overwrite_gates = kOverwritesGates;
    for (int d = 0; d < options.directions; ++d) {
      const rnn::Parameters<Tensor> own = options.parameters_of(at::TensorList(grads).slice(2), d);
      params.grads[d] = {mutable_data(own.weight_ih), mutable_data(own.weight_hh), mutable_data(own.bias_ih),
                         mutable_data(own.bias_hh)};
    }
    // If memory runs out halfway, a second try must be refused: it would take gradients for gates.
    if (kOverwritesGates) internals::mark_overwritten(gates);
    kernels().rnn_backward(context, params);
  });
  std::erase_if(grads, [](const Tensor& grad) { return !grad.defined(); });
  return grads;
}

using GruForward = Primitive<gru_forward_kernel>;
using GruBackward = Primitive<gru_backward_kernel<false>>;

// Whether this backward pass is the last to read the gates, and no tracer needs to see it as an operator.
bool can_overwrite(const Tensor& gates, const variable_list& grads) {
  return !internals::backward_retains_graph() && !at::isTensorSubclassLike(gates) &&
         !at::areAnyTensorSubclassLike(grads);
}

variable_list gru_reference(const Tensor& input, const MaybeTensor& hx, at::TensorList parameters,
                            const MaybeTensor& lengths, const MaybeTensor& resets,
                            const GruOptions& options) {
  const std::string_view activation = name_of(Activation(options.activation));
  const std::string_view gate_activation = name_of(Activation(options.gate_activation));
  if (options.is_dynamic_gru) {
    const rnn::Parameters<Tensor> own = options.parameters_of(parameters, 0);
    const variable_list results =
        call_reference("dynamic_gru", {input, lengths, own.weight_hh, own.bias_ih,
                                       present(hx) ? hx->select(0, 0) : Tensor(), bool(options.reverse),
                                       bool(options.update_keeps_state), activation, gate_activation});
    return {results[0], results[1].unsqueeze(0)};
  }
  return call_reference("gru_layer",
                        {input, hx, parameters, bool(options.has_bias_ih), bool(options.has_bias_hh), lengths,
                         resets, bool(options.reverse), bool(options.batch_first), bool(options.reset_after),
                         activation, gate_activation, bool(options.wide_states)});
}

// On the CPU, torch's own layer takes half the reference's time.
bool suits_torch(const Tensor& input, const MaybeTensor& hx, at::TensorList parameters,
                 const GruOptions& options) {
  return is_plain_cpu(input, hx, parameters) && !is_tracing() && input.numel() > 0 && options.reset_after &&
         options.cell().has_usual_activations() && !options.reverse && !options.wide_states &&
         options.has_bias_ih == options.has_bias_hh;
}

TensorPair gru_in_torch(const Tensor& input, const MaybeTensor& hx, at::TensorList parameters,
                        const GruOptions& options) {
  const Tensor state =
      present(hx) ? *hx : input.new_zeros_symint(state_sizes(input, parameters, {}, options));
  const auto [output, final_state] =
      at::gru(input, state, parameters, options.has_bias_ih, /*num_layers=*/1, /*dropout=*/0,
              /*train=*/false, options.directions == 2, options.batch_first);
  return {output.contiguous(), final_state};
}

struct GruPasses {
  static variable_list forward(AutogradContext* context, const Tensor& input, const MaybeTensor& hx,
                               at::TensorList parameters, const MaybeTensor& lengths,
                               const MaybeTensor& resets, at::IntArrayRef integers, Tensor* gates) {
    Tensor output, final_state;
    std::tie(output, final_state, *gates) =
        GruForward::call_below_autograd(input, hx, parameters, lengths, resets, integers, true);
    variable_list saved{
        output, *gates, lengths.value_or(Tensor()), resets.value_or(Tensor()), input, hx.value_or(Tensor())};
    saved.insert(saved.end(), parameters.begin(), parameters.end());
    context->set_materialize_grads(false);
    context->save_for_backward(std::move(saved));
    context->saved_data["options"] = integers;
    // The gates are no result here: compiled autograd refuses one that is marked as not differentiable.
    return {output, final_state};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables(), inputs(saved.begin() + 4, saved.end());
    const MaybeTensor lengths = maybe(saved[2]), resets = maybe(saved[3]);
    const at::DimVector integers = context->saved_data["options"].toDimVector();

    variable_list results(inputs.size());
    if (!backward_suits_kernels(grads[0], grads[1])) {
      results = differentiate(inputs, grads, [&](const variable_list& tensors) {
        return gru_reference(tensors[0], tensors[1], at::TensorList(tensors).slice(2), lengths, resets,
                             from_integers(integers, at::TensorList(tensors).slice(2)));
      });
    } else {
      int64_t wanted = 0;
      for (size_t i = 0, edge = 0; i < inputs.size(); ++i) {
        if (inputs[i].defined() && context->needs_input_grad(edge++)) wanted |= int64_t(1) << i;
      }
      const auto run = [&](const auto&... arguments) {
        return can_overwrite(saved[1], grads) ? gru_backward_kernel<true>(arguments...)
                                              : GruBackward::call_below_autograd(arguments...);
      };
      const variable_list found =
          run(maybe(grads[0]), maybe(grads[1]), saved[0], saved[1], inputs[0], maybe(inputs[1]),
              at::TensorList(inputs).slice(2), lengths, resets, at::IntArrayRef(integers), wanted);
      for (size_t i = 0, next = 0; i < inputs.size(); ++i) {
        if (wanted >> i & 1) results[i] = found[next++];
      }
    }
    results.resize(results.size() + 4);
    return results;
  }
};

TensorTriple gru_autograd(const Tensor& input, const MaybeTensor& hx, at::TensorList parameters,
                          const MaybeTensor& lengths, const MaybeTensor& resets, at::IntArrayRef integers,
                          bool keep) {
  if (!needs_autograd(input, hx, parameters)) {
    return GruForward::call_below_autograd(input, hx, parameters, lengths, resets, integers, keep);
  }
  Tensor gates;
  const variable_list results =
      Differentiable<GruPasses>::record(input, hx, parameters, lengths, resets, integers, &gates);
  return {results[0], results[1], gates};
}

}  // namespace

TensorPair run_gru_layer(const Tensor& input, const MaybeTensor& hx, at::TensorList parameters,
                         const MaybeTensor& lengths, const MaybeTensor& resets, const GruOptions& options) {
  if (!suits_kernels(input, hx, parameters)) {
    if (!present(lengths) && !present(resets) && suits_torch(input, hx, parameters, options))
      return gru_in_torch(input, hx, parameters, options);
    const variable_list results = gru_reference(input, hx, parameters, lengths, resets, options);
    return {results[0], results[1]};
  }
  const auto [output, final_state, gates] =
      needs_autograd(input, hx, parameters)
          ? GruForward::call(input, hx, parameters, lengths, resets, as_integers(options), true)
          : GruForward::call_below_autograd(input, hx, parameters, lengths, resets, as_integers(options),
                                            false);
  return {output, final_state};
}

TORCH_LIBRARY_FRAGMENT(paddle_ops, library) {
  GruForward::define(
      library, "_gru_forward",
      "(Tensor input, Tensor? hx, Tensor[] parameters, Tensor? lengths, Tensor? resets, int[] options, "
      "bool keep) -> (Tensor, Tensor, Tensor)",
      gru_autograd);
  GruBackward::define(
      library, "_gru_backward",
      "(Tensor? grad_output, Tensor? grad_final_state, Tensor output, Tensor gates, Tensor input, "
      "Tensor? hx, Tensor[] parameters, Tensor? lengths, Tensor? resets, int[] options, int wanted) "
      "-> Tensor[]");
}

}  // namespace paddle_ops::binding
