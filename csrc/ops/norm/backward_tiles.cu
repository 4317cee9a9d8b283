// The norms' backward pass for short ragged rows. A block takes tile after tile, with barriers between its
// copies and its arithmetic; the SM's other blocks keep the memory busy meanwhile.
#include "ops/norm/gradients.cuh"
#include "rows/team.cuh"
#include "rows/tile.cuh"
#include "runtime/launch.cuh"

namespace paddle_ops::norm {
namespace {

template <class In, class Parameter, class Out, int kValues, class Real = Accumulator<In>>
__global__ void __launch_bounds__(kTileThreads, sizeof(In) < 8 ? kPersistentTilesPerSm : 1)
    backward_tiles(BackwardParams params, RowPlan plan, void* partials) {
  const int columns = plan.matrix.columns;
  const auto first = TileSlice<kValues>::in_tile(plan, 0, 0, 0);
  TileTeam team(plan);
  await_previous_kernel();

  Gradients<In, Parameter, Out, TileSlice<kValues>> gradients(params, first);
  for (int64_t index = blockIdx.x; index * plan.tile_rows < plan.matrix.rows; index += gridDim.x) {
    RowTile tile(plan, index);
    const In* x = tile.stage(static_cast<const In*>(params.input), columns);
    const Out* dy = tile.stage(static_cast<const Out*>(params.grad_output), columns);
    const Real* mean = tile.stage(static_cast<const Real*>(params.mean), 1);
    const Real* variance = tile.stage(static_cast<const Real*>(params.variance), 1);
    // The sum's gradient waits where the input's will be, once the last tile's has left.
    if (params.grad_sum) __syncthreads();
    In* dx = params.grad_sum ? tile.stage(static_cast<const In*>(params.grad_sum), columns)
                             : tile.reserve<In>(columns);
    tile.for_each_row<kValues>([&](const auto& slice) {
      const int row = slice.exists() ? slice.row - tile.first_row : 0;
      gradients.take(slice,
                     gradients.prepare(slice, slice.load(x, 0), slice.load(dy, 0),
                                       slice.exists() ? mean[row] : 0, variance[row]),
                     team, dx, [&](int part) { return slice.load(dx, part, 0); });
    });
    if (params.grad_input) tile.write(static_cast<In*>(params.grad_input), dx, columns);
  }
  if (partials) gradients.write_partial_rows(first, plan, partials);
}

}  // namespace

void run_backward_tiles(Context& context, const BackwardParams& params, const RowPlan& plan, void* partials) {
  with_types(params.problem, [&]<class In, class Parameter, class Out>() {
    with_tile_values(plan, [&]<int kValues>() {
      launch(context, "layer_norm_grad_tile", backward_tiles<In, Parameter, Out, kValues>, plan.shape, params,
             plan, partials);
    });
  });
}

}  // namespace paddle_ops::norm
