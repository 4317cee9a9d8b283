#include "common/column_sum.h"
#include "common/repack.h"
#include "fc/fc.h"

namespace paddle_ops::fc {

namespace {

// The bias must join the sum before that is rounded. cuBLASLt's own epilogue does so for aligned operands.
// It could apply relu too, but some of its kernels turn NaN into 0.
void multiply_and_add_bias(Context& context, const Problem& problem, const void* bias, void* result) {
  const Matrix sums{result, problem.rows(), problem.columns(), problem.columns()};
  GemmOptions options{problem.dtype, problem.allow_tf32};
  const auto packed = [&](const Matrix& matrix) { return matrix.moves_in_packs(problem.dtype); };
  if (bias && problem.depth() > 0 && packed(problem.input) && packed(problem.weight) && packed(sums)) {
    const Gemm gemm(context, problem.input, problem.weight, sums,
                    {.dtype = problem.dtype, .allow_tf32 = problem.allow_tf32, .bias = bias});
    if (gemm.supported()) return gemm.run();
  }
  if (bias) {
    Repacker repacker(context, problem.dtype);
    repacker.repeat(bias, result, sums.rows, sums.columns);
    repacker.run();
    options.accumulate = true;
  }
  multiply(context, problem.input, problem.weight, sums, options);
}

}  // namespace

void forward(Context& context, const ForwardParams& params) {
  const Plan plan = plan_forward(params.problem, context.device);
  if (plan.strategy != Strategy::Gemm) return run_few_rows(context, params, plan);
  multiply_and_add_bias(context, params.problem, params.bias,
                        params.preactivation ? params.preactivation : params.output);
  if (params.problem.activation != Activation::Identity) run_epilogue(context, params);
}

void backward(Context& context, const BackwardParams& params) {
  const Problem& problem = params.problem;
  const int64_t m = problem.rows(), k = problem.depth(), n = problem.columns();
  Matrix grad_sums{params.grad_output, m, n, n};
  if (n > 0 && problem.activation != Activation::Identity) {
    void* buffer = context.scratch(m * n * size_of(problem.dtype));
    run_epilogue_backward(context, params, buffer);
    grad_sums.data = buffer;
  } else if (n > 0 && params.grad_bias) {
    const FoldJob job{sum_columns(context, params.grad_output, m, n, problem.dtype), n, params.grad_bias};
    fold(context, problem.dtype, {&job, 1});
  }

  const GemmOptions options{problem.dtype, problem.allow_tf32};
  if (params.grad_input)
    multiply(context, grad_sums, problem.weight.t(), {params.grad_input, m, k, k}, options);
  if (!params.grad_weight) return;
  if (params.grad_weight_transposed) {
    multiply(context, grad_sums.t(), problem.input, {params.grad_weight, n, k, k}, options);
  } else {
    multiply(context, problem.input.t(), grad_sums, {params.grad_weight, k, n, n}, options);
  }
}

}  // namespace paddle_ops::fc
