#include "ops/norm/plan.h"

namespace paddle_ops::norm {
namespace {

RowShape shape_of(const Problem& problem) {
  const int width = pack_width(problem.input_type, problem.output_type);
  // Ragged rows may need the column kernel to be invariant, and that takes no residual.
  const bool can_be_invariant = !problem.has_residual || problem.length % width == 0;
  return {.rows = problem.outer,
          .columns = problem.length,
          .width = width,
          .batch_invariant = problem.batch_invariant && can_be_invariant};
}

RowLoad backward_load(const Problem& problem) {
  return {.element_bytes = 2 * size_of(problem.input_type) + size_of(problem.output_type),
          .row_bytes = 2 * size_of(accumulator_of(problem.input_type)),
          .staged_tensors = problem.has_residual ? 3 : 2};
}

}  // namespace

bool suits_rows(const Problem& problem, const DeviceLimits& device) {
  return problem.inner == 1 && paddle_ops::suits_rows(shape_of(problem), backward_load(problem), device);
}

RowPlan plan_forward(const Problem& problem, const DeviceLimits& device) {
  const RowShape matrix = shape_of(problem);
  const int element_bytes =
      (problem.has_residual ? 3 : 1) * size_of(problem.input_type) + size_of(problem.output_type);
  return plan_rows(matrix,
                   {.values_per_pack = matrix.width,
                    .element_bytes = element_bytes,
                    .stays_packed = matrix.width == kWidestFloatPack},
                   device);
}

RowPlan plan_backward(const Problem& problem, const DeviceLimits& device) {
  RowPlan plan = plan_persistent_rows(shape_of(problem), backward_load(problem), device);
  plan.reversed = plan.strategy != RowStrategy::Tile;
  return plan;
}

ColumnPlan plan_columns(const Problem& problem, const DeviceLimits& device) {
  const ColumnShape tensor{.outer = problem.outer,
                           .length = problem.length,
                           .inner = problem.inner,
                           .batch_invariant = problem.batch_invariant};
  return paddle_ops::plan_columns(tensor, size_of(problem.input_type), ColumnWork::Both, device);
}

bool has_few_rows(const RowPlan& plan) {
  // Up to here a thread adds up a column sooner than a second launch could. It takes an rsqrt for each row,
  // which in float64 is a chain of instructions.
  constexpr int kMostElements = 1 << 20, kMostRows = 32, kMostDoubleRows = 8;
  const bool is_double = plan.matrix.width == pack_width(DType::Float64, DType::Float64);
  const bool one_launch = plan.strategy == RowStrategy::Warp || plan.strategy == RowStrategy::Block ||
                          plan.strategy == RowStrategy::Cluster;
  return one_launch && plan.matrix.rows <= (is_double ? kMostDoubleRows : kMostRows) &&
         plan.matrix.rows * plan.matrix.columns <= kMostElements;
}

}  // namespace paddle_ops::norm
