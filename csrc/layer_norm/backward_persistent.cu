// All three gradients of layer norm in one pass, on a 1D grid that fills the card once.
//
// A team walks down the rows, and each of its threads keeps its columns, so dweight and dbias accumulate
// in registers. The next rows wait in shared memory, in slots that only their own thread touches: the row
// reduction is the only synchronisation. At the end each block writes its share of one partial row, and
// `fold` adds those. Any length: past a cluster's shared memory the kernel runs twice.
#include "common/column_sum.h"
#include "common/row_slice.cuh"
#include "common/row_team.cuh"
#include "layer_norm/types.cuh"

namespace paddle_ops::layer_norm {
namespace {

// Of some elements: the sums of g = dy * weight and of g * xhat.
template <class Real>
struct GradientSums {
  std::array<Real, 2> sums;

  __device__ static GradientSums empty() { return {}; }

  template <class Group>
  __device__ static GradientSums combine(const GradientSums& part, Group& group) {
    return {group.sum(part.sums[0], part.sums[1])};
  }
};

constexpr int kPacks = kPersistentPacks;

struct KernelParams : BackwardParams {
  int64_t row_step;  // the rows that the grid holds at once
  void* partials;    // [teams, 2, columns], or null if neither parameter's gradient is wanted
};

// Adds one gradient over the block's rows, through shared memory, and writes it to `partial_row`.
template <class Real, int kWidth, bool kRagged>
__device__ void write_partial_row(const RowSlice<kWidth, kRagged>& slice, const RowPlan& plan,
                                  const std::array<Real, size_t(kWidth)> (&sums)[kPacks], Real* partial_row) {
  Real* staged = reinterpret_cast<Real*>(dynamic_shared());
  const int span = plan.lanes * kPacks * kWidth;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kPacks; ++i) store_values(staged + slice.row_in_block * span + slice.place(i), sums[i]);
  __syncthreads();

  // Places are those of the block's first row. Ragged rows after it start elsewhere in their first pack.
  const int64_t first_row = slice.row - slice.row_in_block;
  const int start = slice.start_in_pack(plan, first_row);
  const int64_t first_column = int64_t(slice.index) * plan.slice_packs * kWidth - start;
  const int end = min(int64_t(plan.slice_packs * kWidth), plan.matrix.columns - first_column);
#pragma unroll 4
  for (int place = (slice.index == 0 ? start : 0) + threadIdx.x; place < end; place += blockDim.x) {
    Real total = staged[place];
#pragma unroll 4
    for (int row = 1; row < plan.rows_per_block; ++row) {
      total += staged[row * span + place - start + slice.start_in_pack(plan, first_row + row)];
    }
    partial_row[first_column + place] = total;
  }
}

template <class In, class Parameter, class Out, bool kRagged, int kWidth = kPackWidth<In, Out>,
          class Real = Accumulator<In>>
__global__ void __launch_bounds__(kMaxPersistentRowThreads, 1)
    backward_persistent(KernelParams params, RowPlan plan, Summaries<GradientSums<Real>> summaries) {
  RowSlice<kWidth, kRagged> slice(plan), ahead(plan);
  RowTeam team(plan, slice.row_in_block, summaries);
  const int64_t row_step = params.row_step;
  const PinnedShared slots(dynamic_shared() + threadIdx.x * kPackBytes);
  await_previous_kernel();

  const auto slot = [&](int stage, int tensor, int pack) {
    return slots.at<char>(((stage * 2 + tensor) * kPacks + pack) * blockDim.x * kPackBytes);
  };
  const auto prefetch = [&](int stage) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      ahead.stage(static_cast<const In*>(params.input), i, slot(stage, 0, i));
      ahead.stage(static_cast<const Out*>(params.grad_output), i, slot(stage, 1, i));
    }
    commit_copies();
    ahead.skip(row_step);
  };
  const auto statistic = [&](const void* of_rows, int64_t row) {
    return row < plan.matrix.rows ? static_cast<const Real*>(of_rows)[row] : Real(1);
  };

  for (int stage = 0; stage < kRowStages - 1; ++stage) prefetch(stage);
  Real next_mean = statistic(params.mean, slice.row), next_variance = statistic(params.variance, slice.row);
  Pack<Parameter, kWidth> weights[kPacks];
#pragma unroll
  for (int i = 0; i < kPacks; ++i)
    weights[i] = slice.load_columns(static_cast<const Parameter*>(params.weight), i, 1);

  Values<In, kWidth> grad_weight[kPacks] = {}, grad_bias[kPacks] = {};
  const Real inverse_columns = 1 / Real(plan.matrix.columns);
  for (int stage = 0; slice.row - slice.row_in_block < plan.matrix.rows; slice.skip(row_step)) {
    prefetch(stage == 0 ? kRowStages - 1 : stage - 1);
    const Real mean = next_mean, inverse_deviation = rsqrt(next_variance + Real(params.problem.eps));
    next_mean = statistic(params.mean, slice.row + row_step);
    next_variance = statistic(params.variance, slice.row + row_step);
    await_copies<kRowStages - 1>();

    const auto read = [&](int i, Values<In, kWidth>& normalized, Values<In, kWidth>& dy) {
      normalized = load_values<kWidth>(reinterpret_cast<const In*>(slot(stage, 0, i)));
      dy = load_values<kWidth>(reinterpret_cast<const Out*>(slot(stage, 1, i)));
      for (Real& x : normalized) x = (x - mean) * inverse_deviation;
    };

    Real sum = 0, projection = 0;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (slice.is_empty(i)) continue;
      Values<In, kWidth> normalized, dy, weight = widen(weights[i]);
      read(i, normalized, dy);
      if (slice.is_cut(i)) {
        for (int e = 0; e < kWidth; ++e) {
          if (!slice.holds(i, e)) normalized[e] = dy[e] = weight[e] = 0;
        }
      }
      for (int e = 0; e < kWidth; ++e) {
        const Real product = dy[e] * normalized[e];
        sum += dy[e] * weight[e];
        projection += product * weight[e];
        grad_weight[i][e] += product;
        grad_bias[i][e] += dy[e];
      }
    }

    const auto row = team.whole_row({team.sum(sum, projection)}, slice.row, slice.index);
    if (params.grad_input && !team.only_measures()) {
      const Real mean_sum = row.sums[0] * inverse_columns, mean_projection = row.sums[1] * inverse_columns;
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        if (slice.is_empty(i)) continue;
        Values<In, kWidth> normalized, dy, dx, weight = widen(weights[i]);
        read(i, normalized, dy);
        for (int e = 0; e < kWidth; ++e) {
          dx[e] = (dy[e] * weight[e] - mean_sum - normalized[e] * mean_projection) * inverse_deviation;
        }
        slice.store(static_cast<In*>(params.grad_input), i, dx);
      }
    }
    stage = stage == kRowStages - 1 ? 0 : stage + 1;
  }

  if (!params.partials || team.only_measures()) return;
  Real* partial_rows =
      static_cast<Real*>(params.partials) + int64_t(blockIdx.x / plan.slices) * 2 * plan.matrix.columns;
  const RowSlice<kWidth, kRagged> first(plan);
  write_partial_row(first, plan, grad_weight, partial_rows);
  write_partial_row(first, plan, grad_bias, partial_rows + plan.matrix.columns);
}

}  // namespace

void backward(Context& context, const BackwardParams& params) {
  const Problem& problem = params.problem;
  const RowPlan plan = plan_backward(problem, context.device);
  const DType real = accumulator_of(problem.input_type);
  const int64_t teams = plan.shape.grid / plan.slices, columns = problem.columns;
  const bool parameters = params.grad_weight || params.grad_bias;
  void* partials = parameters ? context.scratch(teams * 2 * columns * size_of(real)) : nullptr;

  with_types(problem, [&]<class In, class Parameter, class Out>() {
    with_constant<false, true>(plan.matrix.is_ragged(), [&]<bool kRagged>() {
      launch_rows(context, PADDLE_OPS_ROW_NAMES("layer_norm_grad"),
                  backward_persistent<In, Parameter, Out, kRagged>, plan,
                  KernelParams{params, teams * plan.rows_per_block, partials});
    });
  });
  if (!parameters) return;
  const FoldJob jobs[] = {
      {{partials, teams, 2 * columns}, columns, params.grad_weight},
      {{advance(partials, real, columns), teams, 2 * columns}, columns, params.grad_bias}};
  fold(context, problem.parameter_type, jobs);
}

}  // namespace paddle_ops::layer_norm
