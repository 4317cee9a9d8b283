#include "ops/norm/types.cuh"

namespace paddle_ops::norm {

void forward(Context& context, const ForwardParams& params) {
  if (params.problem.inner > 1)
    return run_columns(context, params, plan_columns(params.problem, context.device));
  const RowPlan plan = plan_forward(params.problem, context.device);
  with_float_type(params.problem.input_type, [&]<class In>() { run_forward<In>(context, params, plan); });
}

}  // namespace paddle_ops::norm
