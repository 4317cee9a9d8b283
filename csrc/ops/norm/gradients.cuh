// All three gradients of a norm, for a thread that keeps its columns from row to row, so that dweight and
// dbias accumulate in its registers.
#pragma once

#include "ops/norm/types.cuh"
#include "rows/slice.cuh"

namespace paddle_ops::norm {

// The sums over some elements of g = dy * weight and of g * xhat.
template <class Real>
struct GradientSums {
  std::array<Real, 2> sums;

  __device__ static GradientSums empty() { return {}; }

  __device__ GradientSums merged(const GradientSums& other) const {
    return {{sums[0] + other.sums[0], sums[1] + other.sums[1]}};
  }

  template <class Group>
  __device__ static GradientSums combine(const GradientSums& part, Group& group) {
    return {group.sum(part.sums[0], part.sums[1])};
  }
};

// The input's gradient, from the sums of a whole row.
template <class Real>
class InputGradient {
 public:
  __device__ explicit InputGradient(const Problem& problem)
      : inverse_length_(1 / Real(problem.length)), centres_(problem.centres) {}

  __device__ Real operator()(const GradientSums<Real>& whole, Real g, Real normalized,
                             Real inverse_deviation) const {
    const Real mean = centres_ ? whole.sums[0] * inverse_length_ : 0;
    return (g - mean - normalized * (whole.sums[1] * inverse_length_)) * inverse_deviation;
  }

 private:
  Real inverse_length_;
  bool centres_;
};

template <class In, class Parameter, class Out, class Slice, class Real = Accumulator<In>>
class Gradients {
 public:
  __device__ Gradients(const BackwardParams& params, const Slice& slice)
      : inverse_deviation_(params.problem),
        input_gradient_(params.problem),
        adds_(params.problem.has_residual),
        has_bias_(params.grad_bias) {
#pragma unroll
    for (int part = 0; part < Slice::kParts; ++part) {
      weights_[part] = slice.load_columns(static_cast<const Parameter*>(params.weight), part, 1);
    }
  }

  // The thread's part of a row, as xhat and dy. Where it holds nothing, both are zero.
  struct Row {
    std::array<Values<In, Slice::kWidth>, Slice::kParts> normalized, dy;
    Real inverse_deviation;
  };

  __device__ Row prepare(const Slice& slice, const typename Slice::Parts<In>& x,
                         const typename Slice::Parts<Out>& dy, Real mean, Real variance) const {
    Row row{widen(x), widen(dy), inverse_deviation_(variance)};
    slice.for_each([&](int part, int e) {
      row.normalized[part][e] =
          (row.normalized[part][e] - mean) * (slice.holds(part, e) ? row.inverse_deviation : 0);
    });
    return row;
  }

  // The sums of the block's slice.
  template <class Group>
  __device__ GradientSums<Real> measure(const Row& row, Group& group) const {
    return {group.sum(
        Slice::sum([&](int part, int e) { return scaled(row, part, e); }),
        Slice::sum([&](int part, int e) { return scaled(row, part, e) * row.normalized[part][e]; }))};
  }

  __device__ void accumulate(const Row& row) {
    Slice::for_each([&](int part, int e) {
      grad_weight_[part][e] += row.dy[part][e] * row.normalized[part][e];
      grad_bias_[part][e] += row.dy[part][e];
    });
  }

  // With a residual, `grad_sum(part)` is what reaches the input from the other result.
  template <class GradSum>
  __device__ void write(const Slice& slice, const Row& row, const GradientSums<Real>& whole, In* grad_input,
                        GradSum grad_sum) const {
#pragma unroll
    for (int part = 0; part < Slice::kParts; ++part) {
      Values<In, Slice::kWidth> dx;
      for (int e = 0; e < Slice::kWidth; ++e)
        dx[e] = input_gradient_(whole, scaled(row, part, e), row.normalized[part][e], row.inverse_deviation);
      if (adds_) {
        const auto addend = widen(grad_sum(part));
        for (int e = 0; e < Slice::kWidth; ++e) dx[e] += addend[e];
      }
      slice.store(grad_input, part, dx);
    }
  }

  // `measure`, the team's reduction, `accumulate` and `write`, for one row. `grad_input` may be null.
  template <class Team, class GradSum>
  __device__ void take(const Slice& slice, const Row& row, Team& team, In* grad_input, GradSum grad_sum) {
    accumulate(row);
    const auto whole = team.whole_row(measure(row, team), slice.row, slice.index);
    if (grad_input && !team.only_measures()) write(slice, row, whole, grad_input, grad_sum);
  }

  // Writes the block's share of its team's two partial rows. Several rows of a block meet in shared memory. A
  // ragged row passes through it too, or each of its sums would be a memory transaction of its own.
  __device__ void write_partial_rows(const Slice& slice, const RowPlan& plan, void* partials) const {
    const int64_t columns = plan.matrix.columns;
    Real* of_team = static_cast<Real*>(partials) + plan.by_slices.divide(blockIdx.x) * 2 * columns;
    const auto store = [&](Real* both) {
#pragma unroll
      for (int part = 0; part < Slice::kParts; ++part) {
        slice.store_columns(both, part, grad_weight_[part]);
        if (has_bias_) slice.store_columns(both + columns, part, grad_bias_[part]);
      }
    };
    if (plan.slices > 1 || (plan.rows_per_block == 1 && !Slice::kRagged)) return store(of_team);

    Real* staged = reinterpret_cast<Real*>(dynamic_shared());
    const int span = (1 + has_bias_) * columns;
    __syncthreads();
    store(staged + slice.row_in_block * span);
    __syncthreads();
    for (int at = threadIdx.x; at < span; at += blockDim.x)
      of_team[at] =
          plan.rows_per_block == 1 ? staged[at] : sum_strided(staged + at, plan.rows_per_block, span);
  }

 private:
  __device__ Real scaled(const Row& row, int part, int e) const {
    return row.dy[part][e] * widen(weights_[part])[e];
  }

  InverseDeviation<Real> inverse_deviation_;
  InputGradient<Real> input_gradient_;
  bool adds_, has_bias_;
  typename Slice::Parts<Parameter> weights_;
  std::array<Real, Slice::kWidth> grad_weight_[Slice::kParts] = {}, grad_bias_[Slice::kParts] = {};
};

}  // namespace paddle_ops::norm
