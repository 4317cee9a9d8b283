#include "ops/norm/plan.h"
#include "ops/shared/column_sum.h"

namespace paddle_ops::norm {
namespace {

// Runs `kernel(partials)`, and adds up the `count` partial rows that it writes.
template <class Kernel>
void run_and_fold(Context& context, const BackwardParams& params, int64_t count, Kernel kernel) {
  // A fold has a few threads to a column, which is enough for a persistent grid's rows. The column kernel can
  // write many more, and beyond this a launch that uses the whole card comes first.
  constexpr int kMostFoldedRows = 1024;
  if (!params.grad_weight && !params.grad_bias) return kernel(nullptr);
  const DType real = accumulator_of(params.problem.input_type);
  const int64_t length = params.problem.length;
  void* written = context.scratch(count * 2 * length * size_of(real));
  kernel(written);
  const PartialRows weight = params.problem.inner > 1 && count > kMostFoldedRows
                                 ? sum_columns(context, written, count, 2 * length, real)
                                 : PartialRows{written, count, 2 * length};
  const PartialRows bias{advance(weight.data, real, length), weight.count, weight.stride};
  const FoldJob jobs[] = {{weight, length, params.grad_weight}, {bias, length, params.grad_bias}};
  fold(context, params.problem.parameter_type, jobs);
}

}  // namespace

void backward(Context& context, const BackwardParams& params) {
  if (params.problem.inner > 1) {
    const ColumnPlan plan = plan_columns(params.problem, context.device);
    return run_and_fold(context, params, count_partial_rows(plan),
                        [&](void* partials) { run_columns(context, params, plan, partials); });
  }
  const RowPlan plan = plan_backward(params.problem, context.device);
  if (has_few_rows(plan)) return run_backward_persistent(context, params, plan, nullptr);
  const auto run = plan.strategy == RowStrategy::Tile ? run_backward_tiles : run_backward_persistent;
  run_and_fold(context, params, plan.teams(), [&](void* partials) { run(context, params, plan, partials); });
}

}  // namespace paddle_ops::norm
