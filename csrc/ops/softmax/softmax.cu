#include "ops/softmax/plan.h"

namespace paddle_ops::softmax {
namespace {

template <class Params>
void run(Context& context, const Params& params, bool backward) {
  if (suits_rows(params.problem, backward, context.device)) {
    run_rows(context, params, plan_rows(params.problem, backward, context.device));
  } else {
    run_columns(context, params, plan_columns(params.problem, context.device));
  }
}

}  // namespace

void forward(Context& context, const ForwardParams& params) { run(context, params, false); }
void backward(Context& context, const BackwardParams& params) { run(context, params, true); }

}  // namespace paddle_ops::softmax
