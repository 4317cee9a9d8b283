// The norms' forward pass over an axis that is not the last. rows/columns.cuh says who holds a column. Any
// size.
#include "ops/norm/moments.cuh"
#include "rows/columns.cuh"

namespace paddle_ops::norm {
namespace {

template <class In, class Parameter, class Out>
struct Forward {
  using Real = Accumulator<In>;
  using Params = ForwardParams;
  using Summary = Moments<Real>;
  using Input = In;
  static constexpr ColumnWork kWork = ColumnWork::Both;
  static constexpr int kRegisters = registers_by_size<In>(80, 112),
                       kDeepRegisters = registers_by_size<In>(80, 80);

  template <class Slice>
  class Thread {
   public:
    using Summaries = std::array<Summary, Slice::kWidth>;

    __device__ Thread(const Params& params, const Slice&) : params_(params) {}

    __device__ void load(const Slice& slice) { x_ = slice.template load<In>(params_.input, 0); }

    __device__ void add(const Slice& slice, Summaries& summaries) const {
      const bool centres = params_.problem.centres;
      Real count = 0;
      for (int step = 0; step < Slice::kDepth; ++step) count += slice.owns(step);
#pragma unroll
      for (int e = 0; e < Slice::kWidth; ++e) {
        const auto x = column_of(x_, e);
        // One of so few elements is near enough to their mean.
        const Real centre = centres ? x[0] : 0;
        Real distances = 0, squares = 0;
#pragma unroll
        for (int step = 0; step < Slice::kDepth; ++step) {
          const Real distance = x[step] - centre;
          if (slice.owns(step)) distances += distance, squares += distance * distance;
        }
        summaries[e] =
            summaries[e].merged(Summary::around(centre, count, {centres ? distances : 0, squares}));
      }
    }

    __device__ void finish(const Slice& slice, const Summaries& totals) {
#pragma unroll
      for (int e = 0; e < Slice::kWidth; ++e) {
        means_[e] = totals[e].mean;
        inverse_deviations_[e] = finish_row(params_, totals[e], slice.column + e, slice.leads_columns());
      }
    }

    __device__ void store(const Slice& slice) const {
      constexpr int kAtOnce = std::min(Slice::kDepth, 8);
#pragma unroll
      for (int first = 0; first < Slice::kDepth; first += kAtOnce) {
        // These loads come before the first store, which they could not pass.
        Pack<Parameter, 1> weights[kAtOnce], biases[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          weights[i] = slice.template load_position<Parameter>(params_.weight, first + i, 1);
          biases[i] = slice.template load_position<Parameter>(params_.bias, first + i, 0);
        }
        with_rounding<In>(params_, [&](auto round) {
#pragma unroll
          for (int i = 0; i < kAtOnce; ++i) {
            auto y = widen(x_[first + i]);
            for (int e = 0; e < Slice::kWidth; ++e) y[e] = (y[e] - means_[e]) * inverse_deviations_[e];
            y = round(y);
            for (int e = 0; e < Slice::kWidth; ++e) y[e] = y[e] * widen(weights[i])[0] + widen(biases[i])[0];
            slice.template store<Out>(params_.output, first + i, y);
          }
        });
      }
    }

   private:
    const Params& params_;
    typename Slice::Steps<In> x_;
    Values<In, Slice::kWidth> means_, inverse_deviations_;
  };
};

}  // namespace

void run_columns(Context& context, const ForwardParams& params, const ColumnPlan& plan) {
  with_types(params.problem, [&]<class In, class Parameter, class Out>() {
    run_column_pass<Forward<In, Parameter, Out>>(context, "layer_norm_columns", plan, params);
  });
}

}  // namespace paddle_ops::norm
