// The whole recurrence in one launch, forward or backward.
//
// A thread owns a few hidden units of one sequence, and keeps their state, or its gradient, in float32 for
// all steps. A Matrix (WarpMatrix or TeamMatrix) holds the recurrent weights in registers and does all the
// synchronising: owners `send` it their values, all threads `multiply`, and owners read the `sums`. A
// reset-before cell takes two such exchanges a step. A tile stops at its longest sequence. H is limited by
// the card's registers.
//
// A step is one warp's chain of dependent instructions, at about three cycles each: every one counts.
#pragma once

#include "common/launch.cuh"
#include "gru/input_ring.cuh"
#include "gru/recurrence.h"
#include "gru/team_matrix.cuh"
#include "gru/warp_matrix.cuh"

namespace paddle_ops::gru {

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

  __device__ int64_t in_states(const Layer& layer) const { return state_offset(layer, direction, sequence, unit); }
};

template <class T, bool kResetAfter, class Matrix, class Ring>
__device__ void run_tile(const ForwardRecurrence& params, const Seat& seat, Matrix& matrix, Ring& ring) {
  using Units = typename Matrix::Units;
  constexpr int kWidth = Matrix::kWidth;
  const Layer& layer = params.layer;
  const int32_t* resets = layer.sequences.resets;

  // A step's flag says whether the state is reset after it.
  const auto prefetch = [&](int step) {
    if (seat.has(step)) {
      const T* row = seat.in_rows<const T>(params.projected, layer, step, params.projected_gates);
      for (int gate = 0; gate < 3; ++gate) ring.fetch(gate, row + seat.gates.offset(gate));
      if (resets && seat.has(step + 1)) ring.fetch_flag(resets + seat.row(step + 1));
    }
    ring.turn();
  };
#pragma unroll 1
  for (int step = 0; step < Ring::kStages; ++step) prefetch(step);

  Units state{}, candidate_bias{};
  if (seat.taken) {
    const Biases<T, kWidth> biases(layer, seat.direction, seat.unit);
    matrix.set_biases({biases.reset, biases.update, biases.recurrent});
    candidate_bias = biases.candidate;
    const bool is_reset = resets && seat.has(0) && resets[seat.row(0)];
    state = zero_if(is_reset, load_or_zero<T, kWidth>(layer.initial_state, seat.in_states(layer)));
  }
  matrix.load(seat.gates, static_cast<const T*>(layer.parameters[seat.direction].weight_hh));
  if (seat.tile_steps > 0) matrix.send(std::array<Units, 1>{state});

#pragma unroll 1
  for (int step = 0; step < seat.tile_steps; ++step) {
    const bool live = seat.has(step);
    Units reset, update, candidate, recurrent, next;
    const auto open_gates = [&](const Cell& cell, const typename Matrix::Sums& sums) {
      reset = ring.read(kReset) + sums[kReset];
      update = ring.read(kUpdate) + sums[kUpdate];
      activate_gates(cell, reset, update);
    };
    ring.await();

    if constexpr (kResetAfter) {
      matrix.template multiply<kReset, 3>();
    } else {
      matrix.template multiply<kReset, 2>();
      Units operand{};
      if (live) {
        const auto sums = matrix.sums();
        with_usual_activations_known(layer.cell, [&](const Cell& cell) { open_gates(cell, sums); });
        operand = reset * state;
      }
      matrix.send(std::array<Units, 1>{operand});
      matrix.template multiply<kCandidate, 1>();
    }
    if (live) {
      const auto sums = matrix.sums();
      recurrent = sums[kCandidate];
      with_usual_activations_known(layer.cell, [&](const Cell& cell) {
        const bool reset_next = resets && seat.has(step + 1) && ring.flag();
        candidate = ring.read(kCandidate) + candidate_bias;
        if constexpr (kResetAfter) open_gates(cell, sums);
        candidate = activate_simple(cell.activation, candidate + (kResetAfter ? reset * recurrent : recurrent));
        next = blend(cell, update, candidate, state);
        state = zero_if(reset_next, next);
      });
    }
    if (step + 1 < seat.tile_steps) matrix.send(std::array<Units, 1>{state});

    if (live) {
      store_values(seat.in_rows<T>(params.output, layer, step, 1), next);
      if (params.gates) {
        store_gates(seat.gates, seat.in_rows<T>(params.gates, layer, step, kSavedGates),
                    std::array{reset, update, candidate, recurrent});
      }
    }
    prefetch(step + Ring::kStages);
  }
  if (seat.taken) store_values(static_cast<T*>(params.final_state) + seat.in_states(layer), state);
}

template <class T, bool kResetAfter, class Matrix, class Ring>
__device__ void run_tile(const BackwardRecurrence& params, const Seat& seat, Matrix& matrix, Ring& ring) {
  using Units = typename Matrix::Units;
  constexpr int kPrevious = kSavedGates, kGradOutput = kSavedGates + 1;
  const Layer& layer = params.layer;
  const int32_t* resets = layer.sequences.resets;

  const auto prefetch = [&](int step) {
    if (seat.has(step)) {
      const T* row = seat.in_rows<const T>(params.gates, layer, step, kSavedGates);
      for (int gate = 0; gate < (kResetAfter ? 4 : 3); ++gate) ring.fetch(gate, row + seat.gates.offset(gate));
      if (__builtin_expect(step > 0, true)) {
        ring.fetch(kPrevious, seat.in_rows<const T>(params.output, layer, step - 1, 1));
      } else if (layer.initial_state) {
        ring.fetch(kPrevious, static_cast<const T*>(layer.initial_state) + seat.in_states(layer));
      }
      if (params.grad_output) ring.fetch(kGradOutput, seat.in_rows<const T>(params.grad_output, layer, step, 1));
      if (resets) ring.fetch_flag(resets + seat.row(step));
    }
    ring.turn();
  };
#pragma unroll 1
  for (int ahead = 1; ahead <= Ring::kStages; ++ahead) prefetch(seat.tile_steps - ahead);

  Units grad{};
  if (seat.taken) grad = load_or_zero<T, Matrix::kWidth>(params.grad_final_state, seat.in_states(layer));
  matrix.load(seat.gates, static_cast<const T*>(layer.parameters[seat.direction].weight_hh));

#pragma unroll 1
  for (int step = seat.tile_steps - 1; step >= 0; --step) {
    const bool live = seat.has(step);
    Units previous, reset, grad_reset{}, grad_update{}, grad_candidate{}, fourth{};
    bool was_reset = false;
    ring.await();

    if (live) {
      with_usual_activations_known(layer.cell, [&](const Cell& cell) {
        was_reset = resets && ring.flag();
        previous = zero_if(was_reset || (step == 0 && !layer.initial_state), ring.read(kPrevious));
        reset = ring.read(kReset);
        grad = grad + zero_if(!params.grad_output, ring.read(kGradOutput));
        const BlendGradients blended(cell, grad, ring.read(kUpdate), ring.read(kCandidate), previous);
        grad_update = blended.update;
        grad_candidate = blended.candidate;
        grad = blended.state;
        if constexpr (kResetAfter) {
          grad_reset = through_activation(cell.gate_activation, grad_candidate * ring.read(kRecurrent), reset);
          fourth = grad_candidate * reset;
        }
      });
    }
    if constexpr (kResetAfter) {
      matrix.send(std::array{grad_reset, grad_update, fourth});
    } else {
      matrix.send(std::array<Units, 1>{grad_candidate});
      matrix.template multiply<kCandidate, 1>();
      if (live) {
        const Units grad_operand = matrix.sums()[0];
        grad_reset = through_activation(layer.cell.gate_activation, grad_operand * previous, reset);
        grad = grad + grad_operand * reset;
        fourth = reset * previous;
      }
      matrix.send(std::array{grad_reset, grad_update});
    }

    if (live) {
      store_values(seat.in_rows<T>(params.previous_states, layer, step, 1), previous);
      store_gates(seat.gates, seat.in_rows<T>(params.grad_gates, layer, step, kSavedGates),
                  std::array{grad_reset, grad_update, grad_candidate, fourth});
    }
    prefetch(step - Ring::kStages);

    matrix.template multiply<kReset, kResetAfter ? 3 : 2>();
    if (live) grad = zero_if(was_reset, grad + matrix.sums()[0]);
  }
  if (seat.taken && params.grad_initial_state) {
    store_values(static_cast<T*>(params.grad_initial_state) + seat.in_states(layer), grad);
  }
}

template <class T, class Matrix, bool kResetAfter, class Recurrence>
__global__ void __launch_bounds__(Matrix::kThreads, Matrix::kBlocksPerSm)
    persistent(const __grid_constant__ Recurrence params, const __grid_constant__ Plan plan, unsigned first_job, char* exchange) {
  const Layer& layer = params.layer;
  Matrix matrix(plan, layer.hidden, exchange);
  InputRing<T, Matrix::kWidth, Matrix::kRing> ring(dynamic_shared() + plan.ring_at);
  await_previous_kernel();

  const Gates gates{layer.hidden, !kResetAfter && layer.cell.update_first};
  const Seat seat(layer, gates, plan, first_job + blockIdx.x / plan.blocks, matrix.column(), matrix.unit());
  run_tile<T, kResetAfter>(params, seat, matrix, ring);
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
        body.template operator()<TeamMatrix<T, MmaProduct<T, kWords, kBackward>, kWidth, kBackward>>();
      });
    } else {
      with_constant<1, kFloat ? 4 : 1>(plan.width, [&]<int kWidth>() {
        body.template operator()<TeamMatrix<T, FmaProduct<T, kWords, kBackward>, kWidth, kBackward>>();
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
    const size_t bytes = plan.jobs * exchange_bytes(plan);
    exchange = static_cast<char*>(context.scratch(bytes));
    context.zero(exchange, bytes);
  }
  with_matrix<T, kBackward>(plan, [&]<class Matrix>() {
    const auto kernel = params.layer.cell.reset_after ? persistent<T, Matrix, true, Recurrence>
                                                      : persistent<T, Matrix, false, Recurrence>;
    LaunchShape shape = plan.shape;
    for (int64_t job = 0; job < plan.jobs; job += shape.grid / plan.blocks) {
      shape.grid = std::min(shape.grid, (plan.jobs - job) * plan.blocks);
      launch(context, persistent_name(plan.strategy, kBackward), kernel, shape, params, plan, job,
             exchange + job * exchange_bytes(plan));
    }
  });
}

}  // namespace paddle_ops::gru
