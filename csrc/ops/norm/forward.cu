#include "ops/norm/types.cuh"

namespace paddle_ops::norm {

void forward(Context& context, const ForwardParams& params) {
  if (!suits_rows(params.problem, context.device))
    return run_columns(context, with_aligned_input(context, params),
                       plan_columns(params.problem, context.device));
  const RowPlan plan = plan_forward(params.problem, context.device);
  const ForwardParams own = plan.strategy == RowStrategy::Tile ? params : with_aligned_input(context, params);
  with_float_type(params.problem.input_type, [&]<class In>() { run_forward<In>(context, own, plan); });
}

}  // namespace paddle_ops::norm
