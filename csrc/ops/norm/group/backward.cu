// Group norm's backward pass, in the three stages of planes.cuh. It computes the activation's input again.
// The planes' sums also give the parameters' gradients, once they are added up over the batch.
#include "device/activation.cuh"
#include "ops/norm/gradients.cuh"
#include "ops/norm/group/planes.cuh"
#include "ops/shared/column_sum.h"

namespace paddle_ops::group_norm {
namespace {

// Here g is the gradient of the activation's input.
struct KernelParams : BackwardParams {
  void* plane_sums;   // [2, planes]: of g, and of g * xhat
  void* group_means;  // [groups, 2]: of g * weight, and of g * weight * xhat
};

template <class Input, class Output>
struct Backward {
  using In = Input;
  using Out = Output;
  using Real = Accumulator<In>;
  using Params = KernelParams;
  using Summary = norm::GradientSums<Real>;
  using Result = In;
  static constexpr bool kReadsGradient = true;

  using EarlyPlane = Plane<In>;

  struct FinishedPlane : Plane<In> {
    std::array<Real, 2> means;

    FinishedPlane() = default;
    __device__ FinishedPlane(const Params& params, int64_t index)
        : Plane<In>(params, index),
          means(load_values<2>(static_cast<const Real*>(params.group_means) +
                               2 * (index / params.problem.group_channels))) {}
  };

  template <class PlaneOf, class Elements>
  __device__ static Elements before_activation(Activation activation, PlaneOf plane_of, Elements x,
                                               const Elements& dy) {
    if (activation == Activation::Identity) return dy;
#pragma unroll
    for (int e = 0; e < x.size(); ++e) x[e] = plane_of(e).preactivation(x[e]);
    return through_activation(activation, dy,
                              slope_needs_input(activation) ? x : activate_simple(activation, x));
  }

  template <class Pixels, class IsHeld>
  __device__ static Summary summarize(Activation activation, const EarlyPlane& plane, const Pixels& x,
                                      const Pixels& dy, IsHeld is_held) {
    const Pixels g = before_activation(activation, [&](int) { return plane; }, x, dy);
    Summary total = Summary::empty();
#pragma unroll
    for (int i = 0; i < x.size(); ++i) {
      if (is_held(i)) total = total.merged({{g[i], g[i] * plane.normalized(x[i])}});
    }
    return total;
  }

  __device__ static void keep(const Params& params, int64_t plane, const Summary& total) {
    Real* sums = static_cast<Real*>(params.plane_sums) + plane;
    sums[0] = total.sums[0], sums[params.problem.planes()] = total.sums[1];
  }

  __device__ static Summary contribution(const Params& params, int64_t plane) {
    const Real* sums = static_cast<const Real*>(params.plane_sums) + plane;
    const Real weight = load_parameter<In>(params.problem, params.weight, plane, Real(1));
    return {{weight * sums[0], weight * sums[params.problem.planes()]}};
  }

  __device__ static void finish(const Params& params, int64_t group, const Summary& total) {
    const Real count = params.problem.group_channels * params.problem.pixels;
    store_values(static_cast<Real*>(params.group_means) + 2 * group,
                 map(total.sums, [&](Real sum) { return sum / count; }));
  }

  __device__ static In* result(const Params& params) { return static_cast<In*>(params.grad_input); }

  template <class PlaneOf, class Elements>
  __device__ static Elements apply(Activation activation, PlaneOf plane_of, const Elements& x,
                                   const Elements& dy) {
    Elements g = before_activation(activation, plane_of, x, dy);
#pragma unroll
    for (int e = 0; e < x.size(); ++e) {
      const FinishedPlane plane = plane_of(e);
      g[e] = (g[e] * plane.weight - plane.means[0] - plane.normalized(x[e]) * plane.means[1]) *
             plane.inverse_deviation;
    }
    return g;
  }
};

}  // namespace

void backward(Context& context, const BackwardParams& given) {
  const Problem& problem = given.problem;
  const DType real = accumulator_of(problem.input_type);
  const KernelParams params{given, context.scratch(2 * problem.planes() * size_of(real)),
                            context.scratch(2 * problem.groups() * size_of(real))};
  with_float_types(problem.input_type, problem.output_type, [&]<class In, class Out>() {
    if (params.grad_input && try_whole_groups<Backward<In, Out>>(context, "group_norm_grad_whole", params))
      return;
    summarize_planes<Backward<In, Out>>(context, "group_norm_grad_planes", params);
    if (!params.grad_input) return;
    merge_groups<Backward<In, In>>(context, "group_norm_grad_groups", params);
    write_planes<Backward<In, Out>>(context, "group_norm_grad_write", params);
  });

  const auto over_batch = [&](int64_t first, void* result) {
    return FoldJob{
        {advance(params.plane_sums, real, first), problem.batch, problem.channels}, problem.channels, result};
  };
  const FoldJob jobs[] = {over_batch(0, params.grad_bias), over_batch(problem.planes(), params.grad_weight)};
  fold(context, problem.parameter_type, jobs);
}

}  // namespace paddle_ops::group_norm
