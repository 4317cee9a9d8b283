// The whole recurrence in one launch, forward or backward.
//
// A thread owns a few hidden units of one sequence, and keeps their state, or its gradient, in float32 or
// float64 for all steps. A Matrix (WarpMatrix or TeamMatrix) holds the recurrent weights in registers and
// does all the synchronising: owners `send` it their values, all threads `multiply`, and owners read the
// `sums`. A step takes one or two such exchanges, as the Cell says. A tile stops at its longest sequence. H
// is limited by the card's registers.
//
// A step is one warp's chain of dependent instructions, at about three cycles each and twenty a
// branch. So steps past a sequence's end run too, under predicates, and options are decided outside the loop.
#pragma once

#include "ops/rnn/common/input_ring.cuh"
#include "ops/rnn/common/step_values.cuh"
#include "ops/rnn/sliced/team.cuh"
#include "ops/rnn/sliced/warp.cuh"

namespace paddle_ops::rnn {

// What the loop over steps would otherwise branch on.
struct Options {
  CellOptions cell;
  const int32_t* resets;
  const int64_t* step_starts;
  Strategy strategy;

  static constexpr Options of(const Layer& layer, const Plan& plan) {
    return {layer.cell, layer.sequences.resets, layer.sequences.step_starts, plan.strategy};
  }

  // These get a kernel of their own, whose registers the rarer cases cannot crowd.
  constexpr bool are_usual() const {
    return cell.has_usual_activations() && !resets && !step_starts && strategy != Strategy::Grid;
  }
};

// Runs `loop(options)`, in a copy where as many of them as possible are constants.
template <class Matrix, bool kUsual, class Loop>
__device__ void with_options_known(const Layer& layer, const Plan& plan, Loop loop) {
  const auto& [cell, resets, step_starts, strategy] = Options::of(layer, plan);
  const bool in_cluster = Matrix::kIsTeam && strategy == Strategy::Cluster;
  if constexpr (kUsual) {
    if (in_cluster) return loop(Options{cell.with_usual_activations(), nullptr, nullptr, Strategy::Cluster});
    loop(Options{cell.with_usual_activations(), nullptr, nullptr, Strategy::Block});
  } else {
    if (Matrix::kIsTeam && strategy == Strategy::Grid)
      return loop(Options{cell, resets, step_starts, Strategy::Grid});
    loop(Options{cell, resets, step_starts, in_cluster ? Strategy::Cluster : Strategy::Block});
  }
}

template <class T, class Cell, bool kUsual, class Matrix, class Ring>
__device__ void run_tile(const ForwardRecurrence& params, const Plan& plan, const Owner& owner,
                         Matrix& matrix, Ring& ring) {
  using Units = typename Matrix::Units;
  constexpr int kWidth = Matrix::kWidth, kSlots = Cell::shape().slots;
  constexpr int kGates = Cell::shape().gates, kJoint = Cell::shape().joint_gates,
                kDirect = Cell::shape().direct_gates;
  const Layer& layer = params.layer;

  // A step's flag says whether the state is reset after it.
  const auto prefetch = [&](int step, const Options& options) {
    const int64_t stride = owner.step_stride(layer, params.projection_blocks);
    for_inputs<Cell, T>(
        params, owner, step, options.step_starts,
        [&](int value, const T* source, bool wanted) { ring.fetch(value, source, stride, wanted); });
    if (options.resets) ring.fetch_flag(params, owner, step);
    ring.turn();
  };
#pragma unroll 1
  for (int step = 0; step < Ring::kStages - 1 && matrix.in_owner_warp(); ++step)
    prefetch(step, Options::of(layer, plan));

  States<Cell, Units> states{};
  Slots<Cell, Units> biases{};  // the Matrix adds those of its own sums
  if (owner.is_active) {
    biases = load_biases<Cell, T, kWidth>(layer, owner.direction, owner.unit);
    matrix.set_biases(
        array_of<0, kGates>([&](int gate) { return biases[Cell::shape().recurrent_sum(gate)]; }));
    states = zero_if(
        starts_anew(layer, owner),
        owner.load_states<T, Cell, kWidth>(layer, params.window.carry_at_first(), layer.initial_states));
  }
  matrix.load(owner.gates, static_cast<const T*>(layer.parameters[owner.direction].weight_hh));

  with_options_known<Matrix, kUsual>(layer, plan, [&](const Options options) {
    const auto& [cell, resets, step_starts, strategy] = options;
    Slots<Cell, Units> slots{};
    Units output{};
    const auto open_gates = [&](const typename Matrix::Sums& sums) {
#pragma unroll
      for (int gate = 0; gate < kJoint; ++gate) slots[gate] = ring.read(gate) + sums[gate];
#pragma unroll
      for (int input = kGates; input < Cell::shape().inputs(); ++input) slots[input] = ring.read(input);
      Cell::open(options.cell, slots);
    };
    // A step's results are stored during the next one, while its state is on its way to the team.
    const auto finish = [&](int step) {
      const int row = owner.row(step, options.step_starts);
      store_values_if(owner.has(step), owner.in_row<T>(params.output, layer, row, 1), output);
      store_slots_if(owner.has(step) && params.gates, owner.gates,
                     owner.in_row<T>(params.gates, layer, row, kSlots), slots);
    };

#pragma unroll 1
    for (int step = 0; step < owner.tile_steps; ++step) {
      matrix.send(strategy, std::array<Units, 1>{states[0]});
      if (matrix.in_owner_warp()) {
        finish(step - 1);
        prefetch(step + Ring::kStages - 1, options);
        ring.await();
      }
      slots = {}, output = {};  // frees their registers for the product
      matrix.template multiply<0, kDirect>(strategy);
      if constexpr (Cell::shape().exchanges() == 2) {
        if (matrix.in_owner_warp()) open_gates(matrix.sums());
        matrix.send(strategy, std::array<Units, 1>{Cell::operand(cell, slots, states)});
        matrix.template multiply<kDirect, kGates - kDirect>(strategy);
      }
      if (!matrix.in_owner_warp()) continue;

      const auto sums = matrix.sums();
      if constexpr (Cell::shape().exchanges() == 1) open_gates(sums);
#pragma unroll
      for (int gate = kJoint; gate < kGates; ++gate) {
        slots[Cell::shape().recurrent_sum(gate)] = sums[gate];
        slots[gate] = ring.read(gate) + biases[gate];
      }
      const auto next = Cell::close(cell, slots, states);
      output = next[0];
      states = choose(owner.has(step), zero_if(resets && ring.flag(), next), states);
    }
    finish(owner.tile_steps - 1);
  });
  if (owner.is_active)
    owner.store_states<T>(layer, params.window.carry_at_end(layer), params.final_states, states);
}

template <class T, class Cell, bool kUsual, class Matrix, class Ring>
__device__ void run_tile(const BackwardRecurrence& params, const Plan& plan, const Owner& owner,
                         Matrix& matrix, Ring& ring) {
  using Units = typename Matrix::Units;
  constexpr int kGates = Cell::shape().gates, kDirect = Cell::shape().direct_gates,
                kSlots = Cell::shape().slots;
  const Layer& layer = params.layer;

  const auto prefetch = [&](int step, const Options& options) {
    const int64_t stride = -owner.step_stride(layer, 1);
    for_inputs<Cell, T>(params, owner, step, options.step_starts,
                        [&](int value, const T* source, bool wanted) {
                          ring.fetch(value, source, value < kSlots ? kSlots * stride : stride, wanted);
                        });
    if (options.resets) ring.fetch_flag(params, owner, step);
    ring.turn();
  };
#pragma unroll 1
  for (int ahead = 1; ahead <= Ring::kStages && matrix.in_owner_warp(); ++ahead) {
    prefetch(owner.tile_steps - ahead, Options::of(layer, plan));
  }

  States<Cell, Units> grad_states{};
  Constants<Cell, Units> constants{};
  if (owner.is_active) {
    constants = load_constants<Cell, T, Matrix::kWidth>(layer, owner.in_states(layer));
    grad_states = owner.load_states<T, Cell, Matrix::kWidth>(layer, params.window.carry_at_end(layer),
                                                             params.grad_final_states);
  }
  matrix.load(owner.gates, static_cast<const T*>(layer.parameters[owner.direction].weight_hh));

  with_options_known<Matrix, kUsual>(layer, plan, [&](const Options options) {
    const auto& [cell, resets, step_starts, strategy] = options;
#pragma unroll 1
    for (int step = owner.tile_steps - 1; step >= 0; --step) {
      const bool live = owner.has(step);
      Units previous{};
      Saved<Cell, Units> saved{};
      typename Cell::template Gradients<Units> grads;
      bool was_reset = false;
      const auto recurrent_gradient = [&](int gate) {
        return grads.slots[Cell::shape().recurrent_gradient(gate)];
      };

      if (matrix.in_owner_warp()) {
        ring.await();
        was_reset = resets && ring.flag();
        previous = zero_if(was_reset, ring.read(kOutputValue<Cell>));
        saved = read_saved<Cell, Units>(constants, [&](int slot) { return ring.read(slot); });
        auto incoming = grad_states;
        incoming[0] = incoming[0] + ring.read(kGradOutputValue<Cell>);
        grads = {cell, incoming, saved, previous};
      }
      if constexpr (Cell::shape().exchanges() == 2) {
        matrix.send(strategy, array_of<kDirect, kGates>(recurrent_gradient));
        matrix.template multiply<kDirect, kGates - kDirect>(strategy);
        if (matrix.in_owner_warp()) grads.add_operand(cell, matrix.sums()[0], saved, previous);
      }
      matrix.send(strategy, array_of<0, kDirect>(recurrent_gradient));

      if (matrix.in_owner_warp()) {
        const int row = owner.row(step, step_starts);
        if constexpr (!Cell::shape().has_spare_slot())
          store_values_if(live, owner.in_row<T>(params.previous_states, layer, row, 1), previous);
        store_slots_if(live, owner.gates, owner.in_row<T>(params.grad_gates, layer, row, kSlots),
                       grads.slots);
        prefetch(step - Ring::kStages, options);
      }
      matrix.template multiply<0, kDirect>(strategy);
      if (!matrix.in_owner_warp()) continue;
      grads.states[0] = grads.states[0] + matrix.sums()[0];
      grad_states = choose(live, zero_if(was_reset, grads.states), grad_states);
    }
  });
  if (owner.is_active)
    owner.store_states<T>(layer, params.window.carry_at_first(), params.grad_initial_states, grad_states);
}

template <class T, class Cell, class Matrix, bool kUsual, class Recurrence>
__global__ void __launch_bounds__(Matrix::kThreads, Matrix::kBlocksPerSm)
    persistent(PADDLE_OPS_GRID_CONSTANT Recurrence params, PADDLE_OPS_GRID_CONSTANT Plan plan,
               unsigned first_job, char* exchange) {
  const Layer& layer = params.layer;
  Matrix matrix(plan, layer.hidden, exchange);
  constexpr RingShape kRing = ring_shape(Cell::shape(), !Matrix::kIsTeam, Matrix::kWidth, sizeof(T),
                                         std::is_same_v<Recurrence, BackwardRecurrence>);
  InputRing<T, Matrix::kWidth, kRing> ring(dynamic_shared() + plan.ring_at,
                                           matrix.in_owner_warp() ? matrix.owner() : 0);
  await_previous_kernel();

  const Owner owner(layer, params.window, gates_of<Cell>(layer), plan, first_job + blockIdx.x / plan.blocks,
                    matrix.column(), matrix.unit());
  run_tile<T, Cell, kUsual>(params, plan, owner, matrix, ring);
}

}  // namespace paddle_ops::rnn
