// The norms' backward pass over an axis that is not the last. rows/columns.cuh says who holds a column. The
// threads of a warp that share a position add up the parameters' gradients there, into a partial row. Any
// size.
#include "device/reduce.cuh"
#include "ops/norm/gradients.cuh"
#include "rows/columns.cuh"

namespace paddle_ops::norm {
namespace {

struct KernelParams : BackwardParams {
  void* partials;
};

template <class In, class Parameter, class Out>
struct Backward {
  using Real = Accumulator<In>;
  using Params = KernelParams;
  using Summary = GradientSums<Real>;
  static constexpr ColumnWork kWork = ColumnWork::Both;
  static constexpr int kBytes = sizeof(In) + sizeof(Out);

  template <class Slice>
  class Thread {
   public:
    static constexpr int kWidth = Slice::kWidth, kDepth = Slice::kDepth;
    using Summaries = std::array<Summary, kWidth>;

    __device__ Thread(const Params& params, const Slice& slice) : params_(params) {
      if (!slice.exists()) return;
      means_ = load_values<kWidth>(static_cast<const Real*>(params.mean) + slice.column);
      spreads_ = load_values<kWidth>(static_cast<const Real*>(params.variance) + slice.column);
    }

    __device__ void load(const Slice& slice) {
      x_ = slice.template load<In>(params_.input, 0), dy_ = slice.template load<Out>(params_.grad_output, 0);
#pragma unroll
      for (int step = 0; step < kDepth; ++step)
        weights_[step] = slice.template load_position<Parameter>(params_.weight, step, 1);
    }

    __device__ void add(const Slice& slice, Summaries& summaries) const {
#pragma unroll
      for (int step = 0; step < kDepth; ++step) {
        for (int e = 0; e < kWidth && slice.holds(step); ++e)
          summaries[e] = summaries[e].merged({{scaled(step, e), scaled(step, e) * normalized(step, e)}});
      }
    }

    __device__ void finish(const Slice&, const Summaries& totals) { totals_ = totals; }

    __device__ void store(const Slice& slice) const {
      const InputGradient<Real> gradient(params_.problem);
      std::array<Real, 2 * kDepth> sums{};  // by step, of the weight's gradient and of the bias's
#pragma unroll
      for (int step = 0; step < kDepth; ++step) {
        if (!slice.holds(step)) continue;
        Values<In, kWidth> dx;
        for (int e = 0; e < kWidth; ++e) {
          dx[e] = gradient(totals_[e], scaled(step, e), normalized(step, e), inverse_deviation(e));
          sums[2 * step] += widen(dy_[step])[e] * normalized(step, e),
              sums[2 * step + 1] += widen(dy_[step])[e];
        }
        if (params_.grad_input) slice.template store<In>(params_.grad_input, step, dx);
      }
      if (params_.partials) write_partial_row(slice, sums);
    }

   private:
    __device__ Real inverse_deviation(int e) const {
      return InverseDeviation<Real>(params_.problem)(spreads_[e]);
    }
    __device__ Real normalized(int step, int e) const {
      return (widen(x_[step])[e] - means_[e]) * inverse_deviation(e);
    }
    __device__ Real scaled(int step, int e) const { return widen(dy_[step])[e] * widen(weights_[step])[0]; }

    __device__ void write_partial_row(const Slice& slice, std::array<Real, 2 * kDepth> sums) const {
      const int across = slice.plan.across;
      sums = LaneGroup{across}.reduce(sums, [](Real a, Real b) { return a + b; });
      if (slice.x % kWarpSize != 0) return;
      const int64_t length = params_.problem.length,
                    row = int64_t(slice.tile) * ceil_div(across, kWarpSize) + slice.x / kWarpSize;
      Real* partial = static_cast<Real*>(params_.partials) + row * 2 * length;
#pragma unroll
      for (int step = 0; step < kDepth; ++step) {
        if (slice.owns(step))
          partial[slice.position(step)] = sums[2 * step],
          partial[length + slice.position(step)] = sums[2 * step + 1];
      }
    }

    const Params& params_;
    Values<In, kWidth> means_{}, spreads_{};
    typename Slice::Steps<In> x_;
    typename Slice::Steps<Out> dy_;
    Pack<Parameter, 1> weights_[kDepth];
    Summaries totals_;
  };
};

}  // namespace

void run_columns(Context& context, const BackwardParams& params, const ColumnPlan& plan, void* partials) {
  with_types(params.problem, [&]<class In, class Parameter, class Out>() {
    run_column_pass<Backward<In, Parameter, Out>>(context, "layer_norm_grad_columns", plan,
                                                  {params, partials});
  });
}

}  // namespace paddle_ops::norm
