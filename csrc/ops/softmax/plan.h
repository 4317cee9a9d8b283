// Which kernel runs a softmax, and in what shape.
#pragma once

#include "api/softmax.h"
#include "rows/column_plan.h"
#include "rows/plan.h"

namespace paddle_ops::softmax {

// ---- The axis is a row: the last, or a short one before a short inner axis.

// The backward pass keeps two packs as they were loaded, which is eight registers at most.
constexpr int kBackwardValuesPerPack = 8;

bool suits_rows(const Problem& problem, bool backward, const DeviceLimits& device);
RowPlan plan_rows(const Problem& problem, bool backward, const DeviceLimits& device);
void run_rows(Context& context, const ForwardParams& params, const RowPlan& plan);
void run_rows(Context& context, const BackwardParams& params, const RowPlan& plan);

// ---- Otherwise the axis is a column, and neighbouring threads take neighbouring columns.

ColumnPlan plan_columns(const Problem& problem, const DeviceLimits& device);
void run_columns(Context& context, const ForwardParams& params, const ColumnPlan& plan);
void run_columns(Context& context, const BackwardParams& params, const ColumnPlan& plan);

}  // namespace paddle_ops::softmax
