#include "ops/norm/plan.h"
#include "ops/shared/column_sum.h"

namespace paddle_ops::norm {

void backward(Context& context, const BackwardParams& params) {
  const Problem& problem = params.problem;
  const RowPlan plan = plan_backward(problem, context.device);
  const DType real = accumulator_of(problem.input_type);
  const int64_t teams = plan.teams(), columns = problem.columns;
  const bool folds = (params.grad_weight || params.grad_bias) && !has_few_rows(plan);
  void* partials = folds ? context.scratch(teams * 2 * columns * size_of(real)) : nullptr;
  (plan.strategy == RowStrategy::Tile ? run_backward_tiles : run_backward_persistent)(context, params, plan,
                                                                                      partials);
  if (!folds) return;
  const FoldJob jobs[] = {
      {{partials, teams, 2 * columns}, columns, params.grad_weight},
      {{advance(partials, real, columns), teams, 2 * columns}, columns, params.grad_bias}};
  fold(context, problem.parameter_type, jobs);
}

}  // namespace paddle_ops::norm
