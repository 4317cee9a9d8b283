// Softmax over the last axis. A team of threads reads a row once and holds it in registers; RowPlan says
// which threads, and RowTeam how they reduce. Each block exponentiates against its own maximum, so blocks
// that share a row exchange only once. Any length: past a cluster's registers the kernel runs twice.
#include "common/activation.cuh"
#include "common/row_slice.cuh"
#include "common/row_team.cuh"
#include "softmax/math.cuh"
#include "softmax/softmax.h"

namespace paddle_ops::softmax {
namespace {

template <class In, class Out, int kPacks, bool kRagged, int kWidth = kPackWidth<In, Out>,
          class Real = Accumulator<In>>
__global__ void __launch_bounds__(kMaxRowThreads)
    forward_rows(ForwardParams params, RowPlan plan, Summaries<Normalizer<Real>> summaries) {
  const RowSlice<kWidth, kRagged> slice(plan);
  RowTeam team(plan, slice.row_in_block, summaries);
  await_previous_kernel();

  Pack<In, kWidth> packs[kPacks];
  slice.load(static_cast<const In*>(params.input), packs, -INFINITY);
  slice.mask(packs, -INFINITY);

  Values<In, kWidth> x[kPacks];
  Real max = -INFINITY;
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    x[i] = widen(packs[i]);
    for (Real value : x[i]) max = fmax(max, value);
  }
  max = team.max(max);

  const Real pivot = pivot_of(max);
  Real sum = 0;
  if (params.problem.log) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i)
      sum += sum_of(map(x[i], [&](Real value) { return flushed_exponential(value - pivot); }));
  } else {
#pragma unroll
    for (int i = 0; i < kPacks; ++i)
      sum += sum_of(x[i] = map(x[i], [&](Real value) { return exponential(value - pivot); }));
  }
  const auto row = team.whole_row({max, team.sum(sum)}, slice.row, slice.index);
  if (team.only_measures()) return;

  const auto write = [&](auto finish) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) slice.store(static_cast<Out*>(params.output), i, map(x[i], finish));
  };
  if (params.problem.log) {
    write([max = row.max, log_sum = log(row.sum)](Real value) { return value - max - log_sum; });
  } else {
    write([scale = exponential(max - row.max) / row.sum](Real power) { return power * scale; });
  }
}

template <class In, class Out, int kPacks, bool kRagged, int kWidth = kPackWidth<In, Out>,
          class Real = Accumulator<In>>
__global__ void __launch_bounds__(kMaxRowThreads)
    backward_rows(BackwardParams params, RowPlan plan, Summaries<GradientSum<Real>> summaries) {
  const RowSlice<kWidth, kRagged> slice(plan);
  RowTeam team(plan, slice.row_in_block, summaries);
  await_previous_kernel();

  Pack<Out, kWidth> grads[kPacks], outputs[kPacks];
  slice.load(static_cast<const Out*>(params.grad_output), grads, 0);
  slice.load(static_cast<const Out*>(params.output), outputs, 0);
  slice.mask(grads, 0);
  slice.mask(outputs, 0);

  auto own = GradientSum<Real>::empty();
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    const auto dy = widen(grads[i]), y = widen(outputs[i]);
    for (int e = 0; e < kWidth; ++e) own.add(params.problem.log, dy[e], y[e]);
  }
  const auto row = team.whole_row({team.sum(own.sum)}, slice.row, slice.index);
  if (team.only_measures()) return;

#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    const auto dy = widen(grads[i]), y = widen(outputs[i]);
    Values<In, kWidth> dx;
    if (params.problem.log) {
      for (int e = 0; e < kWidth; ++e) dx[e] = row.log_softmax_gradient(dy[e], y[e]);
    } else {
      for (int e = 0; e < kWidth; ++e) dx[e] = row.softmax_gradient(dy[e], y[e]);
    }
    slice.store(static_cast<In*>(params.grad_input), i, dx);
  }
}

}  // namespace

void run_rows(Context& context, const ForwardParams& params, const RowPlan& plan) {
  with_float_types(params.problem.input_type, params.problem.output_type, [&]<class In, class Out>() {
    with_row_constants<kPackWidth<In, Out>>(plan, [&]<int kPacks, bool kRagged>() {
      launch_rows(context, PADDLE_OPS_ROW_NAMES("softmax"), forward_rows<In, Out, kPacks, kRagged>, plan,
                  params);
    });
  });
}

void run_rows(Context& context, const BackwardParams& params, const RowPlan& plan) {
  with_float_types(params.problem.input_type, params.problem.output_type, [&]<class In, class Out>() {
    with_row_constants<kBackwardValuesPerPack>(plan, [&]<int kPacks, bool kRagged>() {
      launch_rows(context, PADDLE_OPS_ROW_NAMES("softmax_grad"), backward_rows<In, Out, kPacks, kRagged>,
                  plan, params);
    });
  });
}

}  // namespace paddle_ops::softmax
