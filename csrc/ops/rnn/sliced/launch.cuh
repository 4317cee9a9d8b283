// From a Plan to the persistent kernel that it names.
#pragma once

#include "ops/rnn/cells/built_in.cuh"
#include "ops/rnn/layers/launch_teams.cuh"
#include "ops/rnn/layers/own_kernel.h"
#include "ops/rnn/sliced/kernel.cuh"

namespace paddle_ops::rnn {

inline const char* persistent_name(Strategy strategy, bool backward) {
  switch (strategy) {
    case Strategy::Warp: return backward ? "grad_persistent_warp" : "persistent_warp";
    case Strategy::Block: return backward ? "grad_persistent_block" : "persistent_block";
    case Strategy::Cluster: return backward ? "grad_persistent_cluster" : "persistent_cluster";
    default: return backward ? "grad_persistent_grid" : "persistent_grid";
  }
}

// Calls `body.operator()<Matrix>()` with the plan's Matrix.
template <class T, MatrixShape kShape, class Body>
  requires(sizeof(T) == 8)
void with_matrix(const Plan&, Body&& body) {
  body.template
  operator()<TeamMatrix<T, FmaProduct<T, few_weight_registers(kShape.gates), kShape>, 1, kShape>>();
}

template <class T, MatrixShape kShape, class Body>
  requires(sizeof(T) < 8)
void with_matrix(const Plan& plan, Body&& body) {
  constexpr bool kFloat = std::is_same_v<T, float>;
  if (plan.strategy == Strategy::Warp) {
    return with_constant<kFloat ? 4 : 8, 8, 16, 32, max_warp_units(kShape.gates)>(
        plan.units, [&]<int kUnits>() { body.template operator()<WarpMatrix<T, kUnits, kShape>>(); });
  }
  with_constant<few_weight_registers(kShape.gates), many_weight_registers(kShape.gates)>(
      plan.words, [&]<int kWords>() {
        with_constant<false, true>(plan.tensor_cores, [&]<bool kTensorCores>() {
          using Product =
              std::conditional_t<kTensorCores, MmaProduct<T, kWords, kShape>, FmaProduct<T, kWords, kShape>>;
          constexpr int kWidest = widest_owner(kShape.gates, kWords, kTensorCores, kFloat);
          with_constant<narrowest_owner(kTensorCores), kWidest>(plan.width, [&]<int kWidth>() {
            body.template operator()<TeamMatrix<T, Product, kWidth, kShape>>();
          });
        });
      });
}

// That Matrix in text, for an own cell, which has no Warp strategy.
inline std::string matrix_instance(const Plan& plan, DType dtype, MatrixShape shape) {
  const std::string counts =
      "MatrixShape{" + std::to_string(shape.gates) + (shape.backward ? ", true}" : ", false}");
  const std::string product =
      instance(plan.tensor_cores ? "MmaProduct" : "FmaProduct", element_name(dtype), plan.words, counts);
  return instance("TeamMatrix", element_name(dtype), product, plan.width, counts);
}

template <DType kType, class Recurrence>
void run_sliced(Context& context, const Recurrence& params, const Plan& plan) {
  using T =
      std::conditional_t<kType == DType::Float16, half,
                         std::conditional_t<kType == DType::BFloat16, bfloat16,
                                            std::conditional_t<kType == DType::Float32, float, double>>>;
  constexpr bool kBackward = std::is_same_v<Recurrence, BackwardRecurrence>;
  constexpr bool kHasUsualCopy = sizeof(T) < 8;  // beside float64's exponentials a few branches do not count
  const std::string name = kernel_name(params.layer, persistent_name(plan.strategy, kBackward));
  const bool is_usual = kHasUsualCopy && Options::of(params.layer, plan).are_usual();
  const auto run = [&](void (*kernel)(Recurrence, Plan, unsigned, char*)) {
    launch_teams(context, name.c_str(), kernel, params, plan, plan.l2.bytes(),
                 plan.l2.is_polled ? uint8_t(kUnwritten) : 0);
  };
  if (const CellShape& cell = params.layer.cell_shape; cell.is_own) {
    const std::string matrix = matrix_instance(plan, kType, {cell.gates, kBackward});
    return run(
        own_kernel(context, params.layer, "sliced/kernel.cuh",
                   instance("persistent", element_name(kType), "Own", matrix, is_usual, name_of(params))));
  }
  with_cell(params.layer.cell, [&]<class Cell>() {
    with_matrix<T, MatrixShape{Cell::shape().gates, kBackward}>(plan, [&]<class Matrix>() {
      run(is_usual ? persistent<T, Cell, Matrix, kHasUsualCopy, Recurrence>
                   : persistent<T, Cell, Matrix, false, Recurrence>);
    });
  });
}

}  // namespace paddle_ops::rnn
