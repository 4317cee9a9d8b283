// Which kernels run a norm, and in what shape.
#pragma once

#include "api/norm.h"
#include "ops/cast/plan.h"
#include "rows/column_plan.h"
#include "rows/plan.h"

namespace paddle_ops::norm {

// Only the tiles read a misaligned input in place.
template <class Params>
Params with_aligned_input(Context& context, Params params) {
  const Problem& problem = params.problem;
  params.input = cast::aligned(context, params.input, problem.input_type,
                               problem.outer * problem.length * problem.inner);
  return params;
}

// ---- A row lies along the last axis.

bool suits_rows(const Problem& problem, const DeviceLimits& device);
RowPlan plan_forward(const Problem& problem, const DeviceLimits& device);
RowPlan plan_backward(const Problem& problem, const DeviceLimits& device);

// Each type has a file in instances/: together they would take longer than the rest of a parallel build.
template <class In>
void run_forward(Context& context, const ForwardParams& params, const RowPlan& plan);

// Each team writes its sums of both parameters' gradients to `partials`, [teams, 2, columns], unless that is
// null.
void run_backward_tiles(Context& context, const BackwardParams& params, const RowPlan& plan, void* partials);
// Without `partials` it writes any parameters' gradients itself, which is for `has_few_rows`.
void run_backward_persistent(Context& context, const BackwardParams& params, const RowPlan& plan,
                             void* partials);
bool has_few_rows(const RowPlan& plan);

// ---- Otherwise a row is one of the tensor's columns.

ColumnPlan plan_columns(const Problem& problem, const DeviceLimits& device);
void run_columns(Context& context, const ForwardParams& params, const ColumnPlan& plan);
// `partials` is as above, with a row for each warp's width of columns.
void run_columns(Context& context, const BackwardParams& params, const ColumnPlan& plan, void* partials);
constexpr int64_t count_partial_rows(const ColumnPlan& plan) {
  return plan.tiles * ceil_div(plan.across, kWarpSize);
}

}  // namespace paddle_ops::norm
