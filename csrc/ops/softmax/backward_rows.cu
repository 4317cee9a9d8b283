// The gradient of softmax over the last axis. RowPlan says which threads hold a row, and RowTeam how they
// add up its one sum. Any length.
#include "ops/softmax/math.cuh"
#include "ops/softmax/plan.h"
#include "rows/kernels.cuh"

namespace paddle_ops::softmax {
namespace {

template <class In, class Out>
struct Backward {
  using Real = Accumulator<In>;
  using Params = BackwardParams;
  using Summary = GradientSum<Real>;
  using Input = Out;
  using Output = In;
  static constexpr int kValuesPerPack = kBackwardValuesPerPack;

  __device__ static std::array<const Out*, 2> inputs(const Params& params) {
    return {static_cast<const Out*>(params.grad_output), static_cast<const Out*>(params.output)};
  }
  __device__ static std::tuple<In*> outputs(const Params& params) {
    return {static_cast<In*>(params.grad_input)};
  }

  template <class Slice>
  struct Thread {
    bool is_log;

    __device__ Thread(const Params& params, const Slice&) : is_log(params.problem.log) {}

    template <class Team>
    __device__ void operator()(const Slice& slice, Team& team, std::array<const Out*, 2> inputs,
                               std::tuple<In*> results) const {
      In* grad_input = std::get<0>(results);
      const auto grads = slice.load_at_any_address(inputs[0], 0), outputs = slice.load(inputs[1], 0);
      auto own = Summary::empty();
      slice.for_each(
          [&](int part, int e) { own.add(is_log, widen(grads[part])[e], widen(outputs[part])[e]); });
      const Summary row = team.whole_row(Summary{team.sum(own.sum)}, slice.row, slice.index);
      if (team.only_measures()) return;

      const auto write = [&](auto gradient) {
#pragma unroll
        for (int part = 0; part < Slice::kParts; ++part) {
          auto dx = widen(grads[part]);
          for (int e = 0; e < Slice::kWidth; ++e) dx[e] = gradient(dx[e], widen(outputs[part])[e]);
          slice.store(grad_input, part, dx);
        }
      };
      if (is_log) {
        write([&](Real dy, Real y) { return row.log_softmax_gradient(dy, y); });
      } else {
        write([&](Real dy, Real y) { return row.softmax_gradient(dy, y); });
      }
    }
  };
};

}  // namespace

void run_rows(Context& context, const BackwardParams& params, const RowPlan& plan) {
  with_float_types(params.problem.input_type, params.problem.output_type, [&]<class In, class Out>() {
    run_row_pass<Backward<In, Out>>(context, PADDLE_OPS_ROW_NAMES("softmax_grad"), plan, params);
  });
}

}  // namespace paddle_ops::softmax
