// Softmax over any axis but the last. rows/columns.cuh says who holds a column. Any size.
#include "ops/softmax/math.cuh"
#include "ops/softmax/plan.h"
#include "rows/columns.cuh"

namespace paddle_ops::softmax {
namespace {

template <class In, class Out>
struct Forward {
  using Params = ForwardParams;
  using Summary = Normalizer<Accumulator<In>>;
  using Input = In;
  static constexpr ColumnWork kWork = ColumnWork::Both;
  static constexpr int kRegisters = registers_by_size<In>(64, 80);

  template <class Slice>
  class Thread {
   public:
    using Summaries = std::array<Summary, Slice::kWidth>;

    __device__ Thread(const Params& params, const Slice&) : params_(params) {}

    __device__ void load(const Slice& slice) { x_ = slice.template load<In>(params_.input, -INFINITY); }

    __device__ void add(const Slice&, Summaries& summaries) const {
      for (int e = 0; e < Slice::kWidth; ++e) summaries[e].add(column_of(x_, e));
    }

    // Turns each sum into the term that `store` applies.
    __device__ void finish(const Slice&, const Summaries& totals) {
      totals_ = totals;
      for (Summary& total : totals_) total.sum = params_.problem.log ? log(total.sum) : reciprocal(total.sum);
    }

    __device__ void store(const Slice& slice) const {
      const auto write = [&](auto finish) {
#pragma unroll
        for (int step = 0; step < Slice::kDepth; ++step) {
          auto y = widen(x_[step]);
          for (int e = 0; e < Slice::kWidth; ++e) y[e] = finish(y[e] - totals_[e].max, totals_[e].sum);
          slice.template store<Out>(params_.output, step, y);
        }
      };
      if (params_.problem.log) {
        write([](auto shifted, auto log_sum) { return shifted - log_sum; });
      } else {
        write([](auto shifted, auto scale) { return exponential_for<Out>(shifted) * scale; });
      }
    }

   private:
    const Params& params_;
    typename Slice::Steps<In> x_;
    Summaries totals_;
  };
};

template <class In, class Out>
struct Backward {
  using Params = BackwardParams;
  using Summary = GradientSum<Accumulator<In>>;
  using Input = In;
  static constexpr ColumnWork kWork = ColumnWork::Both;
  static constexpr int kRegisters = registers_by_size<Out>(80, 128);

  template <class Slice>
  class Thread {
   public:
    using Summaries = std::array<Summary, Slice::kWidth>;

    __device__ Thread(const Params& params, const Slice&) : params_(params) {}

    __device__ void load(const Slice& slice) {
      dy_ = slice.template load<Out>(params_.grad_output, 0),
      y_ = slice.template load<Out>(params_.output, 0);
    }

    __device__ void add(const Slice&, Summaries& summaries) const {
#pragma unroll
      for (int step = 0; step < Slice::kDepth; ++step) {
        for (int e = 0; e < Slice::kWidth; ++e)
          summaries[e].add(params_.problem.log, widen(dy_[step])[e], widen(y_[step])[e]);
      }
    }

    __device__ void finish(const Slice&, const Summaries& totals) { totals_ = totals; }

    __device__ void store(const Slice& slice) const {
      const auto write = [&](auto gradient) {
#pragma unroll
        for (int step = 0; step < Slice::kDepth; ++step) {
          auto dx = widen(dy_[step]);
          for (int e = 0; e < Slice::kWidth; ++e) dx[e] = gradient(totals_[e], dx[e], widen(y_[step])[e]);
          slice.template store<In>(params_.grad_input, step, dx);
        }
      };
      if (params_.problem.log) {
        write([](const Summary& total, auto dy, auto y) { return total.log_softmax_gradient(dy, y); });
      } else {
        write([](const Summary& total, auto dy, auto y) { return total.softmax_gradient(dy, y); });
      }
    }

   private:
    const Params& params_;
    typename Slice::Steps<Out> dy_, y_;
    Summaries totals_;
  };
};

template <template <class, class> class Pass, class Params>
void run(Context& context, const char* name, const Params& params, const ColumnPlan& plan) {
  with_float_types(params.problem.input_type, params.problem.output_type, [&]<class In, class Out>() {
    run_column_pass<Pass<In, Out>>(context, name, plan, params);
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
