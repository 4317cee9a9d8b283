// From a Plan to the persistent kernel that it names.
#pragma once

#include "ops/rnn/matrix/team.cuh"
#include "ops/rnn/matrix/warp.cuh"
#include "ops/rnn/persistent/kernel.cuh"
#include "runtime/launch.cuh"

namespace paddle_ops::rnn {

inline const char* persistent_name(Strategy strategy, bool backward) {
  switch (strategy) {
    case Strategy::Warp: return backward ? "gru_grad_persistent_warp" : "gru_persistent_warp";
    case Strategy::Block: return backward ? "gru_grad_persistent_block" : "gru_persistent_block";
    case Strategy::Cluster: return backward ? "gru_grad_persistent_cluster" : "gru_persistent_cluster";
    default: return backward ? "gru_grad_persistent_grid" : "gru_persistent_grid";
  }
}

// Calls `body.operator()<Matrix>()` with the plan's Matrix.
template <class T, MatrixShape kShape, class Body>
void with_matrix(const Plan& plan, Body&& body) {
  constexpr bool kFloat = std::is_same_v<T, float>;
  if (plan.strategy == Strategy::Warp) {
    return with_constant<kFloat ? 4 : 8, 8, 16, 32, 64>(
        plan.units, [&]<int kUnits>() { body.template operator()<WarpMatrix<T, kUnits, kShape>>(); });
  }
  with_constant<kLightWords, kHeavyWords>(plan.words, [&]<int kWords>() {
    if (plan.tensor_cores) {
      with_constant<2, 4>(plan.width, [&]<int kWidth>() {
        body.template operator()<TeamMatrix<T, MmaProduct<T, kWords, kShape>, kWidth, kShape>>();
      });
    } else {
      with_constant<1, kFloat ? 4 : 1>(plan.width, [&]<int kWidth>() {
        body.template operator()<TeamMatrix<T, FmaProduct<T, kWords, kShape>, kWidth, kShape>>();
      });
    }
  });
}

template <DType kType, class Recurrence>
void run_persistent(Context& context, const Recurrence& params, const Plan& plan) {
  using T = std::conditional_t<kType == DType::Float16, half,
                               std::conditional_t<kType == DType::BFloat16, bfloat16, float>>;
  constexpr bool kBackward = std::is_same_v<Recurrence, BackwardRecurrence>;
  char* exchange = nullptr;
  if (plan.strategy == Strategy::Grid) {
    const size_t bytes = plan.jobs * exchange_bytes(plan);
    exchange = static_cast<char*>(context.scratch(bytes));
    fill_bytes(context, exchange, bytes, 0);
  }
  LaunchShape shape = plan.shape;
  // A lone block or cluster that starts while the kernel before it still runs takes no SM that it needs.
  shape.starts_early = plan.shape.grid == plan.shape.cluster;
  with_cell(params.layer.cell, [&]<class Cell>() {
    with_matrix<T, MatrixShape{Cell::shape().gates, kBackward}>(plan, [&]<class Matrix>() {
      for (int64_t job = 0; job < plan.jobs; job += shape.grid / plan.blocks) {
        shape.grid = std::min(shape.grid, (plan.jobs - job) * plan.blocks);
        launch(context, persistent_name(plan.strategy, kBackward), persistent<T, Cell, Matrix, Recurrence>,
               shape, params, plan, job, exchange + job * exchange_bytes(plan));
      }
    });
  });
}

}  // namespace paddle_ops::rnn
