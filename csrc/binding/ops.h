// The public operators. Each leaves to torch a call that does not suit the kernels (see routing.h). Otherwise
// it checks its arguments, applies autocast, and calls a private operator, or else the reference.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <string_view>
#include <tuple>
#include <vector>

namespace paddle_ops::binding {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;
using MaybeName = std::optional<std::string_view>;
using Mask = std::array<bool, 3>;  // which of the input, the weight and the bias want a gradient
using TensorPair = std::tuple<Tensor, Tensor>;
using TensorTriple = std::tuple<Tensor, Tensor, Tensor>;

Tensor cast(const Tensor& input, at::ScalarType dtype);

Tensor softmax(const Tensor& input, int64_t dim, std::optional<at::ScalarType> dtype);
Tensor log_softmax(const Tensor& input, int64_t dim, std::optional<at::ScalarType> dtype);

// In the order of torch's numbers.
inline constexpr std::string_view kReductionNames[] = {"none", "mean", "sum"};
// Whether `cross_entropy` would run the kernels.
bool suits_loss_kernels(const Tensor& input, const Tensor& target, const MaybeTensor& weight,
                        double label_smoothing);
Tensor cross_entropy(const Tensor& input, const Tensor& target, const MaybeTensor& weight,
                     int64_t ignore_index, std::string_view reduction, double label_smoothing);

Tensor layer_norm(const Tensor& input, c10::SymIntArrayRef normalized_shape, const MaybeTensor& weight,
                  const MaybeTensor& bias, double eps, std::optional<int64_t> dim);
Tensor rms_norm(const Tensor& input, c10::SymIntArrayRef normalized_shape, const MaybeTensor& weight,
                std::optional<double> eps, std::optional<int64_t> dim);
TensorPair add_layer_norm(const Tensor& input, const Tensor& residual, c10::SymIntArrayRef normalized_shape,
                          const MaybeTensor& weight, const MaybeTensor& bias, double eps);
TensorPair add_rms_norm(const Tensor& input, const Tensor& residual, c10::SymIntArrayRef normalized_shape,
                        const MaybeTensor& weight, std::optional<double> eps);
// Either norm as another library's module computes it, over the last axis or `dim`. Only for calls that suit
// the kernels. `rounds` to the input's type before the weight applies, and `widens` gives float32 from 16
// bits.
Tensor foreign_norm(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias, double eps,
                    std::optional<int64_t> dim, bool centres, bool rounds, bool widens);
TensorTriple layer_norm_forward(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                                double eps, int64_t begin_norm_axis);
TensorTriple layer_norm_grad(const Tensor& grad_output, const Tensor& input, const Tensor& mean,
                             const Tensor& variance, const MaybeTensor& weight, double eps,
                             int64_t begin_norm_axis, Mask output_mask);

Tensor linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias, MaybeName activation);
Tensor gated_linear(const Tensor& input, const Tensor& gate_weight, const Tensor& up_weight,
                    const MaybeTensor& gate_bias, const MaybeTensor& up_bias, MaybeName activation);
Tensor fc(const Tensor& input, const Tensor& weight, const MaybeTensor& bias, MaybeName activation,
          int64_t in_num_col_dims, bool padding_weights);

TensorPair gru(const Tensor& input, const MaybeTensor& hx, const Tensor& weight_ih, const Tensor& weight_hh,
               const MaybeTensor& bias_ih, const MaybeTensor& bias_hh, const MaybeTensor& lengths,
               const MaybeTensor& resets, bool reverse, bool batch_first, bool reset_after,
               std::string_view activation, std::string_view gate_activation);
TensorTriple lstm(const Tensor& input, const MaybeTensor& hx, const MaybeTensor& cx, const Tensor& weight_ih,
                  const Tensor& weight_hh, const MaybeTensor& bias_ih, const MaybeTensor& bias_hh,
                  const MaybeTensor& weight_hr, const MaybeTensor& lengths, const MaybeTensor& resets,
                  bool reverse, bool batch_first);
// A whole recurrent module, with the arguments of torch.nn.RNNBase. Returns the output and the final states.
// `batch` counts the sequences of a packed input.
std::vector<Tensor> rnn_layers(std::string_view mode, const Tensor& input, const MaybeTensor& hx,
                               const MaybeTensor& cx, at::TensorList parameters, const MaybeTensor& lengths,
                               const MaybeTensor& resets, const MaybeTensor& batch_sizes, c10::SymInt batch,
                               bool has_biases, int64_t layers, double dropout, bool bidirectional,
                               bool batch_first, bool reset_after, std::string_view activation,
                               std::string_view gate_activation);
// A cell module. Returns the next states.
std::vector<Tensor> rnn_cell(std::string_view mode, const Tensor& input, const MaybeTensor& hx,
                             const MaybeTensor& cx, const Tensor& weight_ih, const Tensor& weight_hh,
                             const MaybeTensor& bias_ih, const MaybeTensor& bias_hh);
Tensor dynamic_gru(const Tensor& input, const Tensor& lengths, const Tensor& weight, const MaybeTensor& bias,
                   const MaybeTensor& h0, bool is_reverse, bool origin_mode, std::string_view activation,
                   std::string_view gate_activation);

}  // namespace paddle_ops::binding
