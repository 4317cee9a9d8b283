// Which kernels run a layer norm, and in what shape.
#pragma once

#include "api/norm.h"
#include "rows/plan.h"

namespace paddle_ops::norm {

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

}  // namespace paddle_ops::norm
