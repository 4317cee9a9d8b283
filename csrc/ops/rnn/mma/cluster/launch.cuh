// From a Plan to the MMA kernel that it names.
#pragma once

#include "ops/rnn/cells/built_in.cuh"
#include "ops/rnn/layers/own_kernel.h"
#include "ops/rnn/layers/strategies.h"
#include "ops/rnn/mma/cluster/kernel.cuh"
#include "runtime/launch.cuh"

namespace paddle_ops::rnn {

template <class Recurrence>
void run_mma(Context& context, Pipeline<Recurrence> pipeline, const Plan& plan) {
  constexpr bool kBackward = std::is_same_v<Recurrence, BackwardRecurrence>;
  const Recurrence& first = pipeline.stages[0];
  const std::string name = kernel_name(first.layer, kBackward ? "grad_persistent_mma" : "persistent_mma");
  if (plan.layers > 1) {
    const size_t bytes = (1 + plan.jobs * plan.layers) * kCountersPerTeam * sizeof(unsigned);
    pipeline.counters = static_cast<unsigned*>(context.scratch(bytes));
    fill_bytes(context, pipeline.counters, bytes, 0);
  }
  const auto run = [&](void (*kernel)(Pipeline<Recurrence>, Plan)) {
    launch(context, name.c_str(), kernel, launch_shape_of(plan, first.window), pipeline, plan);
  };
  if (first.layer.cell_shape.is_own) {
    return run(own_kernel(context, first.layer, "mma/cluster/kernel.cuh",
                          instance("mma_cluster", "Own", name_of(first), plan.mma.kernel)));
  }
  with_cell(first.layer.cell, [&]<class Cell>() {
    if constexpr (Cell::shape().exchanges() == 1) {
      const auto kernels = []<int... kKernel>(std::integer_sequence<int, kKernel...>) {
        return std::array{mma_cluster<Cell, Recurrence, kKernel>...};
      }(std::make_integer_sequence<int, std::size(kMmaKernels)>());
      run(kernels[plan.mma.kernel]);
    }
  });
}

}  // namespace paddle_ops::rnn
