// Softmax over any axis but the last. Neighbouring threads take neighbouring columns, so accesses coalesce,
// and `along` threads share a column's slice of the axis. They summarise it chunk by chunk, merge through
// shared memory, and walk back to write, so a short axis is read once and a long one starts in the cache.
// With too few columns to fill the card the axis is cut into slices, whose summaries meet in global memory:
// across a cluster's barrier, or between two runs of the kernel.
#include <climits>

#include "device/pack.cuh"
#include "device/ptx.cuh"
#include "ops/softmax/math.cuh"
#include "ops/softmax/plan.h"
#include "runtime/launch.cuh"

namespace paddle_ops::softmax {
namespace {

template <class In, class Out, int kWidth>
struct Forward {
  using Real = Accumulator<In>;
  using Summary = Normalizer<Real>;
  using Summaries = std::array<Summary, kWidth>;
  using Step = Pack<In, kWidth>;

  ForwardParams params;

  __device__ static Step padding() { return Step::filled(narrow<In>(Real(-INFINITY))); }
  __device__ Step load(int64_t at) const {
    return load_pack<kWidth>(static_cast<const In*>(params.input) + at);
  }

  template <int kDepth>
  __device__ void add(Summaries& summaries, const Step (&chunk)[kDepth]) const {
    for (int e = 0; e < kWidth; ++e) {
      Real max = summaries[e].max;
      for (const Step& step : chunk) max = fmax(max, widen(step)[e]);
      Real sum = summaries[e].sum_against(max);
      for (const Step& step : chunk) sum += flushed_exponential(widen(step)[e] - pivot_of(max));
      summaries[e] = {max, sum};
    }
  }

  // Turns each sum into the term that `store` applies.
  __device__ void finish(Summaries& totals) const {
    for (Summary& total : totals) total.sum = params.problem.log ? log(total.sum) : reciprocal(total.sum);
  }

  template <bool kLog>
  __device__ void store(int64_t at, const Step& step, const Summaries& totals) const {
    auto x = widen(step);
    for (int e = 0; e < kWidth; ++e) {
      const Real shifted = x[e] - totals[e].max;
      x[e] = kLog ? shifted - totals[e].sum : exponential_for<Out>(shifted) * totals[e].sum;
    }
    store_values(static_cast<Out*>(params.output) + at, x);
  }
};

template <class In, class Out, int kWidth>
struct Backward {
  using Summary = GradientSum<Accumulator<In>>;
  using Summaries = std::array<Summary, kWidth>;
  struct Step {
    Pack<Out, kWidth> dy, y;
  };

  BackwardParams params;

  __device__ static Step padding() { return {}; }
  __device__ Step load(int64_t at) const {
    return {load_pack<kWidth>(static_cast<const Out*>(params.grad_output) + at),
            load_pack<kWidth>(static_cast<const Out*>(params.output) + at)};
  }

  template <int kDepth>
  __device__ void add(Summaries& summaries, const Step (&chunk)[kDepth]) const {
    for (const Step& step : chunk) {
      const auto dy = widen(step.dy), y = widen(step.y);
      for (int e = 0; e < kWidth; ++e) summaries[e].add(params.problem.log, dy[e], y[e]);
    }
  }

  __device__ void finish(Summaries&) const {}

  template <bool kLog>
  __device__ void store(int64_t at, const Step& step, const Summaries& totals) const {
    const auto dy = widen(step.dy), y = widen(step.y);
    Values<In, kWidth> dx;
    for (int e = 0; e < kWidth; ++e) {
      dx[e] = kLog ? totals[e].log_softmax_gradient(dy[e], y[e]) : totals[e].softmax_gradient(dy[e], y[e]);
    }
    store_values(static_cast<In*>(params.grad_input) + at, dx);
  }
};

enum class Pass { Both, Measure, Apply };

template <class Summaries>
__device__ void merge(Summaries& into, const Summaries& other) {
  for (int e = 0; e < into.size(); ++e) into[e] = into[e].merged(other[e]);
}

// Merges the threads that share a column, and gives each of them the result.
template <class Summaries>
__device__ void merge_along(Summaries& own, const ColumnPlan& plan, int x, int y) {
  if (plan.along == 1) return;
  __shared__ Summaries staged[kColumnThreads];
  for (int remaining = plan.along; remaining > 1;) {
    const int kept = ceil_div(remaining, 2);
    if (y >= kept && y < remaining) staged[threadIdx.x] = own;
    __syncthreads();
    if (y + kept < remaining) merge(own, staged[threadIdx.x + kept * plan.across]);
    remaining = kept;
  }
  if (y == 0) staged[x] = own;
  __syncthreads();
  own = staged[x];
}

template <class Op, int kWidth, int kDepth>
__global__ void __launch_bounds__(kColumnThreads, 2)
    columns(Op op, ColumnPlan plan, Pass pass, typename Op::Summaries* of_slices) {
  const Problem& problem = op.params.problem;
  const int y = plan.by_across.divide(threadIdx.x), x = threadIdx.x - y * plan.across;
  const int tile = plan.by_slices.divide(blockIdx.x), slice = blockIdx.x - tile * plan.slices;
  const int64_t pack = int64_t(tile) * plan.across + x, packs = problem.outer * (problem.inner / kWidth);
  const int64_t outer =
      packs * kWidth <= INT_MAX ? plan.by_inner.divide(pack * kWidth) : pack * kWidth / problem.inner;
  const int64_t top = pack * kWidth + outer * (problem.length - 1) * problem.inner,
                stride = plan.along * problem.inner;
  const int64_t begin = slice * plan.slice_length + y, chunk_length = plan.along * kDepth;
  const int64_t end = pack < packs ? min(problem.length, (slice + 1) * plan.slice_length) : 0;
  await_previous_kernel();

  typename Op::Step chunk[kDepth];
  const auto for_each_step = [&](int64_t first, auto body) {
    const int left = max(int64_t(0), min(end - first, chunk_length));
    int64_t at = top + first * problem.inner;
#pragma unroll
    for (int i = 0; i < kDepth; ++i, at += stride) {
      if (i * plan.along < left) body(chunk[i], at);
    }
  };
  const auto load_chunk = [&](int64_t first) {
    for (auto& step : chunk) step = Op::padding();
    for_each_step(first, [&](auto& step, int64_t at) { step = op.load(at); });
  };

  typename Op::Summaries summaries;
  for (auto& summary : summaries) summary = Op::Summary::empty();
  int64_t first = begin;  // ends at the last chunk, which stays in registers
  if (pass == Pass::Apply) {
    if (end > begin) first += (end - 1 - begin) / chunk_length * chunk_length;
    load_chunk(first);
  } else {
    for (;; first += chunk_length) {
      load_chunk(first);
      op.add(summaries, chunk);
      if (first + chunk_length >= end) break;
    }
    merge_along(summaries, plan, x, y);
    if (plan.slices > 1 && y == 0 && pack < packs) of_slices[slice * packs + pack] = summaries;
    if (pass == Pass::Measure) return;
  }
  if (plan.slices > 1) {
    if (pass == Pass::Both) cluster_sync();
    for (auto& summary : summaries) summary = Op::Summary::empty();
    for (int other = y; other < plan.slices && pack < packs; other += plan.along) {
      merge(summaries, of_slices[other * packs + pack]);
    }
    merge_along(summaries, plan, x, y);
  }

  op.finish(summaries);
  while (true) {
    if (problem.log) {
      for_each_step(first, [&](auto& step, int64_t at) { op.template store<true>(at, step, summaries); });
    } else {
      for_each_step(first, [&](auto& step, int64_t at) { op.template store<false>(at, step, summaries); });
    }
    if (first == begin) break;
    load_chunk(first -= chunk_length);
  }
}

template <template <class, class, int> class Op, class Params>
void run(Context& context, const char* name, const Params& params, const ColumnPlan& plan) {
  const Problem& problem = params.problem;
  with_float_types(problem.input_type, problem.output_type, [&]<class In, class Out>() {
    with_constant<1, kColumnPackWidth>(plan.width, [&]<int kWidth>() {
      using Typed = Op<In, Out, kWidth>;
      using Summaries = typename Typed::Summaries;
      constexpr int kDepth = column_depth(kWidth), kShortDepth = kWidth == 1 ? kShortColumnDepth : kDepth;
      auto kernel = columns<Typed, kWidth, kDepth>;
      if (plan.depth != kDepth) kernel = columns<Typed, kWidth, kShortDepth>;
      const int64_t stored = plan.slices > 1 ? plan.slices * problem.outer * problem.inner / kWidth : 0;
      auto* of_slices = static_cast<Summaries*>(context.scratch(stored * sizeof(Summaries)));
      if (plan.slices == plan.shape.cluster)
        return launch(context, name, kernel, plan.shape, {params}, plan, Pass::Both, of_slices);
      launch(context, name, kernel, plan.shape, {params}, plan, Pass::Measure, of_slices);
      launch(context, name, kernel, plan.shape, {params}, plan, Pass::Apply, of_slices);
    });
  });
}

}  // namespace

void run_columns(Context& context, const ForwardParams& params, const ColumnPlan& plan) {
  run<Forward>(context, "softmax_columns", params, plan);
}

void run_columns(Context& context, const BackwardParams& params, const ColumnPlan& plan) {
  run<Backward>(context, "softmax_grad_columns", params, plan);
}

}  // namespace paddle_ops::softmax
