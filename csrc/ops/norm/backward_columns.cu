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
  using Input = In;
  static constexpr ColumnWork kWork = ColumnWork::Both;
  static constexpr int kRegisters = registers_by_size<Out>(96, 128);

  template <class Slice>
  class Thread {
   public:
    static constexpr int kWidth = Slice::kWidth, kDepth = Slice::kDepth;
    using Summaries = std::array<Summary, kWidth>;

    __device__ Thread(const Params& params, const Slice& slice) : params_(params) {
      if (!slice.exists()) return;
      means_ = load_values<kWidth>(static_cast<const Real*>(params.mean) + slice.column);
      inverse_deviations_ = map(load_values<kWidth>(static_cast<const Real*>(params.variance) + slice.column),
                                InverseDeviation<Real>(params.problem));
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
        for (int e = 0; e < kWidth; ++e)
          summaries[e] =
              summaries[e].merged({{scaled(step, e), scaled(step, e) * normalized(slice, step, e)}});
      }
    }

    __device__ void finish(const Slice&, const Summaries& totals) { totals_ = totals; }

    __device__ void store(const Slice& slice) const {
      const InputGradient<Real> gradient(params_.problem);
      std::array<Real, 2 * kDepth> sums{};  // by step, of the weight's gradient and of the bias's
#pragma unroll
      for (int step = 0; step < kDepth; ++step) {
        Values<In, kWidth> dx;
        for (int e = 0; e < kWidth; ++e) {
          const Real dy = widen(dy_[step])[e], xhat = normalized(slice, step, e);
          dx[e] = gradient(totals_[e], scaled(step, e), xhat, inverse_deviations_[e]);
          sums[2 * step] += dy * xhat, sums[2 * step + 1] += dy;
        }
        if (params_.grad_input) slice.template store<In>(params_.grad_input, step, dx);
      }
      if (params_.partials) write_partial_row(slice, sums);
    }

   private:
    // Where the thread holds nothing, these are zero.
    __device__ Real normalized(const Slice& slice, int step, int e) const {
      return slice.holds(step) ? (widen(x_[step])[e] - means_[e]) * inverse_deviations_[e] : 0;
    }
    __device__ Real scaled(int step, int e) const { return widen(dy_[step])[e] * widen(weights_[step])[0]; }

    // In each round of shuffles a lane keeps half of its sums, and sends the others to its partner.
    __device__ void write_partial_row(const Slice& slice, std::array<Real, 2 * kDepth> sums) const {
      const int lanes = min(slice.plan.across, kWarpSize), lane = slice.x % kWarpSize;
      const int64_t length = params_.problem.length,
                    row = int64_t(slice.tile) * ceil_div(slice.plan.across, kWarpSize) + slice.x / kWarpSize;
      Real* partial = static_cast<Real*>(params_.partials) + row * 2 * length;
      int first = 0, kept = 2 * kDepth;  // the lane's sums are these of all
#pragma unroll
      for (int round = 0; 1 << round < kWarpSize; ++round) {
        const int distance = 1 << round, half = kDepth >> round;
        if (distance >= lanes) continue;
        const bool upper = lane & distance;
#pragma unroll
        for (int i = 0; i < kDepth; ++i) {
          const Real low = sums[i], high = sums[half + i];
          if (i < half)
            sums[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
        }
        if (half == 0) sums[0] += __shfl_xor_sync(kAllLanes, sums[0], distance);
        if (half > 0) first += upper * half, kept = half;
      }
#pragma unroll
      for (int i = 0; i < 2 * kDepth; ++i) {
        if (i == kept) break;
        const int step = (first + i) / 2;
        if (lane < 2 * kDepth && slice.owns(step))
          *slice.at_position(partial + (first + i) % 2 * length, step) = sums[i];
      }
    }

    const Params& params_;
    Values<In, kWidth> means_{}, inverse_deviations_{};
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
