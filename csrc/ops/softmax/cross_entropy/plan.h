// In what shape cross-entropy runs. Forward only reduces, and backward only writes.
#pragma once

#include "api/cross_entropy.h"
#include "rows/column_plan.h"
#include "rows/plan.h"

namespace paddle_ops::cross_entropy {

// The plan where the inner size is 1.
inline StreamPlan plan_rows(const Problem& problem, const DeviceLimits& device) {
  return plan_streams({problem.outer, problem.classes, pack_width(problem.input_type, problem.input_type)},
                      device);
}

inline ColumnPlan plan_columns(const Problem& problem, bool backward, const DeviceLimits& device) {
  return paddle_ops::plan_columns({problem.outer, problem.classes, problem.inner},
                                  size_of(problem.input_type),
                                  backward ? ColumnWork::Writes : ColumnWork::Reduces, device);
}

}  // namespace paddle_ops::cross_entropy
