#include "ops/norm/plan.h"

namespace paddle_ops::norm {
namespace {

RowShape shape_of(const Problem& problem) {
  return {problem.outer, problem.length, pack_width(problem.input_type, problem.output_type)};
}

}  // namespace

RowPlan plan_forward(const Problem& problem, const DeviceLimits& device) {
  const RowShape matrix = shape_of(problem);
  const int element_bytes =
      (problem.has_residual ? 3 : 1) * size_of(problem.input_type) + size_of(problem.output_type);
  return plan_rows(matrix, {matrix.width, element_bytes}, device);
}

RowPlan plan_backward(const Problem& problem, const DeviceLimits& device) {
  const RowLoad load{.element_bytes = 2 * size_of(problem.input_type) + size_of(problem.output_type),
                     .row_bytes = 2 * size_of(accumulator_of(problem.input_type)),
                     .staged_tensors = problem.has_residual ? 3 : 2};
  RowPlan plan = plan_persistent_rows(shape_of(problem), load, device);
  plan.reversed = plan.strategy != RowStrategy::Tile;
  return plan;
}

ColumnPlan plan_columns(const Problem& problem, const DeviceLimits& device) {
  return paddle_ops::plan_columns({problem.outer, problem.length, problem.inner}, size_of(problem.input_type),
                                  ColumnWork::Both, device);
}

bool has_few_rows(const RowPlan& plan) {
  // Up to here a thread adds up a column sooner than a second launch could.
  constexpr int kMostRows = 32, kMostElements = 1 << 20;
  const bool one_launch = plan.strategy == RowStrategy::Warp || plan.strategy == RowStrategy::Block ||
                          plan.strategy == RowStrategy::Cluster;
  return one_launch && plan.matrix.rows <= kMostRows &&
         plan.matrix.rows * plan.matrix.columns <= kMostElements;
}

}  // namespace paddle_ops::norm
