// The whole recurrence in one launch, forward or backward.
//
// A thread owns a few hidden units of one sequence, and keeps their state, or its gradient, in float32 for
// all steps. A Matrix (WarpMatrix or TeamMatrix) holds the recurrent weights in registers and does all the
// synchronising: owners `send` it their values and `receive` the products. A reset-before cell takes two
// such exchanges a step. A tile stops at its longest sequence. H is limited by the card's registers.
#pragma once

#include "common/launch.cuh"
#include "gru/input_ring.cuh"
#include "gru/recurrence.h"
#include "gru/team_matrix.cuh"
#include "gru/warp_matrix.cuh"

namespace paddle_ops::gru {

// A thread's place in one job: one tile of the batch, in one direction.
struct Seat {
  int direction, unit;
  int64_t sequence;
  bool taken;  // false for the threads that own nothing
  Walk walk;
  int tile_steps;

  __device__ Seat(const Layer& layer, const Plan& plan, unsigned job, int column, int unit) : unit(unit) {
    const int64_t first = int64_t(job / layer.directions) * plan.columns;
    direction = job % layer.directions;
    sequence = first + column;
    taken = column < plan.columns && sequence < layer.sequences.batch && unit < layer.hidden;
    if (taken) walk = Walk(layer, direction, sequence);

    // Every warp of the team finds the same count by itself.
    tile_steps = 0;
    for (int other = threadIdx.x % kWarpSize; other < plan.columns; other += kWarpSize) {
      tile_steps = max(tile_steps, Walk(layer, direction, first + other).length);
    }
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      tile_steps = max(tile_steps, __shfl_xor_sync(kAllLanes, tile_steps, distance));
    }
  }

  __device__ int64_t in_rows(const Layer& layer, int step, int blocks) const {
    return row_offset(layer, walk.row(step), direction, blocks, unit);
  }
  __device__ int64_t in_states(const Layer& layer) const { return state_offset(layer, direction, sequence, unit); }
};

template <class T, class Matrix, bool kBackward>
using RingOf = InputRing<T, Matrix::kWidth, ring_values(kBackward), Matrix::kStages>;

template <class T, bool kResetAfter, class Matrix>
__device__ void run_tile(const ForwardRecurrence& params, const Seat& seat, Matrix& matrix,
                         RingOf<T, Matrix, false>& ring) {
  using Units = typename Matrix::Units;
  constexpr int kWidth = Matrix::kWidth;
  const Layer& layer = params.layer;
  const int32_t* resets = layer.sequences.resets;

  // A step's flag says whether the state is reset after it.
  const auto prefetch = [&](int step) {
    if (seat.walk.has(step)) {
      const T* row = static_cast<const T*>(params.projected) + seat.in_rows(layer, step, params.projected_gates);
      for (int gate = 0; gate < 3; ++gate) ring.fetch(step, gate, row + gate_offset(layer, gate));
      if (resets && seat.walk.has(step + 1)) ring.fetch_flag(step, resets + seat.walk.row(step + 1));
    }
    ring.commit();
  };
  for (int step = 0; step <= ring.kAhead; ++step) prefetch(step);

  Units state{};
  Biases<T, kWidth> biases;
  if (seat.taken) {
    biases = {layer, seat.direction, seat.unit};
    state = zero_if(seat.walk.resets_before(layer, 0), load_or_zero<T, kWidth>(layer.initial_state, seat.in_states(layer)));
  }
  if (seat.tile_steps > 0) matrix.send(std::array<Units, 1>{state});

  for (int step = 0; step < seat.tile_steps; ++step) {
    const bool live = seat.walk.has(step);
    Units reset, update, candidate, recurrent, next;
    bool reset_next = false;
    const auto input = [&](int gate) { return ring.read(step, gate); };
    ring.await();

    if constexpr (kResetAfter) {
      const auto sums = matrix.template receive<kReset, 3>();
      if (live) {
        reset = input(kReset) + biases.reset + sums[kReset];
        update = input(kUpdate) + biases.update + sums[kUpdate];
        recurrent = biases.recurrent + sums[kCandidate];
        candidate = input(kCandidate) + biases.candidate;
        activate_gates(layer.cell, reset, update);
        candidate = candidate + reset * recurrent;
      }
    } else {
      const auto sums = matrix.template receive<kReset, 2>();
      Units operand{};
      if (live) {
        reset = input(kReset) + biases.reset + sums[kReset];
        update = input(kUpdate) + biases.update + sums[kUpdate];
        activate_gates(layer.cell, reset, update);
        operand = reset * state;
      }
      matrix.send(std::array<Units, 1>{operand});
      recurrent = biases.recurrent + matrix.template receive<kCandidate, 1>()[0];
      if (live) candidate = input(kCandidate) + biases.candidate + recurrent;
    }
    if (live) {
      reset_next = resets && seat.walk.has(step + 1) && ring.flag(step);
      candidate = activate_simple(layer.cell.activation, candidate);
      next = blend(layer.cell, update, candidate, state);
      state = zero_if(reset_next, next);
    }
    if (step + 1 < seat.tile_steps) matrix.send(std::array<Units, 1>{state});

    if (live) {
      store_values(static_cast<T*>(params.output) + seat.in_rows(layer, step, 1), next);
      if (params.gates) {
        store_gates(layer, static_cast<T*>(params.gates) + seat.in_rows(layer, step, kSavedGates),
                    std::array{reset, update, candidate, recurrent});
      }
    }
    prefetch(step + ring.kAhead + 1);
  }
  if (seat.taken) store_values(static_cast<T*>(params.final_state) + seat.in_states(layer), state);
}

template <class T, bool kResetAfter, class Matrix>
__device__ void run_tile(const BackwardRecurrence& params, const Seat& seat, Matrix& matrix,
                         RingOf<T, Matrix, true>& ring) {
  using Units = typename Matrix::Units;
  constexpr int kPrevious = kSavedGates, kGradOutput = kSavedGates + 1;
  const Layer& layer = params.layer;
  const int32_t* resets = layer.sequences.resets;

  const auto prefetch = [&](int step) {
    if (seat.walk.has(step)) {
      const T* row = static_cast<const T*>(params.gates) + seat.in_rows(layer, step, kSavedGates);
      for (int gate = 0; gate < (kResetAfter ? 4 : 3); ++gate) ring.fetch(step, gate, row + gate_offset(layer, gate));
      if (step > 0) {
        ring.fetch(step, kPrevious, static_cast<const T*>(params.output) + seat.in_rows(layer, step - 1, 1));
      } else if (layer.initial_state) {
        ring.fetch(step, kPrevious, static_cast<const T*>(layer.initial_state) + seat.in_states(layer));
      }
      if (params.grad_output) {
        ring.fetch(step, kGradOutput, static_cast<const T*>(params.grad_output) + seat.in_rows(layer, step, 1));
      }
      if (resets) ring.fetch_flag(step, resets + seat.walk.row(step));
    }
    ring.commit();
  };
  for (int ahead = 0; ahead <= ring.kAhead; ++ahead) prefetch(seat.tile_steps - 1 - ahead);

  Units grad{};
  if (seat.taken) grad = load_or_zero<T, Matrix::kWidth>(params.grad_final_state, seat.in_states(layer));

  for (int step = seat.tile_steps - 1; step >= 0; --step) {
    const bool live = seat.walk.has(step);
    Units previous, reset, grad_reset{}, grad_update{}, grad_candidate{}, fourth{};
    bool was_reset = false;
    ring.await();

    if (live) {
      was_reset = resets && ring.flag(step);
      previous = zero_if(was_reset || (step == 0 && !layer.initial_state), ring.read(step, kPrevious));
      reset = ring.read(step, kReset);
      grad = grad + zero_if(!params.grad_output, ring.read(step, kGradOutput));
      const BlendGradients blended(layer.cell, grad, ring.read(step, kUpdate), ring.read(step, kCandidate), previous);
      grad_update = blended.update;
      grad_candidate = blended.candidate;
      grad = blended.state;
      if constexpr (kResetAfter) {
        grad_reset = through_activation(layer.cell.gate_activation, grad_candidate * ring.read(step, kRecurrent), reset);
        fourth = grad_candidate * reset;
      }
    }
    if constexpr (kResetAfter) {
      matrix.send(std::array{grad_reset, grad_update, fourth});
    } else {
      matrix.send(std::array<Units, 1>{grad_candidate});
      const Units grad_operand = matrix.template receive<kCandidate, 1>()[0];
      if (live) {
        grad_reset = through_activation(layer.cell.gate_activation, grad_operand * previous, reset);
        grad = grad + grad_operand * reset;
        fourth = reset * previous;
      }
      matrix.send(std::array{grad_reset, grad_update});
    }

    if (live) {
      store_values(static_cast<T*>(params.previous_states) + seat.in_rows(layer, step, 1), previous);
      store_gates(layer, static_cast<T*>(params.grad_gates) + seat.in_rows(layer, step, kSavedGates),
                  std::array{grad_reset, grad_update, grad_candidate, fourth});
    }
    prefetch(step - ring.kAhead - 1);

    const Units through_weights = matrix.template receive<kReset, kResetAfter ? 3 : 2>()[0];
    if (live) grad = zero_if(was_reset, grad + through_weights);
  }
  if (seat.taken && params.grad_initial_state) {
    store_values(static_cast<T*>(params.grad_initial_state) + seat.in_states(layer), grad);
  }
}

template <class T, class Matrix, bool kResetAfter, class Recurrence>
__global__ void __launch_bounds__(Matrix::kMaxThreads, 1)
    persistent(const __grid_constant__ Recurrence params, const __grid_constant__ Plan plan, char* exchange) {
  const Layer& layer = params.layer;
  Matrix matrix(plan, layer.hidden, exchange);
  RingOf<T, Matrix, std::is_same_v<Recurrence, BackwardRecurrence>> ring(dynamic_shared() + plan.ring_at,
                                                                         plan.columns * plan.units / Matrix::kWidth);
  await_previous_kernel();

  // Only a cooperative grid has fewer teams than jobs.
  for (unsigned job = blockIdx.x / plan.blocks; job < plan.jobs; job += gridDim.x / plan.blocks) {
    const Seat seat(layer, plan, job, matrix.column(), matrix.unit());
    matrix.load(layer, static_cast<const T*>(layer.parameters[seat.direction].weight_hh));
    run_tile<T, kResetAfter>(params, seat, matrix, ring);
  }
}

inline const char* persistent_name(Strategy strategy, bool backward) {
  switch (strategy) {
    case Strategy::Warp: return backward ? "gru_grad_persistent_warp" : "gru_persistent_warp";
    case Strategy::Block: return backward ? "gru_grad_persistent_block" : "gru_persistent_block";
    case Strategy::Cluster: return backward ? "gru_grad_persistent_cluster" : "gru_persistent_cluster";
    default: return backward ? "gru_grad_persistent_grid" : "gru_persistent_grid";
  }
}

// Calls `body.operator()<Matrix>()` with the plan's Matrix.
template <class T, bool kBackward, class Body>
void with_matrix(const Plan& plan, Body&& body) {
  constexpr bool kFloat = std::is_same_v<T, float>;
  if (plan.strategy == Strategy::Warp) {
    return with_constant<kFloat ? 4 : 8, 8, 16, 32>(
        plan.units, [&]<int kUnits>() { body.template operator()<WarpMatrix<T, kUnits, kBackward>>(); });
  }
  with_constant<kLightWords, kHeavyWords>(plan.words, [&]<int kWords>() {
    if (plan.tensor_cores) {
      with_constant<2, 4>(plan.width, [&]<int kWidth>() {
        body.template operator()<TeamMatrix<T, MmaProduct<T, kWords>, kWords, kWidth, kBackward>>();
      });
    } else {
      with_constant<1, kFloat ? 4 : 1>(plan.width, [&]<int kWidth>() {
        body.template operator()<TeamMatrix<T, FmaProduct<T, kWords>, kWords, kWidth, kBackward>>();
      });
    }
  });
}

template <DType kType, class Recurrence>
void run_persistent(Context& context, const Recurrence& params, const Plan& plan) {
  using T = std::conditional_t<kType == DType::Float16, half, std::conditional_t<kType == DType::BFloat16, bfloat16, float>>;
  constexpr bool kBackward = std::is_same_v<Recurrence, BackwardRecurrence>;
  char* exchange = nullptr;
  if (plan.strategy == Strategy::Grid) {
    const size_t bytes = plan.shape.grid / plan.blocks * exchange_bytes(plan);
    exchange = static_cast<char*>(context.scratch(bytes));
    context.zero(exchange, bytes);
  }
  with_matrix<T, kBackward>(plan, [&]<class Matrix>() {
    const auto kernel = params.layer.cell.reset_after ? persistent<T, Matrix, true, Recurrence>
                                                      : persistent<T, Matrix, false, Recurrence>;
    launch(context, persistent_name(plan.strategy, kBackward), kernel, plan.shape, params, plan, exchange);
  });
}

}  // namespace paddle_ops::gru
