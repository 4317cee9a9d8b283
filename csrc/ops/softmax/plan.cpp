#include "ops/softmax/plan.h"

namespace paddle_ops::softmax {

namespace {

RowShape shape_of(const Problem& problem) {
  return {problem.outer * problem.inner,
          problem.length,
          pack_width(problem.input_type, problem.output_type),
          int(problem.inner),
          problem.misaligned,
          problem.batch_invariant};
}

RowLoad load_of(const Problem& problem, bool backward) {
  return {backward ? kBackwardValuesPerPack : shape_of(problem).width,
          size_of(problem.input_type) + (backward ? 2 : 1) * size_of(problem.output_type)};
}

}  // namespace

bool suits_rows(const Problem& problem, bool backward, const DeviceLimits& device) {
  constexpr int kMostInner = 1 << 12;  // no tile holds more
  return problem.inner <= kMostInner &&
         paddle_ops::suits_rows(shape_of(problem), load_of(problem, backward), device);
}

RowPlan plan_rows(const Problem& problem, bool backward, const DeviceLimits& device) {
  RowPlan plan = paddle_ops::plan_rows(shape_of(problem), load_of(problem, backward), device);
  plan.reversed = backward && plan.strategy != RowStrategy::Tile;
  return plan;
}

ColumnPlan plan_columns(const Problem& problem, const DeviceLimits& device) {
  return paddle_ops::plan_columns(
      {problem.outer, problem.length, problem.inner, problem.misaligned, problem.batch_invariant},
      size_of(problem.input_type), ColumnWork::Both, device);
}

}  // namespace paddle_ops::softmax
