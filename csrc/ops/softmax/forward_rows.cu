// Softmax over the last axis. RowPlan says which threads hold a row, and RowTeam how they reduce. Each block
// exponentiates against its own maximum, so blocks that share a row exchange only once. Any length.
#include "ops/softmax/math.cuh"
#include "ops/softmax/plan.h"
#include "rows/kernels.cuh"

namespace paddle_ops::softmax {
namespace {

template <class In, class Out>
struct Forward {
  using Real = Accumulator<In>;
  using Params = ForwardParams;
  using Summary = Normalizer<Real>;
  using Input = In;
  using Output = Out;
  static constexpr int kValuesPerPack = kPackWidth<In, Out>;

  __device__ static std::array<const In*, 1> inputs(const Params& params) {
    return {static_cast<const In*>(params.input)};
  }
  __device__ static std::tuple<Out*> outputs(const Params& params) {
    return {static_cast<Out*>(params.output)};
  }

  template <class Slice>
  struct Thread {
    bool is_log;

    __device__ Thread(const ForwardParams& params, const Slice&) : is_log(params.problem.log) {}

    template <class Team>
    __device__ void operator()(const Slice& slice, Team& team, std::array<const In*, 1> input,
                               std::tuple<Out*> outputs) const {
      Out* output = std::get<0>(outputs);
      auto x = widen(slice.load_at_any_address(input[0], -INFINITY));
      const Real max = team.max(slice.reduce([&](int part, int e) { return x[part][e]; },
                                             [](Real a, Real b) { return fmax(a, b); }));
      const Real pivot = pivot_of(max);
      const Real sum =
          is_log ? slice.sum([&](int part, int e) { return flushed_exponential(x[part][e] - pivot); })
                 : slice.sum([&](int part, int e) {
                     return x[part][e] = exponential_for<Out>(x[part][e] - pivot);
                   });
      const Summary row = team.whole_row(Summary{max, team.sum(sum)}, slice.row, slice.index);
      if (team.only_measures()) return;

      const auto write = [&](auto finish) {
#pragma unroll
        for (int part = 0; part < Slice::kParts; ++part) slice.store(output, part, map(x[part], finish));
      };
      if (is_log) {
        write([max = row.max, log_sum = log(row.sum)](Real value) { return value - max - log_sum; });
      } else {
        write(
            [scale = exponential(max - row.max) * reciprocal(row.sum)](Real power) { return power * scale; });
      }
    }
  };
};

}  // namespace

void run_rows(Context& context, const ForwardParams& params, const RowPlan& plan) {
  with_float_types(params.problem.input_type, params.problem.output_type, [&]<class In, class Out>() {
    run_row_pass<Forward<In, Out>>(context, PADDLE_OPS_ROW_NAMES("softmax"), plan, params);
  });
}

}  // namespace paddle_ops::softmax
