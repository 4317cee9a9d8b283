// Layer norm forward. A team of threads reads a row once and holds it in registers; RowPlan says which
// threads, and RowTeam how they reduce. Any length: past a cluster's registers the kernel runs twice.
#include "common/row_slice.cuh"
#include "common/row_team.cuh"
#include "layer_norm/types.cuh"

namespace paddle_ops::layer_norm {
namespace {

// Within two units, which is enough for a mean that is corrected afterwards, and for its correction.
__device__ inline float roughly_divide(float sum, float count) { return __fdividef(sum, fmaxf(count, 1)); }
__device__ inline double roughly_divide(double sum, double count) { return sum / fmax(count, 1.0); }

// Of some elements: their count, their mean, and the sum of their squared distances from it.
template <class Real>
struct Moments {
  Real count, mean, squares;

  __device__ static Moments empty() { return {}; }

  // From sums of the distances to a rough mean. The first sum is that mean's rounding error, and taking it
  // out keeps a row far from zero as exact as one near it.
  __device__ static Moments around(Real rough_mean, Real count, const std::array<Real, 2>& sums) {
    const Real error = roughly_divide(sums[0], count), squares = sums[1] - error * sums[0];
    return {count, rough_mean + error, squares < 0 ? 0 : squares};
  }

  template <class Group>
  __device__ static Moments combine(const Moments& part, Group& group) {
    const auto [count, sum] = group.sum(part.count, part.count * part.mean);
    const Real rough_mean = roughly_divide(sum, count), distance = part.mean - rough_mean;
    const Real weighted = part.count * distance;
    return around(rough_mean, count, group.sum(weighted, part.squares + weighted * distance));
  }
};

template <class In, class Parameter, class Out, int kPacks, bool kRagged, int kWidth = kPackWidth<In, Out>,
          class Real = Accumulator<In>>
__global__ void __launch_bounds__(kMaxRowThreads)
    forward_rows(ForwardParams params, RowPlan plan, Summaries<Moments<Real>> summaries) {
  const RowSlice<kWidth, kRagged> slice(plan);
  RowTeam team(plan, slice.row_in_block, summaries);
  await_previous_kernel();

  Pack<In, kWidth> packs[kPacks];
  slice.load(static_cast<const In*>(params.input), packs, 0);

  // With registers to spare, the parameters travel beside the row instead of after its reductions.
  constexpr bool kEarlyParameters = kPacks * kWidth * sizeof(Parameter) <= 2 * kPackBytes;
  Pack<Parameter, kWidth> weights[kPacks], biases[kPacks];
  const auto load_parameters = [&](int i) {
    weights[i] = slice.load_columns(static_cast<const Parameter*>(params.weight), i, 1);
    biases[i] = slice.load_columns(static_cast<const Parameter*>(params.bias), i, 0);
  };
  if constexpr (kEarlyParameters) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) load_parameters(i);
  }
  slice.mask(packs, 0);

  Real sum = 0;
#pragma unroll
  for (int i = 0; i < kPacks; ++i) sum += sum_of(widen(packs[i]));
  const Real count = slice.size(), rough_mean = roughly_divide(team.sum(sum), count);

  Real distances = 0, squares = 0;
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    if (slice.is_empty(i)) continue;
    auto x = widen(packs[i]);
    if (slice.is_cut(i)) {
      for (int e = 0; e < kWidth; ++e) x[e] = slice.holds(i, e) ? x[e] : rough_mean;
    }
    for (Real value : x) {
      distances += value - rough_mean;
      squares += (value - rough_mean) * (value - rough_mean);
    }
  }
  const auto of_slice = Moments<Real>::around(rough_mean, count, team.sum(distances, squares));
  const auto row = team.whole_row(of_slice, slice.row, slice.index);
  if (team.only_measures()) return;

  const Real variance = row.squares / fmax(row.count, Real(1));
  const Real inverse_deviation = rsqrt(variance + Real(params.problem.eps));
  if (params.mean && slice.leads_row()) {
    static_cast<Real*>(params.mean)[slice.row] = row.mean;
    static_cast<Real*>(params.variance)[slice.row] = variance;
  }
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    if constexpr (!kEarlyParameters) load_parameters(i);
    const auto weight = widen(weights[i]), bias = widen(biases[i]);
    auto x = widen(packs[i]);
    for (int e = 0; e < kWidth; ++e) x[e] = (x[e] - row.mean) * inverse_deviation * weight[e] + bias[e];
    slice.store(static_cast<Out*>(params.output), i, x);
  }
}

}  // namespace

void forward(Context& context, const ForwardParams& params) {
  const RowPlan plan = plan_forward(params.problem, context.device);
  with_types(params.problem, [&]<class In, class Parameter, class Out>() {
    with_row_constants<kPackWidth<In, Out>>(plan, [&]<int kPacks, bool kRagged>() {
      launch_rows(context, PADDLE_OPS_ROW_NAMES("layer_norm"),
                  forward_rows<In, Parameter, Out, kPacks, kRagged>, plan, params);
    });
  });
}

}  // namespace paddle_ops::layer_norm
