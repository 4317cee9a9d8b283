// Both of group norm's passes have three stages: summarise each plane, merge the planes of each group, and
// write each plane. So the whole card shares the work whatever the number of groups. A plane is a row of
// rows/streams.cuh, or a column of rows/columns.cuh. Any size.
//
// A Pass names its Params, Summary, In, Out and Result, and says whether it `kReadsGradient`. It has:
//
//   summarize(activation, plane, x, dy, is_held)   the Summary of some pixels of one plane
//   keep(params, index, summary)                   stores a whole plane's
//   contribution(params, index)                    what that plane adds to its group's
//   finish(params, group, summary)                 stores a whole group's
//   apply(activation, plane_of, x, dy)             the results for a pack, whose element e is of
//   `plane_of(e)`
//
// `summarize` gets the Pass's EarlyPlane, and `apply` its FinishedPlane. Both are built from the params and a
// plane's index.
#pragma once

#include "ops/norm/group/plan.h"
#include "rows/columns.cuh"
#include "rows/streams.cuh"

namespace paddle_ops::group_norm {

// The type is a run-time option, since a thread loads a parameter only once.
template <class In, class Real = Accumulator<In>>
__device__ Real load_parameter(const Problem& problem, const void* vector, int64_t plane, Real if_absent) {
  if (!vector) return if_absent;
  const int64_t channel = plane % problem.channels;
  return problem.parameter_type == problem.input_type ? widen(static_cast<const In*>(vector)[channel])
                                                      : static_cast<const Real*>(vector)[channel];
}

// The numbers that all pixels of a plane share.
template <class In, class Real = Accumulator<In>>
struct Plane {
  Real mean, inverse_deviation, weight, bias;

  Plane() = default;

  __device__ Plane(const Operands& operands, int64_t index) {
    const int64_t group = index / operands.problem.group_channels;
    mean = static_cast<const Real*>(operands.mean)[group];
    inverse_deviation = static_cast<const Real*>(operands.inverse_deviation)[group];
    weight = load_parameter<In>(operands.problem, operands.weight, index, Real(1));
    bias = load_parameter<In>(operands.problem, operands.bias, index, Real(0));
  }

  __device__ Real normalized(Real x) const { return (x - mean) * inverse_deviation; }
  // Fused by hand, so that both passes round alike, and agree on the side of a relu's kink.
  __device__ Real preactivation(Real x) const { return fma(normalized(x), weight, bias); }
};

// Calls `body(activation)`. The two usual ones get copies of it without branches, in which a thread's packs
// overlap. A stage that `kActivates` nothing needs no copy.
template <bool kActivates = true, class Body>
__device__ void with_activation(const Problem& problem, Body body) {
  if (!kActivates || problem.activation == Activation::Identity) return body(Activation::Identity);
  problem.activation == Activation::Silu ? body(Activation::Silu) : body(problem.activation);
}

// A thread's share of the input, and of the output's gradient if the pass reads that.
template <class Pass, class Slice, size_t kCount>
struct Share {
  std::array<Pack<typename Pass::In, Slice::kWidth>, kCount> x;
  std::array<Pack<typename Pass::Out, Slice::kWidth>, kCount> dy{};

  __device__ void load(const typename Pass::Params& params, const Slice& slice) {
    using In = typename Pass::In;
    using Out = typename Pass::Out;
    x = slice.template load<In>(static_cast<const In*>(params.input), 0);
    if constexpr (Pass::kReadsGradient)
      dy = slice.template load<Out>(static_cast<const Out*>(params.grad_output), 0);
  }

  template <class PlaneOf>
  __device__ void write(const typename Pass::Params& params, const Slice& slice, PlaneOf plane_of) const {
    with_activation(params.problem, [&](Activation activation) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        slice.template store<typename Pass::Result>(
            Pass::result(params), i, Pass::apply(activation, plane_of, widen(x[i]), widen(dy[i])));
      }
    });
  }
};

template <class Pass>
struct OverRows {
  using Params = typename Pass::Params;
  using Summary = typename Pass::Summary;
  // A pack has as many elements as 16 bytes of this. With eight of each of two tensors, threads would spill.
  using Input = std::conditional_t<Pass::kReadsGradient, Accumulator<typename Pass::Out>, typename Pass::Out>;

  __device__ static auto input(const Params& params) {
    return static_cast<const typename Pass::In*>(params.input);
  }

  class Thread {
   public:
    __device__ Thread(const Params& params, int64_t row) : params_(params), row_(row), plane_(params, row) {}

    template <class Slice>
    __device__ void add(Summary& summary, const Slice& slice) const {
      Share<Pass, Slice, Slice::kParts> share;
      share.load(params_, slice);
      with_activation<Pass::kReadsGradient>(params_.problem, [&](Activation activation) {
#pragma unroll
        for (int part = 0; part < Slice::kParts; ++part) {
          const auto is_held = [&](int e) {
            return e < Slice::width(part) && slice.holds(part, e % Slice::kEdges);
          };
          summary = summary.merged(
              Pass::summarize(activation, plane_, widen(share.x[part]), widen(share.dy[part]), is_held));
        }
      });
    }

    __device__ void finish(const Summary& own, ThreadGroup& team, bool leads) const {
      const Summary total = Summary::combine(own, team);
      if (leads) Pass::keep(params_, row_, total);
    }

   private:
    const Params& params_;
    int64_t row_;
    typename Pass::EarlyPlane plane_;
  };

  template <class Slice>
  __device__ static void write(const Params& params, const Slice& slice) {
    Share<Pass, Slice, Slice::kParts> share;
    share.load(params, slice);
    const typename Pass::FinishedPlane plane(params, slice.row);
    share.write(params, slice, [&](int) { return plane; });
  }
};

template <class Pass, ColumnWork kColumnWork>
struct OverColumns {
  using Params = typename Pass::Params;
  using Summary = typename Pass::Summary;
  using Input = typename Pass::Out;
  static constexpr ColumnWork kWork = kColumnWork;
  static constexpr int kRegisters = Pass::kReadsGradient ? 128 : registers_by_size<Input>(72, 80);

  template <class Slice>
  class Thread {
   public:
    using Summaries = std::array<Summary, Slice::kWidth>;

    __device__ Thread(const Params& params, const Slice& slice) : params_(params) {
#pragma unroll
      for (int e = 0; e < Slice::kWidth; ++e) planes_[e] = {params, slice.exists() ? slice.column + e : 0};
    }

    __device__ void load(const Slice& slice) { share_.load(params_, slice); }

    __device__ void add(const Slice& slice, Summaries& summaries) const {
      with_activation<Pass::kReadsGradient>(params_.problem, [&](Activation activation) {
#pragma unroll
        for (int e = 0; e < Slice::kWidth; ++e) {
          summaries[e] = summaries[e].merged(Pass::summarize(activation, planes_[e], column_of(share_.x, e),
                                                             column_of(share_.dy, e),
                                                             [&](int step) { return slice.holds(step); }));
        }
      });
    }

    __device__ void finish(const Slice& slice, const Summaries& totals) const {
#pragma unroll
      for (int e = 0; e < Slice::kWidth; ++e) {
        if (slice.leads_columns()) Pass::keep(params_, slice.column + e, totals[e]);
      }
    }

    __device__ void store(const Slice& slice) const {
      share_.write(params_, slice, [&](int e) { return planes_[e]; });
    }

   private:
    const Params& params_;
    std::conditional_t<kWork == ColumnWork::Writes, typename Pass::FinishedPlane, typename Pass::EarlyPlane>
        planes_[Slice::kWidth];
    Share<Pass, Slice, Slice::kDepth> share_;
  };
};

constexpr int kMergeThreads = 256;

template <class Pass, class Summary = typename Pass::Summary>
__device__ void merge_group(const typename Pass::Params& params, int64_t group, int lanes) {
  const int lane = threadIdx.x % lanes;
  const int64_t channels = params.problem.group_channels, first = group * channels;
  const bool exists = first < params.problem.planes();
  Summary own = Summary::empty();
  for (int64_t channel = lane; exists && channel < channels; channel += lanes)
    own = own.merged(Pass::contribution(params, first + channel));
  ThreadGroup team(lanes, threadIdx.x / lanes);
  const Summary total = Summary::combine(own, team);
  if (exists && lane == 0) Pass::finish(params, group, total);
}

// `lanes` threads take a group.
template <class Pass>
__global__ void __launch_bounds__(kMergeThreads) merge_planes(typename Pass::Params params, int lanes) {
  await_previous_kernel();
  merge_group<Pass>(params, int64_t(blockIdx.x) * (kMergeThreads / lanes) + threadIdx.x / lanes, lanes);
}

// A block takes one group through all three stages, and so finds it in the cache when it reads it again.
template <class Pass, class Slice = RowSlice<kPackWidth<typename OverRows<Pass>::Input>, kStreamPacks, false>>
__global__ void __launch_bounds__(kGroupThreads, kMaxRowThreads / kGroupThreads)
    whole_groups(PADDLE_OPS_GRID_CONSTANT typename Pass::Params params, RowPlan plan) {
  const int channels = params.problem.group_channels;
  Slice slice(plan);
  // Past the group, a team's row does not exist.
  const auto move_to = [&](int channel, int index) {
    const bool is_in_group = channel + slice.row_in_block < channels;
    slice.move_to(is_in_group ? int64_t(blockIdx.x) * channels + channel : plan.matrix.rows, index);
  };
  await_previous_kernel();

  ThreadGroup team(plan.lanes, slice.row_in_block);
#pragma unroll 1
  for (int channel = 0; channel < channels; channel += plan.rows_per_block) {
    move_to(channel, 0);
    const typename OverRows<Pass>::Thread thread(params, slice.exists() ? slice.row : 0);
    auto own = Pass::Summary::empty();
#pragma unroll 1
    for (int index = 0; index < plan.slices; ++index) move_to(channel, index), thread.add(own, slice);
    thread.finish(own, team, slice.exists() && slice.lane == 0);
  }
  __syncthreads();
  if (threadIdx.x < kWarpSize) merge_group<Pass>(params, blockIdx.x, kWarpSize);
  __syncthreads();
#pragma unroll 1
  for (int channel = 0; channel < channels; channel += plan.rows_per_block) {
    move_to(channel, 0);
    if (!slice.exists()) return;
    const typename Pass::FinishedPlane plane(params, slice.row);
#pragma unroll 1
    for (int index = plan.slices - 1; index >= 0; --index) {
      move_to(channel, index);
      Share<Pass, Slice, Slice::kParts> share;
      share.load(params, slice);
      share.write(params, slice, [&](int) { return plane; });
    }
  }
}

template <class Pass>
StreamPlan plan_rows(const Context& context, const Problem& problem) {
  return plan_rows(problem, sizeof(typename OverRows<Pass>::Input), context.device);
}

template <class Pass, ColumnWork kWork>
void run_columns(Context& context, const char* name, const typename Pass::Params& params) {
  const ColumnPlan plan =
      plan_columns(params.problem, sizeof(typename Pass::Out), kWork, Pass::kReadsGradient, context.device);
  run_column_pass<OverColumns<Pass, kWork>>(context, name, plan, params);
}

// All three stages in one launch. Does nothing, and returns false, where that would be slower.
template <class Pass>
bool try_whole_groups(Context& context, const char* name, const typename Pass::Params& params) {
  const auto plan = plan_whole_groups(params.problem, sizeof(typename OverRows<Pass>::Input), context.device);
  if (plan) launch(context, name, whole_groups<Pass>, plan->shape, params, *plan);
  return plan.has_value();
}

// ---- The three stages.

template <class Pass>
void summarize_planes(Context& context, const char* name, const typename Pass::Params& params) {
  if (!suits_rows(params.problem)) return run_columns<Pass, ColumnWork::Reduces>(context, name, params);
  run_reducing_pass<OverRows<Pass>>(context, name, plan_rows<Pass>(context, params.problem), params);
}

template <class Pass>
void merge_groups(Context& context, const char* name, const typename Pass::Params& params) {
  const int lanes = std::min<int64_t>(next_power_of_two(params.problem.group_channels), kMergeThreads);
  launch(context, name, merge_planes<Pass>,
         {ceil_div(params.problem.groups(), kMergeThreads / lanes), kMergeThreads}, params, lanes);
}

template <class Pass>
void write_planes(Context& context, const char* name, const typename Pass::Params& params) {
  if (!suits_rows(params.problem)) return run_columns<Pass, ColumnWork::Writes>(context, name, params);
  RowPlan plan = plan_rows<Pass>(context, params.problem).rows;
  plan.reversed = true;
  run_writing_pass<OverRows<Pass>>(context, name, plan, params);
}

}  // namespace paddle_ops::group_norm
