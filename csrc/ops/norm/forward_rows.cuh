// The norms' forward pass over the last axes. RowPlan says which threads hold a row, and RowTeam how they
// reduce. Any length.
#pragma once

#include "ops/norm/moments.cuh"
#include "rows/kernels.cuh"

namespace paddle_ops::norm {

// A row is widened to float32 up to three times: for each of two reductions, and for the output. The compiler
// would widen float16 once, keep twice the registers, and spill. XORing a pack with a zero that it cannot
// prove to be one makes each use look like different data, for one instruction a word.
template <class T, int kWidth>
__device__ Pack<T, kWidth> disguised(Pack<T, kWidth> pack, uint32_t opaque_zero) {
  for (auto& word : pack.words) word ^= std::is_same_v<T, half> && kWidth > 1 ? opaque_zero : 0;
  return pack;
}

template <class In, class Parameter, class Out>
struct Forward {
  using Real = Accumulator<In>;
  using Params = ForwardParams;
  using Summary = Moments<Real>;
  using Input = In;
  using Output = Out;
  static constexpr int kValuesPerPack = kPackWidth<In, Out>;
  static constexpr bool kStaysPacked = kValuesPerPack == kWidestFloatPack;

  __device__ static std::array<const In*, 2> inputs(const Params& params) {
    return {static_cast<const In*>(params.residual), static_cast<const In*>(params.input)};
  }
  __device__ static std::tuple<Out*, In*> outputs(const Params& params) {
    return {static_cast<Out*>(params.output), static_cast<In*>(params.sum)};
  }

  template <class Slice>
  class Thread {
   public:
    __device__ Thread(const ForwardParams& params, const Slice& slice) : params_(params) {
#pragma unroll
      for (int part = 0; kEarly && part < Slice::kParts; ++part) affines_[part] = load_affine(slice, part);
    }

    template <class Team>
    __device__ void operator()(const Slice& slice, Team& team, std::array<const In*, 2> inputs,
                               std::tuple<Out*, In*> outputs) const {
      const auto [residual, input] = inputs;
      const auto [output, sum] = outputs;
      auto x = slice.load(input, 0);
      if (residual) add_residual(slice, x, residual, sum);
      const Summary row = team.whole_row(measure(slice, team, x), slice.row, slice.index);
      if (team.only_measures()) return;

      const Real inverse_deviation = finish_row(params_, row, slice.row, slice.leads_row());
      with_rounding<In>(params_, [&, output = output](auto round) {
        Affine next = kEarly ? affines_[0] : load_affine(slice, 0);
#pragma unroll
        for (int part = 0; part < Slice::kParts; ++part) {
          const Affine affine = kEarly                     ? affines_[part]
                                : kLooksAhead || part == 0 ? next
                                                           : load_affine(slice, part);
          if (!kEarly && kLooksAhead && part + 1 < Slice::kParts) next = load_affine(slice, part + 1);
          const auto weight = widen(affine.weight), bias = widen(affine.bias);
          auto y = widen(x[part]);
          for (int e = 0; e < Slice::kWidth; ++e) y[e] = (y[e] - row.mean) * inverse_deviation;
          y = round(y);
          for (int e = 0; e < Slice::kWidth; ++e) y[e] = y[e] * weight[e] + bias[e];
          slice.store(output, part, y);
        }
      });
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

    // The norm is of the sum as it is stored. Only a few parts of the residual fit beside the row at once.
    __device__ static void add_residual(const Slice& slice, typename Slice::Parts<In>& x, const In* residual,
                                        In* sum) {
      constexpr int kAtOnce = Slice::kPacks > 4 && Slice::kWidth > 1 ? 3 : Slice::kParts;
#pragma unroll
      for (int first = 0; first < Slice::kParts; first += kAtOnce) {
        Pack<In, Slice::kWidth> loaded[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce && first + i < Slice::kParts; ++i)
          loaded[i] = slice.load(residual, first + i, 0);
#pragma unroll
        for (int i = 0; i < kAtOnce && first + i < Slice::kParts; ++i) {
          auto values = widen(x[first + i]);
          for (int e = 0; e < Slice::kWidth; ++e) values[e] += widen(loaded[i])[e];
          slice.store(sum, first + i, values);
          x[first + i] = narrow<In>(values);
        }
      }
    }

    // Sums about zero take one reduction, and lose at most a bit while the mean is within one deviation.
    // Other rows take a second one, about that mean.
    template <class Team>
    __device__ Summary measure(const Slice& slice, Team& team, const typename Slice::Parts<In>& x) const {
      const auto about = [&](Real centre, auto distance) {
        using Sums = std::array<Real, 2>;
        const Sums own = slice.reduce(
            [&](int part, int e) { return Sums{distance(part, e), distance(part, e) * distance(part, e)}; },
            [](const Sums& a, const Sums& b) { return Sums{a[0] + b[0], a[1] + b[1]}; });
        return Summary::around(centre, slice.size(), team.sum(params_.problem.centres ? own[0] : 0, own[1]));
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
