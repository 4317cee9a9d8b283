#include "common/column_sum.h"
#include "fc/fc.h"

namespace paddle_ops::fc {

void forward(Context& context, const ForwardParams& params) {
  const Problem& problem = params.problem;
  const Plan plan = plan_forward(problem, context.device);
  if (plan.strategy != Strategy::Gemm) return run_few_rows(context, params, plan);

  const Matrix sums{params.preactivation ? params.preactivation : params.output, problem.rows(), problem.columns(),
                    problem.columns()};
  ForwardParams rest = params;
  // Not relu too: some of cuBLASLt's kernels turn NaN into 0.
  const auto fuse_bias = [&] {
    const Gemm gemm(context, problem.input, problem.weight, sums,
                    {.dtype = problem.dtype, .allow_tf32 = problem.allow_tf32, .bias = params.bias});
    if (gemm.supported()) gemm.run();
    return gemm.supported();
  };
  if (problem.depth() > 0 && fuse_bias()) {
    rest.bias = nullptr;
  } else {
    multiply(context, problem.input, problem.weight, sums, {problem.dtype, problem.allow_tf32});
  }
  if (rest.bias || rest.problem.activation != Activation::Identity) run_epilogue(context, rest);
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
  if (params.grad_input) multiply(context, grad_sums, problem.weight.t(), {params.grad_input, m, k, k}, options);
  if (!params.grad_weight) return;
  if (params.grad_weight_transposed) {
    multiply(context, grad_sums.t(), problem.input, {params.grad_weight, n, k, k}, options);
  } else {
    multiply(context, problem.input.t(), grad_sums, {params.grad_weight, k, n, n}, options);
  }
}

}  // namespace paddle_ops::fc
