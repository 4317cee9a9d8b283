// From a Plan to the MMA grid kernel that it names.
#include "ops/rnn/cells/built_in.cuh"
#include "ops/rnn/layers/launch_teams.cuh"
#include "ops/rnn/layers/own_kernel.h"
#include "ops/rnn/mma/grid/kernel.cuh"

namespace paddle_ops::rnn {

template <class Recurrence>
void run_mma_grid(Context& context, const Recurrence& params, const Plan& plan) {
  constexpr bool kBackward = std::is_same_v<Recurrence, BackwardRecurrence>;
  const std::string name =
      kernel_name(params.layer, kBackward ? "grad_persistent_mma_grid" : "persistent_mma_grid");
  const MmaGridShape shape{params.layer.cell_shape, kBackward, round_up(params.layer.hidden, kGridDepthStep),
                           plan.split};
  const auto run = [&](void (*kernel)(Recurrence, Plan, unsigned, char*)) {
    launch_teams(context, name.c_str(), kernel, params, plan,
                 shape.team_bytes(ceil_div(plan.columns, kMmaColumns)), 0);
  };
  if (shape.cell.is_own) {
    const std::string split = "Split(" + std::to_string(int(shape.split)) + ")";
    return run(own_kernel(context, params.layer, "mma/grid/kernel.cuh",
                          instance("mma_grid", "Own", name_of(params), shape.depth, split)));
  }
  with_cell(params.layer.cell, [&]<class Cell>() {
    if constexpr (Cell::shape().exchanges() == 1) {
      if (shape.split == Split::Weights)
        return run(mma_grid<Cell, Recurrence, kGridDepthStep, Split::Weights>);
      with_constant<256, 512, 768, kMostGridDepth>(
          shape.depth, [&]<int kDepth>() { run(mma_grid<Cell, Recurrence, kDepth, Split::None>); });
    }
  });
}

template void run_mma_grid(Context&, const ForwardRecurrence&, const Plan&);
template void run_mma_grid(Context&, const BackwardRecurrence&, const Plan&);

}  // namespace paddle_ops::rnn
