#include "ops/fc/kernels.h"
#include "ops/shared/column_sum.h"
#include "ops/shared/repack.h"
#include "runtime/gemm.h"

namespace paddle_ops::fc {

namespace {

// result = a @ b + bias, for a contiguous result. cuBLASLt could apply relu too, but some of its kernels turn
// NaN into 0. With `accumulate`, what the result holds takes the place of a bias.
void multiply_and_add(Context& context, const Problem& problem, const MatrixView& a, const MatrixView& b,
                      const void* bias, void* result, bool accumulate) {
  const MatrixView sums{result, a.rows, b.columns, b.columns};
  GemmOptions options{.dtype = problem.dtype, .allow_tf32 = problem.allow_tf32, .accumulate = accumulate};
  if (bias && a.columns > 0) {
    const Gemm gemm(context, a, b, sums,
                    {.dtype = problem.dtype, .allow_tf32 = problem.allow_tf32, .bias = bias});
    if (gemm.supported()) return gemm.run();
  }
  if (bias) {
    Repacker repacker(context, problem.dtype);
    repacker.repeat(bias, result, sums.rows, sums.columns);
    repacker.run();
    options.accumulate = true;
  }
  multiply(context, a, b, sums, options);
}

// Multiplies copies that are padded with zeros where that pays.
void multiply_padded(Context& context, const Problem& problem, const MatrixView& a, const MatrixView& b,
                     const void* bias, void* result, bool accumulate = false) {
  const auto padding = plan_padding(a, b, problem.dtype, problem.allow_tf32, context.device);
  if (!padding || (accumulate && padding->copies_result))
    return multiply_and_add(context, problem, a, b, bias, result, accumulate);
  const int64_t m = padding->rows, k = padding->depth, n = padding->columns;
  const ScratchScope scope(context);
  Repacker before(context, problem.dtype), after(context, problem.dtype);
  const MatrixView padded_a = before.padded(a, m, k), padded_b = before.padded(b, k, n);
  bias = before.resized(bias, {1, 1, b.columns}, {1, 1, n});
  result = after.staged_for(result, {1, m, n}, {1, a.rows, b.columns});
  before.run();
  multiply_and_add(context, problem, padded_a, padded_b, bias, result, accumulate);
  after.run();
}

ForwardParams with_aligned_operands(Context& context, ForwardParams params) {
  Repacker repacker(context, params.problem.dtype);
  for (MatrixView* matrix : {&params.problem.input, &params.problem.weight})
    *matrix = repacker.padded(*matrix, matrix->rows, matrix->columns);
  repacker.run();
  return params;
}

}  // namespace

void forward(Context& context, const ForwardParams& params) {
  const Problem& problem = params.problem;
  const Plan plan = plan_forward(problem, context.device, context.plan_rank);
  switch (plan.strategy) {
    case Strategy::Dots: return run_dots(context, params, plan);
    case Strategy::FewRows:
    case Strategy::FewColumns: return run_skinny(context, params, plan);
    case Strategy::SplitTiles: return run_split_tiles(context, with_aligned_operands(context, params), plan);
    case Strategy::PersistentTiles:
      return run_persistent_tiles(context, with_aligned_operands(context, params), plan);
    case Strategy::Gemm:
      multiply_padded(context, problem, problem.input, problem.weight, params.bias,
                      params.preactivation ? params.preactivation : params.output);
      if (problem.activation != Activation::Identity) run_epilogue(context, params);
  }
}

void gated_forward(Context& context, const GatedParams& params) {
  if (const auto plan = plan_gated(params, context.device, context.plan_rank))
    return run_gated_skinny(context, params, *plan);
  Problem problem = params.problem;
  problem.activation = Activation::Identity;
  void* up_output = params.up_output
                        ? params.up_output
                        : context.scratch(problem.rows() * problem.columns() * size_of(problem.dtype));
  forward(context, {problem, params.bias, params.preactivation ? params.preactivation : params.output});
  problem.weight = params.up_weight;
  forward(context, {problem, params.up_bias, up_output});
  run_epilogue(context, params, up_output);
}

void backward(Context& context, const BackwardParams& params) {
  const Problem& problem = params.problem;
  const int64_t m = problem.rows(), n = problem.columns();
  MatrixView grad_sums{params.grad_output, m, n, n};
  if (n > 0 && problem.activation != Activation::Identity) {
    void* buffer = context.scratch(m * n * size_of(problem.dtype));
    run_epilogue_backward(context, params, buffer);
    grad_sums.data = buffer;
  } else if (n > 0 && params.grad_bias) {
    sum_columns_into(context, params.grad_output, m, n, problem.dtype, params.grad_bias);
  }

  if (params.grad_input)
    multiply_padded(context, problem, grad_sums, problem.weight.t(), nullptr, params.grad_input,
                    params.adds_to_grad_input);
  if (!params.grad_weight) return;
  if (params.grad_weight_transposed) {
    multiply_padded(context, problem, grad_sums.t(), problem.input, nullptr, params.grad_weight);
  } else {
    multiply_padded(context, problem, problem.input.t(), grad_sums, nullptr, params.grad_weight);
  }
}

}  // namespace paddle_ops::fc
