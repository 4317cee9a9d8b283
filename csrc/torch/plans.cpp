// paddle_ops._C.plans: the planners, so that tests can ask what any card would run without having one.
#include <torch/csrc/utils/pybind.h>

#include "cast/cast.h"
#include "fc/fc.h"
#include "gru/plan.h"
#include "layer_norm/layer_norm.h"
#include "softmax/softmax.h"
#include "torch/arguments.h"
#include "torch/context.h"

namespace paddle_ops {
namespace {

using namespace pybind11::literals;
using Card = const DeviceLimits&;

DType to_dtype(at::ScalarType type) { return ops::dtype_of(type).value(); }

py::dict describe(const RowPlan& plan) {
  constexpr const char* kNames[] = {"warp", "block", "cluster", "two_pass"};
  return py::dict("strategy"_a = kNames[int(plan.strategy)], "shape"_a = plan.shape,
                  "width"_a = plan.matrix.width, "packs"_a = plan.packs, "lanes"_a = plan.lanes,
                  "slices"_a = plan.slices, "slice_packs"_a = plan.slice_packs,
                  "rows_per_block"_a = plan.rows_per_block);
}

py::dict describe(const softmax::ColumnPlan& plan) {
  return py::dict("strategy"_a = "columns", "shape"_a = plan.shape, "width"_a = plan.width,
                  "across"_a = plan.across, "tiles"_a = plan.tiles, "slices"_a = plan.slices,
                  "slice_length"_a = plan.slice_length);
}

py::dict describe(const gru::Plan& plan) {
  constexpr const char* kNames[] = {"warp", "block", "cluster", "grid", "stepwise"};
  return py::dict("strategy"_a = kNames[int(plan.strategy)], "shape"_a = plan.shape,
                  "tensor_cores"_a = plan.tensor_cores, "words"_a = plan.words, "width"_a = plan.width,
                  "units"_a = plan.units, "blocks"_a = plan.blocks, "slices"_a = plan.slices,
                  "columns"_a = plan.columns, "jobs"_a = plan.jobs, "first_owner"_a = plan.first_owner,
                  "microseconds"_a = plan.microseconds);
}

}  // namespace

void bind_plans(py::module_ plans) {
  py::class_<DeviceLimits>(plans, "Card")
      .def(py::init<int, int, int, decltype(DeviceLimits::resident_clusters)>())
      .def_readonly("capability", &DeviceLimits::capability)
      .def_readonly("sm_count", &DeviceLimits::sm_count)
      .def_readonly("shared_per_block", &DeviceLimits::shared_per_block)
      .def_readonly("resident_clusters", &DeviceLimits::resident_clusters);

  plans.def("card_of", [](const at::Tensor& tensor) {
    DeviceLimits card{};
    ops::on_gpu(tensor, [&](Context& context) { card = context.device; });
    return card;
  });
  plans.def("softmax",
            [](Card card, int64_t outer, int64_t length, int64_t inner, at::ScalarType dtype, bool backward) {
              const softmax::Problem problem{outer, length, inner, to_dtype(dtype), to_dtype(dtype)};
              return inner == 1 ? describe(softmax::plan_rows(problem, backward, card))
                                : describe(softmax::plan_columns(problem, card));
            });
  plans.def("layer_norm", [](Card card, int64_t rows, int64_t columns, at::ScalarType dtype, bool backward) {
    const layer_norm::Problem problem{rows, columns, 0, to_dtype(dtype), to_dtype(dtype), to_dtype(dtype)};
    return describe(backward ? layer_norm::plan_backward(problem, card)
                             : layer_norm::plan_forward(problem, card));
  });
  plans.def("cast", [](int64_t count, at::ScalarType from, at::ScalarType to, int64_t offset) {
    const void* input = reinterpret_cast<const void*>(offset * size_of(to_dtype(from)));
    const cast::Plan plan = cast::plan_flat({input, nullptr, to_dtype(from), to_dtype(to), count});
    return py::dict("shape"_a = plan.shape, "packs"_a = plan.packs);
  });
  plans.def("fc", [](Card card, int64_t m, int64_t k, int64_t n, at::ScalarType dtype, bool transposed) {
    constexpr const char* kNames[] = {"few_rows_dot", "few_rows_scale", "gemm"};
    const Matrix input{nullptr, m, k, k}, weight{nullptr, k, n, transposed ? k : n, transposed};
    const fc::Plan plan = fc::plan_forward({input, weight, to_dtype(dtype)}, card);
    return py::dict("strategy"_a = kNames[int(plan.strategy)], "shape"_a = plan.shape,
                    "width"_a = plan.width);
  });
  plans.def("gru", [](Card card, int steps, int64_t batch, int hidden, int directions, at::ScalarType dtype,
                      bool allow_tf32, bool reset_after, bool backward) {
    const int padded = round_up(hidden, gru::size_multiple(to_dtype(dtype)));
    const gru::Problem problem{to_dtype(dtype), allow_tf32,    reset_after, backward,  steps,
                               batch,           steps * batch, padded,      directions};
    py::list described;
    for (const gru::Plan& plan : gru::rank_plans(problem, card)) described.append(describe(plan));
    return described;
  });
}

}  // namespace paddle_ops
