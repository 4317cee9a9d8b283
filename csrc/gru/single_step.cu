// One step in one launch, for GRUCell and streaming. A block owns one unit of a few sequences: one warp takes
// the input's dot products and the other the state's, and they meet at one barrier. A reset-before cell takes
// a launch before that one, to form r * h. Any sizes, but every few sequences read the weights again.
#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "gru/cell.cuh"
#include "gru/recurrence.h"

namespace paddle_ops::gru {
namespace {

constexpr int kThreads = 2 * kWarpSize;

enum class Pass { ResetAfter, ResetState, ResetBefore };

// `reset_states` is [D, batch, H]: Pass::ResetState writes it, and Pass::ResetBefore reads it.
template <class T, int kRows, int kWidth, Pass kPass>
__global__ void __launch_bounds__(kThreads)
    single_step(const __grid_constant__ ForwardParams params, int padded_hidden, T* reset_states) {
  constexpr int kGates = kPass == Pass::ResetState ? 1 : 3;
  using Real = Accumulator<T>;
  using Unit = std::array<Real, 1>;
  const Layer& layer = params.layer;
  const int64_t batch = layer.sequences.batch,
                first = int64_t(blockIdx.x / padded_hidden / layer.directions) * kRows;
  const int unit = blockIdx.x % padded_hidden, direction = blockIdx.x / padded_hidden % layer.directions;
  const int64_t sequence = first + threadIdx.x;  // with one step, also the row
  const bool owner = threadIdx.x < kRows && sequence < batch;
  const auto save = [&](int gate, Real value) {
    const int64_t block =
        (sequence * layer.directions + direction) * kSavedGates + gates_of(layer).offset(gate) / layer.hidden;
    if (params.gates) static_cast<T*>(params.gates)[block * padded_hidden + unit] = narrow<T>(value);
  };
  await_previous_kernel();
  if (unit >= layer.hidden) {
    for (int gate = 0; owner && gate < kSavedGates; ++gate) save(gate, 0);
    return;
  }

  // Fetched before the products, to share their wait for memory.
  const int64_t own = owner ? sequence : first;
  const Biases<T, 1> biases(layer, direction, unit);
  Unit state = load_or_zero<T, 1>(layer.initial_state, state_offset(layer, direction, own, unit));

  const bool of_state = threadIdx.x >= kWarpSize;
  const int64_t depth = of_state ? layer.hidden : layer.input_size;
  const T* weight = static_cast<const T*>(of_state ? layer.parameters[direction].weight_hh
                                                   : layer.parameters[direction].weight_ih);
  const T* vectors = static_cast<const T*>(of_state ? layer.initial_state : layer.input);
  const int64_t first_vector = of_state ? direction * batch : 0;
  Real sums[kRows][3] = {};
#pragma unroll 2
  for (int64_t k = threadIdx.x % kWarpSize * kWidth; vectors && k < depth; k += kWarpSize * kWidth) {
    Values<T, kWidth> weights[3];
    for (int gate = 0; gate < kGates; ++gate) {
      weights[gate] = load_values<kWidth>(weight + (gates_of(layer).offset(gate) + unit) * depth + k);
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int64_t at = (first_vector + min(first + row, batch - 1)) * depth + k;
      const auto vector = load_values<kWidth>(vectors + at);
      const auto gated =
          kPass == Pass::ResetBefore && of_state ? load_values<kWidth>(reset_states + at) : vector;
      for (int gate = 0; gate < kGates; ++gate) {
        for (int e = 0; e < kWidth; ++e)
          sums[row][gate] += weights[gate][e] * (gate == kCandidate ? gated : vector)[e];
      }
    }
  }

  __shared__ Real totals[2][kRows][3];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    for (int gate = 0; gate < kGates; ++gate) {
      const Real total = sum_lanes(sums[row][gate]);
      if (threadIdx.x % kWarpSize == 0) totals[of_state][row][gate] = total;
    }
  }
  __syncthreads();
  if (!owner) return;

  const Walk walk(layer, direction, sequence);
  const bool was_reset = walk.resets_before(layer, 0);
  const auto from_input = [&](int gate) { return Unit{totals[0][threadIdx.x][gate]}; };
  const auto from_state = [&](int gate) { return zero_if(was_reset, Unit{totals[1][threadIdx.x][gate]}); };
  Unit reset = from_input(kReset) + biases.reset + from_state(kReset);
  if constexpr (kPass == Pass::ResetState) {
    return store_values(reset_states + state_offset(layer, direction, sequence, unit),
                        activate_simple(layer.cell.gate_activation, reset) * state);
  }
  Unit update = from_input(kUpdate) + biases.update + from_state(kUpdate);
  activate_gates(layer.cell, reset, update);
  const Unit recurrent = biases.recurrent + from_state(kCandidate);
  const Unit candidate =
      activate_simple(layer.cell.activation, from_input(kCandidate) + biases.candidate +
                                                 (kPass == Pass::ResetAfter ? reset * recurrent : recurrent));
  if (walk.has(0)) state = blend(layer.cell, update, candidate, zero_if(was_reset, state));

  store_values(static_cast<T*>(params.output) + row_offset(layer, sequence, direction, 1, unit),
               zero_if(!walk.has(0), state));
  store_values(static_cast<T*>(params.final_state) + state_offset(layer, direction, sequence, unit), state);
  save(kReset, reset[0]);
  save(kUpdate, update[0]);
  save(kCandidate, candidate[0]);
  save(kRecurrent, recurrent[0]);
}

}  // namespace

void run_single_step(Context& context, const ForwardParams& params) {
  const Layer& layer = params.layer;
  const int padded_hidden = round_up(layer.hidden, size_multiple(layer.dtype));
  const int rows = layer.sequences.batch == 1 ? 1 : kSingleStepRows;
  const LaunchShape shape{ceil_div(layer.sequences.batch, rows) * layer.directions * padded_hidden, kThreads};
  with_float_type(layer.dtype, [&]<class T>() {
    const bool packed = layer.hidden % kPackWidth<T> == 0 && layer.input_size % kPackWidth<T> == 0;
    with_constant<1, kPackWidth<T>>(packed ? kPackWidth<T> : 1, [&]<int kWidth>() {
      with_constant<1, kSingleStepRows>(rows, [&]<int kRows>() {
        const auto run = [&](auto kernel, void* reset_states) {
          launch(context, "gru_single_step", kernel, shape, params, padded_hidden,
                 static_cast<T*>(reset_states));
        };
        if (layer.cell.reset_after) return run(single_step<T, kRows, kWidth, Pass::ResetAfter>, nullptr);
        void* reset_states = nullptr;
        if (layer.initial_state) {
          reset_states = context.scratch(layer.directions * layer.sequences.batch * layer.hidden * sizeof(T));
          run(single_step<T, kRows, kWidth, Pass::ResetState>, reset_states);
        }
        run(single_step<T, kRows, kWidth, Pass::ResetBefore>, reset_states);
      });
    });
  });
}

}  // namespace paddle_ops::gru
