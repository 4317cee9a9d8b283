// paddle_ops._C.plans: the planners, so that tests can ask what any card would run without having one.
#include <torch/csrc/utils/pybind.h>

#include "cast/cast.h"
#include "common/ranking.h"
#include "fc/plan.h"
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
  constexpr const char* kNames[] = {"tile", "warp", "block", "cluster", "grid", "two_pass"};
  return py::dict("strategy"_a = kNames[int(plan.strategy)], "shape"_a = plan.shape,
                  "width"_a = plan.matrix.width, "packs"_a = plan.packs, "lanes"_a = plan.lanes,
                  "slices"_a = plan.slices, "slice_packs"_a = plan.slice_packs,
                  "rows_per_block"_a = plan.rows_per_block, "tile_rows"_a = plan.tile_rows);
}

py::dict describe(const softmax::ColumnPlan& plan) {
  return py::dict("strategy"_a = "columns", "shape"_a = plan.shape, "width"_a = plan.width,
                  "across"_a = plan.across, "tiles"_a = plan.tiles, "slices"_a = plan.slices,
                  "slice_length"_a = plan.slice_length);
}

py::dict describe(const gru::Plan& plan) {
  constexpr const char* kNames[] = {"warp", "block", "cluster", "grid", "stepwise", "fused"};
  return py::dict("strategy"_a = kNames[int(plan.strategy)], "shape"_a = plan.shape,
                  "tensor_cores"_a = plan.tensor_cores, "words"_a = plan.words, "width"_a = plan.width,
                  "units"_a = plan.units, "blocks"_a = plan.blocks, "slices"_a = plan.slices,
                  "columns"_a = plan.columns, "jobs"_a = plan.jobs, "first_owner"_a = plan.first_owner,
                  "microseconds"_a = plan.microseconds);
}

py::dict describe(const fc::Plan& plan) {
  constexpr const char* kNames[] = {"dots",        "few_rows",         "few_columns",
                                    "split_tiles", "persistent_tiles", "gemm"};
  return py::dict("strategy"_a = kNames[int(plan.strategy)], "shape"_a = plan.shape,
                  "tile_rows"_a = plan.tile_rows, "tile_columns"_a = plan.tile_columns,
                  "row_tiles"_a = plan.row_tiles, "column_tiles"_a = plan.column_tiles,
                  "splits"_a = plan.splits, "steps"_a = plan.steps, "depth_warps"_a = plan.depth_warps,
                  "lanes"_a = plan.lanes, "stages"_a = plan.stages, "microseconds"_a = plan.microseconds);
}

template <class Plan>
py::list describe(const std::vector<Plan>& plans) {
  py::list described;
  for (const Plan& plan : fastest_first(plans)) described.append(describe(plan));
  return described;
}

}  // namespace

void bind_plans(py::module_ plans) {
  py::class_<DeviceLimits>(plans, "Card")
      .def(py::init<int, int, int, decltype(DeviceLimits::resident_clusters), bool>())
      .def_readonly("capability", &DeviceLimits::capability)
      .def_readonly("sm_count", &DeviceLimits::sm_count)
      .def_readonly("shared_per_block", &DeviceLimits::shared_per_block)
      .def_readonly("resident_clusters", &DeviceLimits::resident_clusters)
      .def_property_readonly("has_wgmma", &DeviceLimits::has_wgmma);

  plans.attr("static_shared_bytes") = py::dict(
      "rows"_a = kRowStaticSharedBytes, "fc"_a = fc::kStaticSharedBytes, "gru"_a = gru::kStaticSharedBytes);
  plans.def("card_of", [](const at::Tensor& tensor) {
    DeviceLimits card{};
    ops::on_gpu(tensor, [&](Context& context) { card = context.device; });
    return card;
  });
  plans.def("softmax", [](Card card, int64_t outer, int64_t length, int64_t inner, at::ScalarType dtype,
                          bool backward) {
    const softmax::Problem problem{outer, length, inner, to_dtype(dtype), to_dtype(dtype)};
    return softmax::suits_rows(problem, backward) ? describe(softmax::plan_rows(problem, backward, card))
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
  plans.def("fc", [](Card card, int64_t m, int64_t k, int64_t n, at::ScalarType dtype, bool transposed,
                     bool activated) {
    const Matrix input{nullptr, m, k, k}, weight{nullptr, k, n, transposed ? k : n, transposed};
    return describe(fc::list_plans(
        {input, weight, to_dtype(dtype), activated ? Activation::Relu : Activation::Identity}, card));
  });
  plans.def("gru", [](Card card, int steps, int64_t batch, int hidden, int directions, at::ScalarType dtype,
                      bool allow_tf32, bool reset_after, bool backward, int64_t fusable_input_size) {
    const int padded = round_up(hidden, gru::size_multiple(to_dtype(dtype)));
    const gru::Problem problem{
        to_dtype(dtype), allow_tf32,
        reset_after,     backward,
        steps,           batch,
        steps * batch,   padded,
        directions,      round_up(fusable_input_size, gru::size_multiple(to_dtype(dtype)))};
    return describe(gru::list_plans(problem, card));
  });
}

}  // namespace paddle_ops
