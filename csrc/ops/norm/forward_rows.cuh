// Layer norm forward. RowPlan says which threads hold a row, and RowTeam how they reduce. Any length.
#pragma once

#include "ops/norm/types.cuh"
#include "rows/kernels.cuh"

namespace paddle_ops::norm {

// Off by up to 2 ulp, which is enough for a mean that is corrected afterwards, and for its correction.
__device__ inline float roughly_divide(float sum, float count) { return __fdividef(sum, fmaxf(count, 1)); }
__device__ inline double roughly_divide(double sum, double count) { return sum / fmax(count, 1.0); }

// A row is widened to float32 up to three times: for each of two reductions, and for the output. The compiler
// would widen float16 once, keep twice the registers, and spill. XORing a pack with a zero that it cannot
// prove to be one makes each use look like different data, for one instruction a word.
template <class T, int kWidth>
__device__ Pack<T, kWidth> disguised(Pack<T, kWidth> pack, uint32_t opaque_zero) {
  for (auto& word : pack.words) word ^= std::is_same_v<T, half> && kWidth > 1 ? opaque_zero : 0;
  return pack;
}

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

template <class In, class Parameter, class Out>
struct Forward : UnaryPass<ForwardParams, In, Out> {
  using Real = Accumulator<In>;
  using Summary = Moments<Real>;

  template <class Slice>
  class Thread {
   public:
    __device__ Thread(const ForwardParams& params, const Slice& slice) : params_(params) {
#pragma unroll
      for (int part = 0; kEarly && part < Slice::kParts; ++part) affines_[part] = load_affine(slice, part);
    }

    template <class Team>
    __device__ void operator()(const Slice& slice, Team& team, std::array<const In*, 1> input,
                               Out* output) const {
      const auto x = slice.load(input[0], 0);
      const Summary row = team.whole_row(measure(slice, team, x), slice.row, slice.index);
      if (team.only_measures()) return;

      const Real variance = row.squares / fmax(row.count, Real(1));
      const Real inverse_deviation = rsqrt(variance + Real(params_.problem.eps));
      if (params_.mean && slice.leads_row()) {
        static_cast<Real*>(params_.mean)[slice.row] = row.mean;
        static_cast<Real*>(params_.variance)[slice.row] =
            params_.problem.stores_inverse_deviation ? inverse_deviation : variance;
      }
      Affine next = kEarly ? affines_[0] : load_affine(slice, 0);
#pragma unroll
      for (int part = 0; part < Slice::kParts; ++part) {
        const Affine affine = kEarly                     ? affines_[part]
                              : kLooksAhead || part == 0 ? next
                                                         : load_affine(slice, part);
        if (!kEarly && kLooksAhead && part + 1 < Slice::kParts) next = load_affine(slice, part + 1);
        const auto weight = widen(affine.weight), bias = widen(affine.bias);
        auto y = widen(x[part]);
        for (int e = 0; e < Slice::kWidth; ++e)
          y[e] = (y[e] - row.mean) * inverse_deviation * weight[e] + bias[e];
        slice.store(output, part, y);
      }
    }

   private:
    struct Affine {
      Pack<Parameter, Slice::kWidth> weight, bias;
    };

    // With registers to spare, the parameters travel beside the row instead of after its reduction.
    static constexpr bool kEarly =
        !Slice::kRagged && (Slice::kWidth == 1 || Slice::kPacks * sizeof(Affine) <= 4 * kPackBytes);
    // With fewer registers, each part's parameters still load while the part before it is computed.
    static constexpr bool kLooksAhead = Slice::kPacks * Slice::kWidth * sizeof(In) + 2 * sizeof(Affine) <=
                                        10 * kPackBytes - (Slice::kRagged ? 2 * kPackBytes : 0);

    __device__ Affine load_affine(const Slice& slice, int part) const {
      return {slice.load_columns(static_cast<const Parameter*>(params_.weight), part, 1),
              slice.load_columns(static_cast<const Parameter*>(params_.bias), part, 0)};
    }

    // Sums about zero take one reduction, and lose at most a bit while the mean is within one deviation.
    // Other rows take a second one, about that mean.
    template <class Team>
    __device__ static Summary measure(const Slice& slice, Team& team, const typename Slice::Parts<In>& x) {
      const auto about = [&](Real centre, auto distance) {
        using Sums = std::array<Real, 2>;
        const Sums own = slice.reduce(
            [&](int part, int e) { return Sums{distance(part, e), distance(part, e) * distance(part, e)}; },
            [](const Sums& a, const Sums& b) { return Sums{a[0] + b[0], a[1] + b[1]}; });
        return Summary::around(centre, slice.size(), team.sum(own[0], own[1]));
      };
      // No block has 2^16 rows, so this is zero, but the compiler cannot know. Nor can it know that `zero >>
      // 1`, for the second reduction, is the same number.
      static_assert(kMaxRowThreads <= 1 << 16);
      const uint32_t zero = slice.row_in_block >> 16;
      const Summary first = about(0, [&](int part, int e) { return widen(disguised(x[part], zero))[e]; });
      const bool exact = first.mean * first.mean * first.count <= first.squares && first.squares < INFINITY;
      if (__all_sync(kAllLanes, exact)) return first;
      const Summary second = about(first.mean, [&](int part, int e) {
        return slice.holds(part, e) ? widen(disguised(x[part], zero >> 1))[e] - first.mean : 0;
      });
      return exact ? first : second;
    }

    const ForwardParams& params_;
    Affine affines_[Slice::kParts];
  };
};

template <class In>
void run_forward(Context& context, const ForwardParams& params, const RowPlan& plan) {
  with_other_types<In>(params.problem, [&]<class Parameter, class Out>() {
    run_row_pass<Forward<In, Parameter, Out>>(context, PADDLE_OPS_ROW_NAMES("layer_norm"), plan, params);
  });
}

}  // namespace paddle_ops::norm
