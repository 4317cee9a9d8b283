#include "common/launch.cuh"
#include "common/repack.h"
#include "gru/recurrence.h"

namespace paddle_ops::gru {
namespace {

ForwardRecurrence for_persistent(Context&, const ForwardRecurrence& params) { return params; }

BackwardRecurrence for_persistent(Context& context, BackwardRecurrence params) {
  Layer& layer = params.layer;
  Repacker repacker(context, layer.dtype);
  for (int d = 0; d < layer.directions; ++d) {
    layer.parameters[d].weight_hh =
        repacker.transposed(layer.parameters[d].weight_hh, {3, layer.hidden, layer.hidden});
  }
  repacker.run();
  return params;
}

template <class Recurrence>
void plan_and_run(Context& context, const Recurrence& params) {
  const Layer& layer = params.layer;
  const Problem problem{layer.dtype,
                        layer.allow_tf32,
                        layer.cell.reset_after,
                        std::is_same_v<Recurrence, BackwardRecurrence>,
                        layer.sequences.steps,
                        layer.sequences.batch,
                        layer.sequences.rows,
                        layer.hidden,
                        layer.directions};
  const std::vector<Plan> plans = rank_plans(problem, context.device);
  const Plan& plan = plans[context.plan_rank % plans.size()];
  if (plan.strategy == Strategy::Stepwise) return run_stepwise(context, params);
  try {
    const Recurrence prepared = for_persistent(context, params);
    switch (layer.dtype) {
      case DType::Float16: return run_persistent<DType::Float16>(context, prepared, plan);
      case DType::BFloat16: return run_persistent<DType::BFloat16>(context, prepared, plan);
      default: return run_persistent<DType::Float32>(context, prepared, plan);
    }
  } catch (const NotResident&) {
    run_stepwise(context, params);
  }
}

}  // namespace

void run_recurrence(Context& context, const ForwardRecurrence& params) { plan_and_run(context, params); }
void run_recurrence(Context& context, const BackwardRecurrence& params) { plan_and_run(context, params); }

}  // namespace paddle_ops::gru
