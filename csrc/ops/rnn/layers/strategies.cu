#include "ops/rnn/layers/strategies.h"
#include "ops/shared/transpose.h"
#include "runtime/launch.cuh"

namespace paddle_ops::rnn {

BackwardRecurrence for_persistent(Context& context, BackwardRecurrence params, const Plan& plan) {
  if (!plan.is_sliced()) return params;
  Layer& layer = params.layer;
  const int64_t hidden = layer.hidden;
  const int gates = layer.cell_shape.gates;
  for (int d = 0; d < layer.directions; ++d) {
    const void*& weight = layer.parameters[d].weight_hh;
    const MatrixView gate{weight, hidden, hidden, hidden, false, hidden * hidden};
    void* room = context.scratch(gates * column_major_bytes(hidden, hidden, layer.dtype));
    weight = to_column_major(context, layer.dtype, gate, room, gates).data;
  }
  return params;
}

template <class Recurrence>
void run_persistent(Context& context, const Recurrence& params, const Plan& plan) {
  if (plan.strategy == Strategy::Mma) return run_mma(context, Pipeline<Recurrence>{{params}}, plan);
  if (plan.strategy == Strategy::MmaGrid) return run_mma_grid(context, params, plan);
  if constexpr (std::is_same_v<Recurrence, ForwardRecurrence>) {
    if (plan.strategy == Strategy::MmaWide) return run_mma_wide(context, params, plan);
  }
  using enum DType;
  with_constant<Float16, BFloat16, Float32, Float64>(
      params.layer.dtype, [&]<DType kType>() { run_sliced<kType>(context, params, plan); });
}

template <class Recurrence>
bool run_recurrence(Context& context, const Recurrence& params, const Plan& plan) {
  const ScratchScope scope(context);
  const auto run_stepwise = [&] {
    prepare_stepwise(context, params)(0, params.layer.sequences.steps, [] {});
  };
  if (plan.strategy == Strategy::Stepwise) return run_stepwise(), true;
  try {
    return run_persistent(context, for_persistent(context, params, plan), plan), true;
  } catch (const NotResident&) {
    return run_stepwise(), false;
  }
}

template void run_persistent(Context&, const ForwardRecurrence&, const Plan&);
template void run_persistent(Context&, const BackwardRecurrence&, const Plan&);
template bool run_recurrence(Context&, const ForwardRecurrence&, const Plan&);
template bool run_recurrence(Context&, const BackwardRecurrence&, const Plan&);

}  // namespace paddle_ops::rnn
