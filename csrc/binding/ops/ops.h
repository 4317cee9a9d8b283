// The public operators. Each checks its arguments, applies autocast, and calls a private operator. A call
// that does not suit the kernels (see routing.h) goes to the op's formula in Python instead.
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

// The reductions, in the order of torch's numbers.
inline constexpr std::array<std::string_view, 3> kReductionNames{"none", "mean", "sum"};
// Whether `cross_entropy` would run the kernels.
bool suits_loss_kernels(const Tensor& input, const Tensor& target, const MaybeTensor& weight,
                        double label_smoothing);
Tensor cross_entropy(const Tensor& input, const Tensor& target, const MaybeTensor& weight,
                     int64_t ignore_index, std::string_view reduction, double label_smoothing);
// `cross_entropy` of the input cast to float32, without that copy.
Tensor float32_cross_entropy(const Tensor& input, const Tensor& target, const MaybeTensor& weight,
                             int64_t ignore_index, std::string_view reduction, double label_smoothing);
Tensor linear_cross_entropy(const Tensor& input, const Tensor& linear_weight, const Tensor& target,
                            const MaybeTensor& linear_bias, const MaybeTensor& weight,
                            std::string_view reduction, std::optional<int64_t> ignore_index,
                            double label_smoothing, std::optional<double> softcap);

Tensor layer_norm(const Tensor& input, c10::SymIntArrayRef normalized_shape, const MaybeTensor& weight,
                  const MaybeTensor& bias, double eps, std::optional<int64_t> dim);
Tensor rms_norm(const Tensor& input, c10::SymIntArrayRef normalized_shape, const MaybeTensor& weight,
                std::optional<double> eps, std::optional<int64_t> dim);
TensorPair add_layer_norm(const Tensor& input, const Tensor& residual, c10::SymIntArrayRef normalized_shape,
                          const MaybeTensor& weight, const MaybeTensor& bias, double eps);
TensorPair add_rms_norm(const Tensor& input, const Tensor& residual, c10::SymIntArrayRef normalized_shape,
                        const MaybeTensor& weight, std::optional<double> eps);
// Either norm as another library's module computes it, over one axis. The result's axes lie in memory in
// `order`. `rounds` to the input's type before the weight applies, and `widens` gives float32 from 16 bits.
Tensor converted_norm(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias, double eps,
                      int64_t axis, at::IntArrayRef order, bool centres, bool rounds, bool widens);
TensorTriple layer_norm_forward(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                                double eps, int64_t begin_norm_axis);
TensorTriple layer_norm_grad(const Tensor& grad_output, const Tensor& input, const Tensor& mean,
                             const Tensor& variance, const MaybeTensor& weight, double eps,
                             int64_t begin_norm_axis, Mask output_mask);
Tensor group_norm(const Tensor& input, int64_t num_groups, const MaybeTensor& weight, const MaybeTensor& bias,
                  double eps, MaybeName activation);
// Another library's norm over all of each sample, as `converted_norm` is over one axis.
Tensor converted_sample_norm(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                             double eps, bool channels_last, bool widens);
// The input, in the layout that torch's group_norm would give its result.
Tensor in_torchs_group_layout(const Tensor& input);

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
// `batch` counts the sequences of a packed input. With `torch_dtypes`, autocast acts as on torch's module.
std::vector<Tensor> rnn_layers(std::string_view mode, const Tensor& input, const MaybeTensor& hx,
                               const MaybeTensor& cx, at::TensorList parameters, const MaybeTensor& lengths,
                               const MaybeTensor& resets, const MaybeTensor& batch_sizes, c10::SymInt batch,
                               bool has_biases, int64_t layers, double dropout, bool bidirectional,
                               bool batch_first, bool reset_after, std::string_view activation,
                               std::string_view gate_activation, bool torch_dtypes);
// A cell module. Returns the next states.
std::vector<Tensor> rnn_cell(std::string_view mode, const Tensor& input, const MaybeTensor& hx,
                             const MaybeTensor& cx, const Tensor& weight_ih, const Tensor& weight_hh,
                             const MaybeTensor& bias_ih, const MaybeTensor& bias_hh);
Tensor dynamic_gru(const Tensor& input, const Tensor& lengths, const Tensor& weight, const MaybeTensor& bias,
                   const MaybeTensor& h0, bool is_reverse, bool origin_mode, std::string_view activation,
                   std::string_view gate_activation);

}  // namespace paddle_ops::binding
