// The MMA strategy's kernel, for both passes. shape.h describes the team.
//
// A step is: load the vectors, multiply, apply the Cell, send, and wait once. The built-in cells run only as
// torch has them.
#pragma once

#include "ops/rnn/mma/cluster/gather.cuh"
#include "ops/rnn/mma/cluster/movers.cuh"
#include "ops/rnn/mma/cluster/scatter.cuh"
#include "ops/rnn/mma/cluster/unit_sums.cuh"

namespace paddle_ops::rnn {

template <size_t kWidth>
__device__ std::array<bool, kWidth> unless(std::array<bool, kWidth> mask,
                                           const std::array<bool, kWidth>& other) {
  for (int e = 0; e < kWidth; ++e) mask[e] &= !other[e];
  return mask;
}

template <class Cell, MmaShape kShape>
__device__ void run_cells(const ForwardRecurrence& params, const Team<kShape>& team) {
  Cells<Cell, kShape> cells(team, Gather<kShape>::column(), Gather<kShape>::unit());
  const auto biases = cells.load_biases();
  auto states = choose_each(cells.start_anew(), {},
                            cells.load_states(params.window.carry_at_first(), params.layer.initial_states));
  Gather<kShape> product(team);
  auto options =
      options_or_sums<Cell, UnitSums<kShape>>(CellOptions::torchs(), team, product.column(), product.unit());
  team.meet();

  const bool saves = pin(params.gates != nullptr);
  product.send({states[0]}, cells.have(0));
  cells.for_steps([&](int position) {
    ForwardStep<Cell, UnitsOf<kShape>, kShape.kernel.split == Split::None> step(
        biases, [&](int value) { return cells.read(value); });
    const auto is_live = cells.have(position), is_reset = cells.flags();
    step.finish(options, product.receive(step.addends()), states);
    product.send({step.next[0]}, unless(is_live, is_reset));
    states = choose_each(is_live, choose_each(is_reset, {}, step.next), states);
    cells.template write<Cell::kSlotsReadBack>(step, saves);
  });
  product.await();
  cells.store_states(params.window.carry_at_end(params.layer), params.final_states, states);
}

template <class Cell, MmaShape kShape>
__device__ void run_cells(const BackwardRecurrence& params, const Team<kShape>& team) {
  using Units = UnitsOf<kShape>;
  using Product = std::conditional_t<kShape.gathers(), Gather<kShape>, Scatter<kShape>>;
  Cells<Cell, kShape> cells(team, Product::column(), Product::unit());
  auto carried = cells.load_states(params.window.carry_at_end(params.layer), params.grad_final_states);
  const auto constants = cells.load_constants();
  Product product(team);
  auto options =
      options_or_sums<Cell, UnitSums<kShape>>(CellOptions::torchs(), team, product.column(), product.unit());
  team.meet();

  constexpr float kNothing = -0.f;  // adding it compiles to no instruction
  const std::array<Units, 1> no_addend{array_of<0, kShape.kernel.width>([](int) { return kNothing; })};
  std::array<BiasSums<Cell>, kShape.kernel.width> bias_sums;
  const int last = cells.steps() - 1;
  // A Scatter that has sent nothing receives zeros.
  if constexpr (kShape.gathers()) product.send({}, {});
  cells.for_steps([&](int position) {
    const auto is_live = cells.have(last - position), was_reset = cells.flags();
    const Units previous =
        choose_each(was_reset, {}, std::array<Units, 1>{cells.read(kOutputValue<Cell>)})[0];
    BackwardStep<Cell, Units> step(options, carried, constants, previous,
                                   [&](int value) { return cells.read(value); });
    step.finish(options, product.receive(no_addend, step.prepared_bits())[0]);
    product.send(step.recurrent(), unless(is_live, was_reset));
    carried = choose_each(is_live, choose_each(was_reset, {}, step.grads.states), carried);
    cells.template write<Cell::shape().sums()>(step);
    for (int e = 0; e < kShape.kernel.width; ++e) bias_sums[e].add(is_live[e], step, e);
  });
  cells.store_bias_sums(params, bias_sums);
  carried[0] = product.receive({carried[0]})[0];
  cells.store_states(params.window.carry_at_first(), params.grad_initial_states, carried);
}

template <class Cell, class Recurrence, int kKernel>
constexpr MmaShape kMmaShape{kMmaKernels[kKernel], Cell::shape(),
                             std::is_same_v<Recurrence, BackwardRecurrence>};

template <class Cell, class Recurrence, int kKernel>
__global__ void __launch_bounds__(kMmaShape<Cell, Recurrence, kKernel>.threads(), 1)
    mma_cluster(PADDLE_OPS_GRID_CONSTANT Pipeline<Recurrence> pipeline, PADDLE_OPS_GRID_CONSTANT Plan plan) {
  constexpr MmaShape kShape = kMmaShape<Cell, Recurrence, kKernel>;
  constexpr MmaKernel kOwn = kShape.kernel;
  // The three warpgroups start with 168 registers a thread.
  constexpr int kMoverRegisters = kShape.projects() ? 88 : 56,
                kCellRegisters = (3 * 168 - kMoverRegisters) / 2;
  if constexpr (kOwn.is_lone() ? kHasAsyncCopy : kOwn.shifts_registers() ? kHasSm90a : kHasClusters) {
    const Team<kShape> team(pipeline, plan);
    // The shuffle tells the compiler that a warp does not diverge here.
    if (__shfl_sync(kAllLanes, threadIdx.x, 0) < kShape.cell_threads()) {
      if constexpr (kOwn.shifts_registers()) grow_registers<kCellRegisters>();
      run_cells<Cell>(team.params, team);
    } else {
      if constexpr (kOwn.shifts_registers()) shrink_registers<kMoverRegisters>();
      const DType dtype = kOwn.takes_16_bit_layers() ? team.params.layer.dtype : DType::Float32;
      with_narrow_type(dtype, [&]<class T>() { Mover<Cell, kShape, T>(team).run(); });
    }
  }
}

}  // namespace paddle_ops::rnn
