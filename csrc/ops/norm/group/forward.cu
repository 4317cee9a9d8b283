// Group norm's forward pass, in the three stages of planes.cuh.
#include "device/activation.cuh"
#include "ops/norm/group/planes.cuh"
#include "ops/norm/moments.cuh"

namespace paddle_ops::group_norm {
namespace {

struct KernelParams : ForwardParams {
  void* moments;  // one for each plane
};

template <class Input, class Output>
struct Forward {
  using In = Input;
  using Out = Output;
  using Real = Accumulator<In>;
  using Params = KernelParams;
  using Summary = norm::Moments<Real>;
  using Result = Out;
  static constexpr bool kReadsGradient = false;

  // The moments need none of a plane's numbers.
  struct EarlyPlane {
    EarlyPlane() = default;
    __device__ EarlyPlane(const Params&, int64_t) {}
  };
  using FinishedPlane = Plane<In>;

  template <class Pixels, class IsHeld>
  __device__ static Summary summarize(Activation, const EarlyPlane&, const Pixels& x, const Pixels&,
                                      IsHeld is_held) {
    // One of so few pixels is near enough to their mean. A row's tail is held without its head.
    const Real centre = is_held(0) ? x[0] : x[1 % x.size()];
    Real count = 0, distances = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < x.size(); ++i) {
      const Real distance = x[i] - centre;
      if (is_held(i)) count += 1, distances += distance, squares += distance * distance;
    }
    return Summary::around(centre, count, {distances, squares});
  }

  __device__ static void keep(const Params& params, int64_t plane, const Summary& moments) {
    static_cast<Summary*>(params.moments)[plane] = moments;
  }

  __device__ static Summary contribution(const Params& params, int64_t plane) {
    return static_cast<const Summary*>(params.moments)[plane];
  }

  __device__ static void finish(const Params& params, int64_t group, const Summary& moments) {
    static_cast<Real*>(params.mean)[group] = moments.mean;
    static_cast<Real*>(params.inverse_deviation)[group] = rsqrt(moments.variance() + Real(params.eps));
  }

  __device__ static Out* result(const Params& params) { return static_cast<Out*>(params.output); }

  template <class PlaneOf, class Elements>
  __device__ static Elements apply(Activation activation, PlaneOf plane_of, Elements x, const Elements&) {
#pragma unroll
    for (int e = 0; e < x.size(); ++e) x[e] = plane_of(e).preactivation(x[e]);
    return activate(activation, x);
  }
};

}  // namespace

void forward(Context& context, const ForwardParams& given) {
  const Problem& problem = given.problem;
  with_float_types(problem.input_type, problem.output_type, [&]<class In, class Out>() {
    using Measure = Forward<In, In>;  // which writes no output
    const KernelParams params{given, context.scratch(problem.planes() * sizeof(typename Measure::Summary))};
    if (try_whole_groups<Forward<In, Out>>(context, "group_norm_whole", params)) return;
    summarize_planes<Measure>(context, "group_norm_planes", params);
    merge_groups<Measure>(context, "group_norm_groups", params);
    write_planes<Forward<In, Out>>(context, "group_norm_write", params);
  });
}

}  // namespace paddle_ops::group_norm
