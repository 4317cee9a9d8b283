// The norms' three gradients in one pass, on a 1D grid that fills the card once.
//
// A team walks along the rows, and each of its threads keeps its columns. The next rows wait in shared
// memory, in slots that only their own thread touches: the row reduction is the only synchronisation. At the
// end each team writes one partial row for `fold`. With few rows, further blocks add up the columns instead.
// A row is held by part of a warp, a block, a cluster or a cooperative grid; past that the kernel runs twice.
#include "ops/norm/row_ring.cuh"
#include "rows/launch.cuh"

namespace paddle_ops::norm {
namespace {

struct KernelParams : BackwardParams {
  int64_t row_blocks;  // any after these add up columns
  int64_t row_step;    // the rows that they hold at once
  void* partials;
};

// Both parameters' gradients in one column, by one thread.
template <class In, class Parameter, class Out, class Real = Accumulator<In>>
__device__ void add_up_column(const BackwardParams& params, int column) {
  constexpr int kInFlight = 8;
  const int rows = params.problem.outer, columns = params.problem.length;
  if (column >= columns) return;
  Real grad_weight = 0, grad_bias = 0;
#pragma unroll 1
  for (int first = 0; first < rows; first += kInFlight) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int row = min(first + i, rows - 1);
      const Real x = widen(static_cast<const In*>(params.input)[row * columns + column]);
      const Real dy = widen(static_cast<const Out*>(params.grad_output)[row * columns + column]);
      const Real mean = static_cast<const Real*>(params.mean)[row],
                 variance = static_cast<const Real*>(params.variance)[row];
      const Real product = dy * ((x - mean) * InverseDeviation<Real>(params.problem)(variance));
      grad_weight += first + i < rows ? product : 0;
      grad_bias += first + i < rows ? dy : 0;
    }
  }
  if (params.grad_weight)
    static_cast<Parameter*>(params.grad_weight)[column] = narrow<Parameter>(grad_weight);
  if (params.grad_bias) static_cast<Parameter*>(params.grad_bias)[column] = narrow<Parameter>(grad_bias);
}

template <class In, class Parameter, class Out, class Slice, class Real = Accumulator<In>,
          class Ring = RowRing<In, Out, Slice, kRowStages>>
__global__ void __launch_bounds__(Ring::kThread.per_sm(), 1)
    backward_persistent(KernelParams params, RowPlan plan, Summaries<GradientSums<Real>> summaries) {
  if (blockIdx.x >= params.row_blocks) {
    await_previous_kernel();
    return add_up_column<In, Parameter, Out>(params,
                                             (blockIdx.x - params.row_blocks) * blockDim.x + threadIdx.x);
  }
  Slice slice(plan);
  RowTeam<GradientSums<Real>> team(plan, summaries);
  Ring ring(params, slice, params.row_step);
  await_previous_kernel();

#pragma unroll 1
  for (int stage = 0; stage < Ring::kStages - 1; ++stage) ring.fetch();
  Gradients<In, Parameter, Out, Slice> gradients(params, slice);
  int64_t left = plan.matrix.rows - int64_t(plan.by_slices.divide(blockIdx.x)) * plan.rows_per_block;
  for (; left > 0; left -= params.row_step, slice.skip(params.row_step)) {
    ring.fetch();
    gradients.take(slice, ring.read(slice, gradients), team, static_cast<In*>(params.grad_input),
                   ring.grad_sum(slice));
  }
  if (params.partials && !team.only_measures()) gradients.write_partial_rows(slice, plan, params.partials);
}

// A row's sums take longer to go round the card than the row takes to load. So the blocks measure and post
// one row ahead of the row that they finish.
template <class In, class Parameter, class Out, class Slice, class Real = Accumulator<In>,
          class Ring = RowRing<In, Out, Slice, kGridRowStages>>
__global__ void __launch_bounds__(Ring::kThread.per_sm(), 1)
    backward_grid(KernelParams params, RowPlan plan, Summaries<GradientSums<Real>> summaries) {
  Slice slice(plan);
  ThreadGroup block(plan.lanes);
  const RowBoard<GradientSums<Real>> board(plan, summaries.board);
  Ring ring(params, slice, params.row_step);
  await_previous_kernel();

#pragma unroll 1
  for (int stage = 0; stage < Ring::kStages; ++stage) ring.fetch();
  Gradients<In, Parameter, Out, Slice> gradients(params, slice);
  board.post(0, gradients.measure(ring.read(slice, gradients), block), slice.index);
  auto seen = board.look(0);
  for (unsigned round = 0; slice.exists(); ++round, slice.skip(params.row_step)) {
    Slice next = slice;
    next.skip(params.row_step);
    if (next.exists())
      board.post(round + 1, gradients.measure(ring.template read<true>(next, gradients), block), slice.index);
    const auto whole = board.total(round, seen, block);
    const auto row = ring.read(slice, gradients);
    gradients.accumulate(row);
    if (params.grad_input)
      gradients.write(slice, row, whole, static_cast<In*>(params.grad_input), ring.grad_sum(slice));
    seen = board.look(round + 1);  // before the copies, which it would wait behind
    ring.fetch();
  }
  if (params.partials) gradients.write_partial_rows(slice, plan, params.partials);
}

}  // namespace

void run_backward_persistent(Context& context, const BackwardParams& params, const RowPlan& plan,
                             void* partials) {
  const KernelParams all{params, plan.shape.grid, plan.teams() * plan.rows_per_block, partials};
  RowPlan extended = plan;
  if (!partials && (params.grad_weight || params.grad_bias)) {
    extended.shape.grid += round_up(ceil_div(plan.matrix.columns, plan.shape.block), plan.shape.cluster);
  }
  with_types(params.problem, [&]<class In, class Parameter, class Out>() {
    constexpr int kWidth = kPackWidth<In, Out>;
    constexpr int kUsualPacks = PersistentThread::usual_packs(kWidth);
    const auto run = [&]<int kPacks, bool kRagged = false>() {
      launch_rows(context, PADDLE_OPS_ROW_NAMES("layer_norm_grad"),
                  backward_persistent<In, Parameter, Out, RowSlice<kWidth, kPacks, kRagged>>, extended, all,
                  backward_grid<In, Parameter, Out, RowSlice<kWidth, kUsualPacks, kRagged>>);
    };
    if (plan.matrix.is_ragged()) return run.template operator()<kUsualPacks, true>();
    with_constant<1, 2, 3, kUsualPacks>(plan.packs, run);
  });
}

}  // namespace paddle_ops::norm
