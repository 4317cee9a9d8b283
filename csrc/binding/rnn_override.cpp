// Kernels for torch's recurrent operators. Those are made of other operators, so ours stand in above
// autograd.
#ifdef PADDLE_OPS_WITH_CUDA
#include <ATen/ops/gru_cell_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/gru_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/lstm_cell_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/lstm_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/rnn_relu_cell_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/rnn_relu_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/rnn_tanh_cell_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/rnn_tanh_compositeimplicitautograd_dispatch.h>

#include <map>
#include <mutex>

#include "binding/dispatch.h"
#include "binding/override.h"

namespace paddle_ops::binding {
namespace {

namespace stock = at::compositeimplicitautograd;
using MaybeResults = std::optional<variable_list>;

// Compilers must see torch's operators, and torch knows best what to say of empty or bad arguments.
template <class Call>
MaybeResults try_kernels(const Tensor& input, at::TensorList states, at::TensorList parameters, Call call) {
  if (input.key_set().has(c10::DispatchKey::Python) || !suits_float_kernels(input, states, parameters) ||
      input.numel() == 0)
    return std::nullopt;
  return unless_refused<variable_list>(call);
}

// The dtype of torch's recurrent layers under autocast, if all their results have the same. It depends on
// torch's version and on whether cuDNN takes the input, so a tiny layer is asked.
std::optional<at::ScalarType> stock_autocast_dtype(const Tensor& input, const Tensor& state,
                                                   const Tensor& weight) {
  static std::mutex mutex;
  static std::map<std::array<at::ScalarType, 4>, std::optional<at::ScalarType>> known;
  const std::array key{input.scalar_type(), state.scalar_type(), weight.scalar_type(),
                       *autocast_dtype(input)};
  if (!at::globalContext().userEnabledCuDNN()) return std::nullopt;
  const std::lock_guard lock(mutex);
  if (!known.contains(key)) {
    const at::NoGradGuard no_grad;
    const Tensor weights = weight.new_zeros({2, 1, 1});
    const auto [output, h_n] = stock::rnn_tanh(input.new_zeros({1, 1, 1}), state.new_zeros({1, 1, 1}),
                                               weights.unbind(), false, 1, 0, false, false, false);
    known[key] =
        output.scalar_type() == h_n.scalar_type() ? std::optional(output.scalar_type()) : std::nullopt;
  }
  return known[key];
}

MaybeResults try_layers(const char* mode, const Tensor& input, const MaybeTensor& batch_sizes,
                        at::TensorList states, at::TensorList parameters, bool has_biases, int64_t layers,
                        double dropout, bool train, bool bidirectional, bool batch_first) {
  // An LSTM's projections pay only at some sizes.
  if (states.empty() || states.size() > 2 || parameters.empty() ||
      states[0].sym_sizes() != states.back().sym_sizes())
    return std::nullopt;
  return try_kernels(input, states, parameters, [&]() -> MaybeResults {
    variable_list tensors{input};
    for (at::TensorList list : {states, parameters}) tensors.insert(tensors.end(), list.begin(), list.end());
    if (autocast_dtype(input)) {
      const auto dtype = stock_autocast_dtype(input, states[0], parameters[0]);
      if (!dtype) return std::nullopt;
      for (Tensor& tensor : tensors) tensor = tensor.to(*dtype);
    }
    const auto guard = internals::without_autocast();
    return rnn_layers(mode, tensors[0], tensors[1], states.size() > 1 ? tensors[2] : MaybeTensor(),
                      at::TensorList(tensors).slice(1 + states.size()), {}, {}, batch_sizes,
                      states[0].sym_size(1), has_biases, layers, train ? dropout : 0, bidirectional,
                      batch_first, true, "tanh", "sigmoid");
  });
}

template <class Results>
Results as_results(const variable_list& list) {
  if constexpr (std::is_same_v<Results, Tensor>) {
    return list[0];
  } else if constexpr (std::tuple_size_v<Results> == 2) {
    return {list[0], list[1]};
  } else {
    return {list[0], list[1], list[2]};
  }
}

// The three operators of one kind of cell. `States` is a Tensor, or the LSTM's list of two.
template <class States, class Results, class CellResults>
struct Family {
  using Padded = Results(const Tensor&, States, at::TensorList, bool, int64_t, double, bool, bool, bool);
  using Packed = Results(const Tensor&, const Tensor&, States, at::TensorList, bool, int64_t, double, bool,
                         bool);
  using Cell = CellResults(const Tensor&, States, const Tensor&, const Tensor&, const MaybeTensor&,
                           const MaybeTensor&);

  static void add(torch::Library& library, const std::string& name, const char* mode, Padded* padded,
                  Packed* packed, Cell* cell) {
    library.impl((name + ".input").c_str(),
                 [=](const Tensor& input, States states, at::TensorList parameters, bool has_biases,
                     int64_t layers, double dropout, bool train, bool bidirectional, bool batch_first) {
                   const auto ours = try_layers(mode, input, {}, states, parameters, has_biases, layers,
                                                dropout, train, bidirectional, batch_first);
                   return ours ? as_results<Results>(*ours)
                               : padded(input, states, parameters, has_biases, layers, dropout, train,
                                        bidirectional, batch_first);
                 });
    library.impl((name + ".data").c_str(),
                 [=](const Tensor& data, const Tensor& batch_sizes, States states, at::TensorList parameters,
                     bool has_biases, int64_t layers, double dropout, bool train, bool bidirectional) {
                   const auto ours = try_layers(mode, data, batch_sizes, states, parameters, has_biases,
                                                layers, dropout, train, bidirectional, false);
                   return ours ? as_results<Results>(*ours)
                               : packed(data, batch_sizes, states, parameters, has_biases, layers, dropout,
                                        train, bidirectional);
                 });
    // Autocast has a kernel for the cells, which has run by now.
    library.impl((name + "_cell").c_str(), [=](const Tensor& input, States states, const Tensor& weight_ih,
                                               const Tensor& weight_hh, const MaybeTensor& bias_ih,
                                               const MaybeTensor& bias_hh) {
      const at::TensorList list(states);
      const auto ours = try_kernels(
          input, list, {weight_ih, weight_hh, bias_ih.value_or(Tensor()), bias_hh.value_or(Tensor())},
          [&]() -> MaybeResults {
            if (list.empty() || list.size() > 2) return std::nullopt;
            return rnn_cell(mode, input, list[0], list.size() > 1 ? list[1] : MaybeTensor(), weight_ih,
                            weight_hh, bias_ih, bias_hh);
          });
      return ours ? as_results<CellResults>(*ours)
                  : cell(input, states, weight_ih, weight_hh, bias_ih, bias_hh);
    });
  }
};

}  // namespace

void override_recurrent_operators(torch::Library& library) {
  using OneState = Family<const Tensor&, TensorPair, Tensor>;
  OneState::add(library, "gru", "GRU", stock::gru, stock::gru, stock::gru_cell);
  OneState::add(library, "rnn_tanh", "RNN_TANH", stock::rnn_tanh, stock::rnn_tanh, stock::rnn_tanh_cell);
  OneState::add(library, "rnn_relu", "RNN_RELU", stock::rnn_relu, stock::rnn_relu, stock::rnn_relu_cell);
  Family<at::TensorList, TensorTriple, TensorPair>::add(library, "lstm", "LSTM", stock::lstm, stock::lstm,
                                                        stock::lstm_cell);
}

}  // namespace paddle_ops::binding
#endif
