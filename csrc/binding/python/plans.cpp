// paddle_ops._C.plans: the planners, so that tests can ask what any card would run without having one.
#include <torch/csrc/utils/pybind.h>

#include "binding/common/arguments.h"
#include "binding/common/context.h"
#include "binding/rnn/precision.h"

namespace paddle_ops {
namespace {

using namespace pybind11::literals;
using Card = const DeviceLimits&;

DType to_dtype(at::ScalarType type) { return binding::dtype_of(type).value(); }

auto plan_fc(Card card, int64_t m, int64_t k, int64_t n, at::ScalarType dtype, bool transposed,
             std::string_view activation_name, bool allow_tf32, CostConstants* trial, bool transposed_input) {
  // As MatrixOperand has it: a single row or column lies either way.
  transposed_input &= m > 1 && k > 1;
  const MatrixView input{nullptr, m, k, transposed_input ? m : k, transposed_input},
      weight{nullptr, k, n, transposed ? k : n, transposed};
  const Activation activation =
      binding::Checks{"fc"}.activation("activation", activation_name, Activation::Silu);
  return binding::planners().fc({input, weight, to_dtype(dtype), activation, allow_tf32}, card, trial);
}

auto plan_softmax(Card card, int64_t outer, int64_t length, int64_t inner, at::ScalarType dtype,
                  bool backward) {
  softmax::Problem problem{outer, length, inner, to_dtype(dtype), to_dtype(dtype)};
  problem.batch_invariant = binding::wants_batch_invariance();
  return binding::planners().softmax(problem, backward, card);
}

auto plan_norm(Card card, int64_t outer, int64_t length, at::ScalarType dtype, bool backward, int64_t inner,
               bool has_residual) {
  norm::Problem problem{outer, length, inner, 0, to_dtype(dtype), to_dtype(dtype), to_dtype(dtype)};
  problem.has_residual = has_residual, problem.batch_invariant = binding::wants_batch_invariance();
  return binding::planners().norm(problem, backward, card);
}

rnn::CellOptions cell_named(std::string_view name, bool reset_after) {
  using enum rnn::CellKind;
  auto cell = rnn::CellOptions::torchs(name == "lstm" ? Lstm : name == "rnn" ? Plain : Gru);
  cell.reset_after = reset_after;
  return cell;
}

// The step's input has the state's size.
auto plan_rnn_step(Card card, int64_t batch, int hidden, at::ScalarType dtype, bool allow_tf32,
                   bool reset_after, std::string_view cell, CostConstants* trial) {
  const rnn::Layer layer{.dtype = to_dtype(dtype),
                         .allow_tf32 = allow_tf32,
                         .cell = cell_named(cell, reset_after),
                         .cell_shape = cell_named(cell, reset_after).shape(),
                         .sequences = {1, batch, batch},
                         .input_size = hidden,
                         .hidden = hidden,
                         .directions = 1};
  return binding::planners().rnn_step(layer, card, trial);
}

// With several `layers`, the plans that take them in one launch.
// A `shape` holds the counts of an own cell.
auto plan_rnn(Card card, int steps, int64_t batch, int hidden, int directions, at::ScalarType dtype,
              bool allow_tf32, bool reset_after, bool backward, int64_t input_size, CostConstants* trial,
              std::string_view cell, bool has_lengths, int64_t packed_rows, int layers,
              std::optional<std::array<int, 8>> shape) {
  const int64_t* any_table = &batch;  // a planner asks only whether there is one
  rnn::Layer layer{
      .dtype = to_dtype(dtype),
      .allow_split = allow_tf32,
      .cell = cell_named(cell, reset_after),
      .cell_shape = shape ? std::apply(rnn::own_shape, *shape) : cell_named(cell, reset_after).shape(),
      .sequences = {.steps = steps,
                    .batch = batch,
                    .rows = packed_rows ? packed_rows : steps * batch,
                    .lengths = has_lengths || packed_rows ? any_table : nullptr,
                    .batch_sizes = packed_rows ? any_table : nullptr},
      .input_size = input_size,
      .hidden = hidden,
      .directions = directions,
      .takes_projection = input_size == 0};
  layer.allow_tf32 = allow_tf32 && !binding::torch_is_exact(layer, false);
  return binding::planners().rnn(rnn::with_whole_packs(layer), layers, backward, card, trial);
}

}  // namespace

void bind_plans(py::module_ plans) {
  py::class_<DeviceLimits>(plans, "Card")
      .def(py::init<int, int, int, decltype(DeviceLimits::resident_clusters), bool, int>())
      .def_readonly("capability", &DeviceLimits::capability)
      .def_readonly("sm_count", &DeviceLimits::sm_count)
      .def_readonly("shared_per_block", &DeviceLimits::shared_per_block)
      .def_readonly("resident_clusters", &DeviceLimits::resident_clusters)
      .def_readonly("bandwidth_per_sm", &DeviceLimits::bandwidth_per_sm)
      .def("leave_room_for_collectives", &DeviceLimits::leave_room_for_collectives)
      .def_property_readonly("cooperative_sms", &DeviceLimits::cooperative_sms)
      .def_property_readonly("has_wgmma", &DeviceLimits::has_wgmma);
  py::class_<CostConstants>(plans, "CostConstants")
      .def(py::init())
      .def_readwrite("values", &CostConstants::values)
      .def_readonly("units", &CostConstants::units);

  plans.def("static_shared_bytes", [] {
    const Planners& all = binding::planners();
    return py::dict("rows"_a = all.row_static_shared_bytes, "fc"_a = all.fc_static_shared_bytes,
                    "rnn"_a = all.rnn_static_shared_bytes);
  });
  plans.def("card_of", [](const at::Tensor& tensor) {
    DeviceLimits card{};
    binding::on_gpu(tensor, [&](Context& context) { card = context.device; });
    return card;
  });
  plans.def("softmax", plan_softmax);
  plans.def("cross_entropy", [](Card card, int64_t outer, int64_t classes, int64_t inner,
                                at::ScalarType dtype, bool backward) {
    return binding::planners().cross_entropy({outer, classes, inner, to_dtype(dtype)}, backward, card);
  });
  plans.def("linear_cross_entropy", [](Card card, int64_t rows, int64_t classes, at::ScalarType dtype) {
    return binding::planners().linear_cross_entropy({rows, classes, 1, to_dtype(dtype)}, card);
  });
  plans.def("group_norm", [](Card card, int64_t batch, int64_t channels, int64_t pixels, bool channels_last,
                             at::ScalarType dtype, int64_t groups) {
    return binding::planners().group_norm(
        {batch, channels, pixels, channels / groups, channels_last, {}, to_dtype(dtype), {}, to_dtype(dtype)},
        card);
  });
  plans.def("layer_norm", plan_norm, "card"_a, "outer"_a, "length"_a, "dtype"_a, "backward"_a, "inner"_a = 1,
            "has_residual"_a = false);
  plans.def("cast", [](int64_t count, at::ScalarType from, at::ScalarType to, int64_t offset) {
    const void* input = reinterpret_cast<const void*>(offset * size_of(to_dtype(from)));
    return binding::planners().cast({input, nullptr, to_dtype(from), to_dtype(to), count});
  });
  plans.def("fc", plan_fc, "card"_a, "m"_a, "k"_a, "n"_a, "dtype"_a, "transposed"_a, "activation"_a,
            "allow_tf32"_a = false, "trial"_a = nullptr, "transposed_input"_a = false);
  plans.def("rnn_step", plan_rnn_step, "card"_a, "batch"_a, "hidden"_a, "dtype"_a, "allow_tf32"_a,
            "reset_after"_a, "cell"_a, "trial"_a = nullptr);
  plans.def("rnn", plan_rnn, "card"_a, "steps"_a, "batch"_a, "hidden"_a, "directions"_a, "dtype"_a,
            "allow_tf32"_a, "reset_after"_a, "backward"_a, "input_size"_a, "trial"_a = nullptr,
            "cell"_a = "gru", "has_lengths"_a = false, "packed_rows"_a = 0, "layers"_a = 1,
            "shape"_a = py::none());
}

}  // namespace paddle_ops
