#include "binding/rnn_layer.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/arange.h>

#include <cstring>

#include "binding/dispatch.h"
#include "binding/rnn_view.h"

namespace paddle_ops::binding {
namespace {

using TensorQuad = std::tuple<Tensor, Tensor, Tensor, Tensor>;

at::IntArrayRef as_integers(const RnnOptions& options) {
  return {reinterpret_cast<const int64_t*>(&options), sizeof(options) / sizeof(int64_t)};
}

// Options that a shorter, older list lacks keep their defaults.
RnnOptions from_integers(at::IntArrayRef integers, at::TensorList parameters) {
  RnnOptions options;
  std::memcpy(static_cast<void*>(&options), integers.data(),
              std::min(sizeof(options), integers.size() * sizeof(int64_t)));
  const bool may_stack = options.directions == 1 && !options.reverse && !options.is_dynamic_gru;
  TORCH_CHECK(options.directions >= 1 && options.directions <= rnn::kMaxDirections && options.layers >= 1 &&
                  options.layers <= (may_stack ? rnn::kMaxStackLayers : 1) &&
                  int64_t(parameters.size()) == options.recurrences() * options.parameters_each(),
              options.name(), ": ", parameters.size(), " parameters do not fit the options ", integers);
  return options;
}

// Of one row.
c10::SymInt saved_width(const RnnCall& call) {
  const RnnOptions& options = call.options;
  return call.padded_hidden() * rnn::saved_blocks(options.cell().shape(), options.directions, options.layers);
}

// Returns the output, h_n, c_n, and what the backward pass needs if that is to be kept.
TensorQuad rnn_forward_kernel(const Tensor& input, const MaybeTensor& hx, const MaybeTensor& cx,
                              at::TensorList parameters, const MaybeTensor& lengths,
                              const MaybeTensor& resets, const MaybeTensor& batch_sizes,
                              const MaybeTensor& kept, c10::SymInt batch, at::IntArrayRef integers,
                              bool keep) {
  const RnnOptions options = from_integers(integers, parameters);
  const RnnCall call{input, hx, cx, parameters, lengths, resets, batch_sizes, kept, batch, options};
  const auto for_each_row = [&](bool wanted, const c10::SymInt& width) {
    c10::SymDimVector sizes(input.sym_sizes());
    sizes.back() = width;
    return allocate_if(wanted, input, sizes, input.scalar_type());
  };
  Tensor output = for_each_row(true, call.hidden() * options.directions),
         saved = for_each_row(keep, saved_width(call));
  Tensor h_n = allocate(input, call.state_sizes(), options.state_dtype(input)),
         c_n = allocate_if(options.is_lstm(), input, call.state_sizes(), options.state_dtype(input));
  on_gpu(input, [&](Context& context) {
    const RnnView view({options.name()}, call);
    TORCH_CHECK(view.layer.sequences.batch == batch, options.name(), ": the input has ",
                view.layer.sequences.batch, " sequences, but its states or indices are for ", batch);
    kernels().rnn_forward(
        context,
        {view.layer, mutable_data(output), {mutable_data(h_n), mutable_data(c_n)}, mutable_data(saved)},
        view.stack);
  });
  return {output, h_n, c_n, saved};
}

// The padding may hold NaN, which its zero gradients would not keep out of a sum over rows.
Tensor without_padding(const Tensor& input, const Tensor& lengths, bool batch_first) {
  const Tensor past = at::arange(input.size(batch_first ? 1 : 0), lengths.options()).unsqueeze(1).ge(lengths);
  return input.masked_fill((batch_first ? past.t() : past).unsqueeze(2), 0);
}

constexpr int kLeadingInputs = 3;  // the input, hx and cx come before the parameters

// Bit i of `wanted` asks for the gradient of the i-th of those inputs. Returns just those.
template <bool kOverwritesSaved>
std::vector<Tensor> rnn_backward_kernel(const MaybeTensor& grad_output, const MaybeTensor& grad_h_n,
                                        const MaybeTensor& grad_c_n, const Tensor& output,
                                        const Tensor& saved, const Tensor& input, const MaybeTensor& hx,
                                        const MaybeTensor& cx, at::TensorList parameters,
                                        const MaybeTensor& lengths, const MaybeTensor& resets,
                                        const MaybeTensor& batch_sizes, const MaybeTensor& kept,
                                        at::IntArrayRef integers, int64_t wanted) {
  static_assert(kLeadingInputs + rnn::kMaxStackLayers * sizeof(rnn::Parameters<Tensor>) / sizeof(Tensor) < 64,
                "a bit for each");
  const RnnOptions options = from_integers(integers, parameters);
  std::vector<Tensor> grads;
  const auto add = [&](const Tensor& like) {
    grads.push_back(wanted >> grads.size() & 1 ? allocate(input, like.sym_sizes(), like.scalar_type())
                                               : Tensor());
  };
  add(input);
  add(hx.value_or(Tensor()));
  add(cx.value_or(Tensor()));
  std::ranges::for_each(parameters, add);

  on_gpu(output, [&](Context& context) {
    const Checks check{"a recurrent layer's backward pass"};
    check.dense_on_device("the output", output, input);
    const bool has_padding = present(lengths) && !options.is_end_to_end();
    const RnnCall call{has_padding ? without_padding(input, *lengths, options.batch_first) : input,
                       hx,
                       cx,
                       parameters,
                       lengths,
                       resets,
                       batch_sizes,
                       kept,
                       0,
                       options};
    RnnView view(check, call);
    const int64_t width = options.directions * view.layer.hidden;
    rnn::BackwardParams params{view.layer,
                               view.keep_rows("the output", output, width),
                               view.keep_rows("the saved gates", saved, saved_width(call).expect_int()),
                               view.keep_rows("grad_output", grad_output, width),
                               {view.keep_states("the gradient of h_n", grad_h_n),
                                view.keep_states("the gradient of c_n", grad_c_n)},
                               mutable_data(grads[0]),
                               {mutable_data(grads[1]), mutable_data(grads[2])}};
    params.may_overwrite_gates = kOverwritesSaved;
    for (int i = 0; i < options.recurrences(); ++i) {
      const rnn::Parameters<Tensor> own =
          options.parameters_of(at::TensorList(grads).slice(kLeadingInputs), i);
      auto& pointers = i < options.directions ? params.grads[i] : view.stack.grads[i - 1];
      pointers = {mutable_data(own.weight_ih), mutable_data(own.weight_hh), mutable_data(own.bias_ih),
                  mutable_data(own.bias_hh)};
    }
    // If memory runs out halfway, a second try must be refused: it would take gradients for gates.
    if (kOverwritesSaved) internals::mark_overwritten(saved);
    kernels().rnn_backward(context, params, view.stack);
  });
  std::erase_if(grads, [](const Tensor& grad) { return !grad.defined(); });
  return grads;
}

using RnnForward = Primitive<rnn_forward_kernel>;
using RnnBackward = Primitive<rnn_backward_kernel<false>>;

// Whether this backward pass is the last to read the gates, and no tracer needs to see it as an operator.
bool can_overwrite(const Tensor& gates, const variable_list& grads) {
  return !internals::backward_retains_graph() && !at::isTensorSubclassLike(gates) &&
         !at::areAnyTensorSubclassLike(grads);
}

struct RnnPasses {
  enum Saved { kOutput, kGates, kLengths, kResets, kBatchSizes, kKept, kFirstInput };
  static constexpr int kArgumentsAfterParameters = 7;

  static variable_list forward(AutogradContext* context, const Tensor& input, const MaybeTensor& hx,
                               const MaybeTensor& cx, at::TensorList parameters, const MaybeTensor& lengths,
                               const MaybeTensor& resets, const MaybeTensor& batch_sizes,
                               const MaybeTensor& kept, const c10::SymInt& batch, at::IntArrayRef integers,
                               TensorQuad* results) {
    *results = RnnForward::call_below_autograd(input, hx, cx, parameters, lengths, resets, batch_sizes, kept,
                                               batch, integers, true);
    const auto& [output, h_n, c_n, gates] = *results;
    variable_list saved{output, gates};
    for (const MaybeTensor& tensor : {lengths, resets, batch_sizes, kept, MaybeTensor(input), hx, cx})
      saved.push_back(tensor.value_or(Tensor()));
    saved.insert(saved.end(), parameters.begin(), parameters.end());
    context->set_materialize_grads(false);
    context->save_for_backward(std::move(saved));
    context->saved_data["options"] = integers;
    // What has no gradient is no result here: compiled autograd refuses one that is marked so.
    if (from_integers(integers, parameters).is_lstm()) return {output, h_n, c_n};
    return {output, h_n};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables(),
                        inputs(saved.begin() + kFirstInput, saved.end());
    const MaybeTensor lengths = maybe(saved[kLengths]), resets = maybe(saved[kResets]),
                      batch_sizes = maybe(saved[kBatchSizes]), kept = maybe(saved[kKept]);
    const at::DimVector integers = context->saved_data["options"].toDimVector();

    variable_list results(inputs.size());
    if (!backward_suits_kernels(at::TensorList(grads))) {
      results = differentiate(inputs, grads, [&](const variable_list& tensors) {
        const at::TensorList parameters = at::TensorList(tensors).slice(kLeadingInputs);
        const auto [output, h_n, c_n] =
            run_rnn_reference({tensors[0], tensors[1], tensors[2], parameters, lengths, resets, batch_sizes,
                               kept, 0, from_integers(integers, parameters)});
        return variable_list{output, h_n, c_n};
      });
    } else {
      int64_t wanted = 0;
      for (size_t i = 0, edge = 0; i < inputs.size(); ++i) {
        if (inputs[i].defined() && context->needs_input_grad(edge++)) wanted |= int64_t(1) << i;
      }
      const auto run = [&](const auto&... arguments) {
        return can_overwrite(saved[kGates], grads) ? rnn_backward_kernel<true>(arguments...)
                                                   : RnnBackward::call_below_autograd(arguments...);
      };
      const variable_list found =
          run(maybe(grads[0]), maybe(grads[1]), grads.size() > 2 ? maybe(grads[2]) : std::nullopt,
              saved[kOutput], saved[kGates], inputs[0], maybe(inputs[1]), maybe(inputs[2]),
              at::TensorList(inputs).slice(kLeadingInputs), lengths, resets, batch_sizes, kept,
              at::IntArrayRef(integers), wanted);
      for (size_t i = 0, next = 0; i < inputs.size(); ++i) {
        if (wanted >> i & 1) results[i] = found[next++];
      }
    }
    results.resize(results.size() + kArgumentsAfterParameters);
    return results;
  }
};

TensorQuad rnn_autograd(const Tensor& input, const MaybeTensor& hx, const MaybeTensor& cx,
                        at::TensorList parameters, const MaybeTensor& lengths, const MaybeTensor& resets,
                        const MaybeTensor& batch_sizes, const MaybeTensor& kept, c10::SymInt batch,
                        at::IntArrayRef integers, bool keep) {
  if (!needs_autograd(input, hx, cx, parameters)) {
    return RnnForward::call_below_autograd(input, hx, cx, parameters, lengths, resets, batch_sizes, kept,
                                           batch, integers, keep);
  }
  TensorQuad all;
  const variable_list results = Differentiable<RnnPasses>::record(input, hx, cx, parameters, lengths, resets,
                                                                  batch_sizes, kept, batch, integers, &all);
  return {results[0], results[1], results.size() > 2 ? results[2] : std::get<2>(all), std::get<3>(all)};
}

// ---- The forms that stored programs name, which knew only a layer of GRU cells.

TensorTriple gru_forward(const Tensor& input, const MaybeTensor& hx, at::TensorList parameters,
                         const MaybeTensor& lengths, const MaybeTensor& resets, at::IntArrayRef integers,
                         bool keep) {
  const RnnOptions options = from_integers(integers, parameters);
  const c10::SymInt batch =
      options.is_end_to_end() ? lengths.value().sym_size(0) : input.sym_size(options.batch_first ? 0 : 1);
  const auto [output, h_n, c_n, gates] =
      RnnForward::call(input, hx, std::nullopt, parameters, lengths, resets, std::nullopt, std::nullopt,
                       batch, integers, keep);
  return {output, h_n, gates};
}

std::vector<Tensor> gru_backward(const MaybeTensor& grad_output, const MaybeTensor& grad_h_n,
                                 const Tensor& output, const Tensor& gates, const Tensor& input,
                                 const MaybeTensor& hx, at::TensorList parameters, const MaybeTensor& lengths,
                                 const MaybeTensor& resets, at::IntArrayRef integers, int64_t wanted) {
  const int64_t with_bit_for_cx = (wanted & 3) | wanted >> 2 << kLeadingInputs;
  return RnnBackward::call(grad_output, grad_h_n, std::nullopt, output, gates, input, hx, std::nullopt,
                           parameters, lengths, resets, std::nullopt, std::nullopt, integers,
                           with_bit_for_cx);
}

}  // namespace

RnnResults run_rnn_kernels(const RnnCall& call) {
  const auto& [input, hx, cx, parameters, lengths, resets, batch_sizes, kept, batch, options] = call;
  const auto [output, h_n, c_n, saved] = rnn_autograd(input, hx, cx, parameters, lengths, resets, batch_sizes,
                                                      kept, batch, as_integers(options), false);
  return {output, h_n, options.is_lstm() ? c_n : Tensor()};
}

TORCH_LIBRARY_FRAGMENT(paddle_ops, library) {
  RnnForward::define(
      library, "_rnn_forward",
      "(Tensor input, Tensor? hx, Tensor? cx, Tensor[] parameters, Tensor? lengths, Tensor? resets, "
      "Tensor? batch_sizes, Tensor? kept, SymInt batch, int[] options, bool keep) "
      "-> (Tensor, Tensor, Tensor, Tensor)",
      rnn_autograd);
  RnnBackward::define(
      library, "_rnn_backward",
      "(Tensor? grad_output, Tensor? grad_h_n, Tensor? grad_c_n, Tensor output, Tensor saved, Tensor input, "
      "Tensor? hx, Tensor? cx, Tensor[] parameters, Tensor? lengths, Tensor? resets, Tensor? batch_sizes, "
      "Tensor? kept, int[] options, int wanted) -> Tensor[]");
  define_public<gru_forward>(
      library, "_gru_forward",
      "(Tensor input, Tensor? hx, Tensor[] parameters, Tensor? lengths, Tensor? resets, int[] options, "
      "bool keep) -> (Tensor, Tensor, Tensor)");
  define_public<gru_backward>(
      library, "_gru_backward",
      "(Tensor? grad_output, Tensor? grad_final_state, Tensor output, Tensor gates, Tensor input, "
      "Tensor? hx, Tensor[] parameters, Tensor? lengths, Tensor? resets, int[] options, int wanted) "
      "-> Tensor[]");
}

}  // namespace paddle_ops::binding
