// Kernels for torch's recurrent layers and their cells.
#include "binding/override/override.h"

namespace paddle_ops::binding {
namespace {

// A mode of torch.nn.RNNBase, as a template argument.
enum class Mode { Gru, Lstm, Tanh, Relu };

// The three operators of one mode. Torch knows best what to say of empty or misshapen arguments.
template <Mode kMode>
struct RecurrentOverrides {
  static constexpr bool kIsLstm = kMode == Mode::Lstm;
  static constexpr const char* kModeName = std::array{"GRU", "LSTM", "RNN_TANH", "RNN_RELU"}[int(kMode)];
  using States = std::conditional_t<kIsLstm, at::TensorList, const Tensor&>;
  using Results = std::conditional_t<kIsLstm, TensorTriple, TensorPair>;
  using CellResults = std::conditional_t<kIsLstm, TensorPair, Tensor>;

  // An LSTM's states differ in size if it has projections, which pay only at some sizes.
  static bool is_ours(const Tensor& input, at::TensorList states, at::TensorList parameters) {
    return suits_float_kernels(input, states, parameters) && input.numel() > 0 && parameters.size() >= 2 &&
           states.size() == 1 + kIsLstm && states[0].sizes() == states.back().sizes() &&
           input.size(-1) == parameters[0].size(-1) && states[0].size(-1) == parameters[1].size(-1);
  }

  static MaybeTensor cx_of(at::TensorList states) { return kIsLstm ? MaybeTensor(states[1]) : std::nullopt; }

  static std::optional<Results> run_layers(const Tensor& input, const MaybeTensor& batch_sizes,
                                           at::TensorList states, at::TensorList parameters, bool has_biases,
                                           int64_t layers, double dropout, bool train, bool bidirectional,
                                           bool batch_first) {
    if (!is_ours(input, states, parameters)) return std::nullopt;
    const std::vector<Tensor> results =
        rnn_layers(kModeName, input, states[0], cx_of(states), parameters, {}, {}, batch_sizes,
                   states[0].sym_size(1), has_biases, layers, train ? dropout : 0, bidirectional, batch_first,
                   true, "tanh", "sigmoid", /*torch_dtypes=*/true);
    if constexpr (kIsLstm)
      return Results(results[0], results[1], results[2]);
    else
      return Results(results[0], results[1]);
  }

  static std::optional<Results> padded(const Tensor& input, States states, at::TensorList parameters,
                                       bool has_biases, int64_t layers, double dropout, bool train,
                                       bool bidirectional, bool batch_first) {
    return run_layers(input, {}, states, parameters, has_biases, layers, dropout, train, bidirectional,
                      batch_first);
  }

  static std::optional<Results> packed(const Tensor& data, const Tensor& batch_sizes, States states,
                                       at::TensorList parameters, bool has_biases, int64_t layers,
                                       double dropout, bool train, bool bidirectional) {
    return run_layers(data, batch_sizes, states, parameters, has_biases, layers, dropout, train,
                      bidirectional, false);
  }

  // Autocast has a kernel for the cells, which has run by now.
  static std::optional<CellResults> cell(const Tensor& input, States given, const Tensor& weight_ih,
                                         const Tensor& weight_hh, const MaybeTensor& bias_ih,
                                         const MaybeTensor& bias_hh) {
    const at::TensorList states(given);
    if (!is_ours(input, states, {weight_ih, weight_hh}) || input.size(0) != states[0].size(0) ||
        needs_torchs_matmul(input.scalar_type()))
      return std::nullopt;
    const std::vector<Tensor> results =
        rnn_cell(kModeName, input, states[0], cx_of(states), weight_ih, weight_hh, bias_ih, bias_hh);
    if constexpr (kIsLstm)
      return CellResults(results[0], results[1]);
    else
      return results[0];
  }

  static void install(torch::Library& library, const std::string& name) {
    CompositeOverride<padded>::install(library, name + ".input");
    CompositeOverride<packed>::install(library, name + ".data");
    CompositeOverride<cell>::install(library, name + "_cell");
  }
};

}  // namespace

void override_recurrent_operators(torch::Library& library) {
  RecurrentOverrides<Mode::Gru>::install(library, "gru");
  RecurrentOverrides<Mode::Lstm>::install(library, "lstm");
  RecurrentOverrides<Mode::Tanh>::install(library, "rnn_tanh");
  RecurrentOverrides<Mode::Relu>::install(library, "rnn_relu");
}

}  // namespace paddle_ops::binding
