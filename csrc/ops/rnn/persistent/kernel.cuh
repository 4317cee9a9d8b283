// The whole recurrence in one launch, forward or backward.
//
// A thread owns a few hidden units of one sequence, and keeps their state, or its gradient, in float32 for
// all steps. A Matrix (WarpMatrix or TeamMatrix) holds the recurrent weights in registers and does all the
// synchronising: owners `send` it their values, all threads `multiply`, and owners read the `sums`. A
// step takes one or two such exchanges, as the Cell says. A tile stops at its longest sequence. H is limited
// by the card's registers.
//
// A step is one warp's chain of dependent instructions, at about three cycles each and twenty a
// branch. So steps past a sequence's end run too, under predicates, and options are decided outside the loop.
#pragma once

#include "ops/rnn/cells/cells.cuh"
#include "ops/rnn/persistent/input_ring.cuh"
#include "ops/rnn/recurrence.h"

namespace paddle_ops::rnn {

// A thread's place in its team's job: one tile of the batch, in one direction.
struct Seat {
  Gates gates;
  int direction, unit;
  int64_t sequence;
  bool taken;  // false for the threads that own nothing
  int length, tile_steps;
  int first_row, row_step;

  __device__ Seat(const Layer& layer, Gates gates, const Plan& plan, unsigned job, int column, int own_unit)
      : gates(gates), direction(job % layer.directions), unit(pin(own_unit)) {
    const int64_t first = int64_t(job / layer.directions) * plan.columns;
    sequence = first + column;
    taken = column < plan.columns && sequence < layer.sequences.batch && unit < layer.hidden;
    const Walk walk = taken ? Walk(layer, direction, sequence) : Walk();
    length = walk.length, first_row = walk.first_row, row_step = walk.row_step;

    // Every warp of the team finds the same count by itself.
    tile_steps = 0;
    for (int other = threadIdx.x % kWarpSize; other < plan.columns; other += kWarpSize) {
      tile_steps = max(tile_steps, Walk(layer, direction, first + other).length);
    }
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      tile_steps = max(tile_steps, __shfl_xor_sync(kAllLanes, tile_steps, distance));
    }
  }

  __device__ bool has(int step) const { return unsigned(step) < unsigned(length); }
  __device__ int row(int step) const { return first_row + step * row_step; }

  // The thread's units at one step, in a [rows, D, blocks, H] array. One 32 by 32-bit product finds the row.
  template <class T, class Void>
  __device__ T* in_rows(Void* array, const Layer& layer, int step, int blocks) const {
    const unsigned index = row(step) * layer.directions + direction;
    return static_cast<T*>(array) + unit + uint64_t(index) * unsigned(blocks * layer.hidden);
  }

  __device__ int64_t in_states(const Layer& layer) const {
    return state_offset(layer, direction, sequence, unit);
  }
};

// What the loop over steps would otherwise branch on.
struct Options {
  CellOptions cell;
  const int32_t* resets;
  Strategy strategy;
};

// Runs `loop(options)`. The usual options each get a copy of the loop, in which they are constants.
template <class Matrix, class Loop>
__device__ void with_options_known(const Layer& layer, const Plan& plan, Loop loop) {
  const CellOptions& cell = layer.cell;
  const bool usual = cell.has_usual_activations() && !layer.sequences.resets;
  const CellOptions known = cell.with_usual_activations();
  if (!usual || plan.strategy == Strategy::Grid)
    return loop(Options{cell, layer.sequences.resets, plan.strategy});
  if (Matrix::kIsTeam && plan.strategy == Strategy::Cluster)
    return loop(Options{known, nullptr, Strategy::Cluster});
  loop(Options{known, nullptr, Strategy::Block});
}

template <class T, class Cell, class Matrix, class Ring>
__device__ void run_tile(const ForwardRecurrence& params, const Plan& plan, const Seat& seat, Matrix& matrix,
                         Ring& ring) {
  using Units = typename Matrix::Units;
  constexpr int kWidth = Matrix::kWidth, kSlots = Cell::shape().slots;
  constexpr int kGates = Cell::shape().gates, kJoint = Cell::shape().joint_gates,
                kDirect = Cell::shape().direct_gates;
  const Layer& layer = params.layer;

  // A step's flag says whether the state is reset after it.
  const auto prefetch = [&](int step, const int32_t* resets) {
    const T* row = seat.in_rows<const T>(params.projected, layer, step, params.projected_gates);
    for (int gate = 0; gate < kGates; ++gate) ring.fetch(gate, row + seat.gates.offset(gate), seat.has(step));
    if (resets) ring.fetch_flag(resets + seat.row(step + 1), seat.has(step + 1));
    ring.turn();
  };
#pragma unroll 1
  for (int step = 0; step < Ring::kStages - 1 && matrix.in_owner_warp(); ++step)
    prefetch(step, layer.sequences.resets);

  Units state{};
  Slots<Cell, Units> biases{};  // the Matrix adds those of its own sums
  if (seat.taken) {
    biases = load_biases<Cell, T, kWidth>(layer, seat.direction, seat.unit);
    matrix.set_biases(
        array_of<0, kGates>([&](int gate) { return biases[Cell::shape().recurrent_sum(gate)]; }));
    const bool is_reset = layer.sequences.resets && seat.has(0) && layer.sequences.resets[seat.row(0)];
    state = zero_if(is_reset, load_state<T, kWidth>(layer, layer.initial_state, seat.in_states(layer)));
  }
  matrix.load(seat.gates, static_cast<const T*>(layer.parameters[seat.direction].weight_hh));

  with_options_known<Matrix>(layer, plan, [&](const Options options) {
    const auto& [cell, resets, strategy] = options;
    Slots<Cell, Units> slots{};
    Units next{};
    const auto open_gates = [&](const typename Matrix::Sums& sums) {
#pragma unroll
      for (int gate = 0; gate < kJoint; ++gate) slots[gate] = ring.read(gate) + sums[gate];
      Cell::open(options.cell, slots);
    };
    // A step's results are stored during the next one, while its state is on its way to the team.
    const auto finish = [&](int step) {
      store_if(seat.has(step), seat.in_rows<T>(params.output, layer, step, 1), narrow<T>(next));
      store_slots_if(seat.has(step) && params.gates, seat.gates,
                     seat.in_rows<T>(params.gates, layer, step, kSlots), slots);
    };

#pragma unroll 1
    for (int step = 0; step < seat.tile_steps; ++step) {
      matrix.send(strategy, std::array<Units, 1>{state});
      if (matrix.in_owner_warp()) {
        finish(step - 1);
        prefetch(step + Ring::kStages - 1, resets);
        ring.await();
      }
      slots = {}, next = {};  // frees their registers for the product
      matrix.template multiply<0, kDirect>(strategy);
      if constexpr (Cell::shape().exchanges() == 2) {
        if (matrix.in_owner_warp()) open_gates(matrix.sums());
        matrix.send(strategy, std::array<Units, 1>{Cell::operand(slots, state)});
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
      next = Cell::close(cell, slots, state);
      state = choose(seat.has(step), zero_if(resets && ring.flag(), next), state);
    }
    finish(seat.tile_steps - 1);
  });
  if (seat.taken) store_state<T>(layer, params.final_state, seat.in_states(layer), state);
}

template <class T, class Cell, class Matrix, class Ring>
__device__ void run_tile(const BackwardRecurrence& params, const Plan& plan, const Seat& seat, Matrix& matrix,
                         Ring& ring) {
  using Units = typename Matrix::Units;
  constexpr int kGates = Cell::shape().gates, kDirect = Cell::shape().direct_gates,
                kSlots = Cell::shape().slots;
  constexpr int kPrevious = kSlots, kGradOutput = kSlots + 1;  // in the ring
  const Layer& layer = params.layer;
  const T* initial_state = static_cast<const T*>(layer.initial_operand) + seat.in_states(layer);

  const auto prefetch = [&](int step, const int32_t* resets) {
    const bool live = seat.has(step);
    const T* row = seat.in_rows<const T>(params.gates, layer, step, kSlots);
    for (int slot = 0; slot < Cell::kSlotsReadBack; ++slot)
      ring.fetch(slot, row + seat.gates.offset(slot), live);
    const T* earlier_output = seat.in_rows<const T>(params.output, layer, step - 1, 1);
    ring.fetch(kPrevious, step == 0 ? initial_state : earlier_output,
               live & (step > 0 | layer.initial_state != nullptr));
    ring.fetch(kGradOutput, seat.in_rows<const T>(params.grad_output, layer, step, 1),
               live & params.grad_output != nullptr);
    if (resets) ring.fetch_flag(resets + seat.row(step), live);
    ring.turn();
  };
#pragma unroll 1
  for (int ahead = 1; ahead <= Ring::kStages && matrix.in_owner_warp(); ++ahead) {
    prefetch(seat.tile_steps - ahead, layer.sequences.resets);
  }

  Units grad{};
  if (seat.taken) grad = load_state<T, Matrix::kWidth>(layer, params.grad_final_state, seat.in_states(layer));
  matrix.load(seat.gates, static_cast<const T*>(layer.parameters[seat.direction].weight_hh));

  with_options_known<Matrix>(layer, plan, [&](const Options options) {
    const auto& [cell, resets, strategy] = options;
#pragma unroll 1
    for (int step = seat.tile_steps - 1; step >= 0; --step) {
      const bool live = seat.has(step);
      Units previous{};
      Slots<Cell, Units> saved{};
      typename Cell::template Gradients<Units> grads;
      bool was_reset = false;
      const auto recurrent_gradient = [&](int gate) {
        return grads.slots[Cell::shape().recurrent_gradient(gate)];
      };

      if (matrix.in_owner_warp()) {
        ring.await();
        was_reset = resets && ring.flag();
        previous = zero_if(was_reset, ring.read(kPrevious));
#pragma unroll
        for (int slot = 0; slot < Cell::kSlotsReadBack; ++slot) saved[slot] = ring.read(slot);
        grads = {cell, grad + ring.read(kGradOutput), saved, previous};
      }
      if constexpr (Cell::shape().exchanges() == 2) {
        matrix.send(strategy, array_of<kDirect, kGates>(recurrent_gradient));
        matrix.template multiply<kDirect, kGates - kDirect>(strategy);
        if (matrix.in_owner_warp()) grads.add_operand(cell, matrix.sums()[0], saved, previous);
      }
      matrix.send(strategy, array_of<0, kDirect>(recurrent_gradient));

      if (matrix.in_owner_warp()) {
        store_if(live, seat.in_rows<T>(params.previous_states, layer, step, 1), narrow<T>(previous));
        store_slots_if(live, seat.gates, seat.in_rows<T>(params.grad_gates, layer, step, kSlots),
                       grads.slots);
        prefetch(step - Ring::kStages, resets);
      }
      matrix.template multiply<0, kDirect>(strategy);
      if (matrix.in_owner_warp())
        grad = choose(live, zero_if(was_reset, grads.state + matrix.sums()[0]), grad);
    }
  });
  if (seat.taken && params.grad_initial_state) {
    store_state<T>(layer, params.grad_initial_state, seat.in_states(layer), grad);
  }
}

template <class T, class Cell, class Matrix, class Recurrence>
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

  const Seat seat(layer, gates_of<Cell>(layer), plan, first_job + blockIdx.x / plan.blocks, matrix.column(),
                  matrix.unit());
  run_tile<T, Cell>(params, plan, seat, matrix, ring);
}

}  // namespace paddle_ops::rnn
