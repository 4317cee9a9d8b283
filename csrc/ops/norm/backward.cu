#include "ops/norm/plan.h"
#include "ops/shared/column_sum.h"

namespace paddle_ops::norm {
namespace {

// Runs `kernel(partials)`, and adds up the `count` partial rows that it writes. A fold has only a few threads
// to a column, so `sums_first` puts a launch that uses the whole card before it.
template <class Kernel>
void run_and_fold(Context& context, const BackwardParams& params, int64_t count, Kernel kernel,
                  bool sums_first = false) {
  if (!params.grad_weight && !params.grad_bias) return kernel(nullptr);
  const DType real = accumulator_of(params.problem.input_type);
  const int64_t length = params.problem.length;
  void* written = context.scratch(count * 2 * length * size_of(real));
  kernel(written);
  const PartialRows weight = sums_first ? sum_columns(context, written, count, 2 * length, real)
                                        : PartialRows{written, count, 2 * length};
  const PartialRows bias{advance(weight.data, real, length), weight.count, weight.stride};
  const FoldJob jobs[] = {{weight, length, params.grad_weight}, {bias, length, params.grad_bias}};
  fold(context, params.problem.parameter_type, jobs);
}

}  // namespace

void backward(Context& context, const BackwardParams& params) {
  if (!suits_rows(params.problem, context.device)) {
    // About as many as a persistent grid writes. The column kernel can write far more.
    constexpr int kMostFoldedRows = 1024;
    const ColumnPlan plan = plan_columns(params.problem, context.device);
    const int64_t count = count_partial_rows(plan);
    const auto run = [&](void* partials) {
      run_columns(context, with_aligned_input(context, params), plan, partials);
    };
    return run_and_fold(context, params, count, run, count > kMostFoldedRows);
  }
  const RowPlan plan = plan_backward(params.problem, context.device);
  if (plan.strategy == RowStrategy::Tile)
    return run_and_fold(context, params, plan.teams(),
                        [&](void* partials) { run_backward_tiles(context, params, plan, partials); });
  const BackwardParams own = with_aligned_input(context, params);
  if (has_few_rows(plan)) return run_backward_persistent(context, own, plan, nullptr);
  run_and_fold(context, own, plan.teams(),
               [&](void* partials) { run_backward_persistent(context, own, plan, partials); });
}

}  // namespace paddle_ops::norm
