// One step of a few sequences, for GRUCell and streaming. A block owns one unit of up to kDotRows sequences:
// one warp takes the input's dot products and the other the state's, and they meet at one barrier. Any
// sizes, but every few sequences read the weights again.
#include "device/reduce.cuh"
#include "ops/rnn/step/finish.cuh"

namespace paddle_ops::rnn {
namespace {

constexpr int kThreads = 2 * kWarpSize;

template <class T, int kRows, int kWidth, Pass kPass>
__global__ void __launch_bounds__(kThreads) dot_step(PADDLE_OPS_IN_PLACE Step step) {
  constexpr int kGates = kPass == Pass::ResetState ? 1 : 3;
  using Real = Accumulator<T>;
  const Layer& layer = step.layer;
  const int64_t batch = layer.sequences.batch,
                first = int64_t(blockIdx.x / step.padded_hidden / layer.directions) * kRows;
  const int unit = blockIdx.x % step.padded_hidden,
            direction = blockIdx.x / step.padded_hidden % layer.directions;
  const int64_t sequence = threadIdx.x < kRows ? first + threadIdx.x : batch;
  await_previous_kernel();

  // Fetched before the products, to share their wait for memory.
  const StepUnits<T, 1> own(step, direction, unit);
  const auto before = own.load(sequence);

  const bool of_state = threadIdx.x >= kWarpSize;
  const int64_t depth = unit >= layer.hidden ? 0 : of_state ? layer.hidden : layer.input_size;
  const T* weight = static_cast<const T*>(of_state ? layer.parameters[direction].weight_hh
                                                   : layer.parameters[direction].weight_ih);
  const T* vectors = static_cast<const T*>(of_state ? layer.initial_operand : layer.input);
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
      const auto gated = kPass == Pass::ResetBefore && of_state
                             ? load_values<kWidth>(static_cast<const T*>(step.reset_states) + at)
                             : vector;
      for (int gate = 0; gate < kGates; ++gate) {
        for (int e = 0; e < kWidth; ++e)
          sums[row][gate] += weights[gate][e] * (gate == kCandidate ? gated : vector)[e];
      }
    }
  }

  __shared__ Real totals[2][kRows][3];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    for (int gate = 0; gate < 3; ++gate) {
      const Real total = gate < kGates ? sum_lanes(sums[row][gate]) : 0;
      if (threadIdx.x % kWarpSize == 0) totals[of_state][row][gate] = total;
    }
  }
  __syncthreads();
  if (sequence >= batch) return;

  const auto from_input = [&](int gate) { return std::array{totals[0][threadIdx.x][gate]}; };
  const auto from_state = [&](int gate) {
    return zero_if(before.flags.reset, std::array{totals[1][threadIdx.x][gate]});
  };
  own.finish(layer.cell, sequence,
             {from_input(kReset) + from_state(kReset), from_input(kUpdate) + from_state(kUpdate),
              from_input(kCandidate), from_state(kCandidate)},
             before);
}

}  // namespace

void run_dot_step(Context& context, const ForwardParams& params) {
  const Layer& layer = params.layer;
  const int rows = layer.sequences.batch == 1 ? 1 : kDotRows;
  for_each_pass(context, params, [&](const Step& step) {
    const LaunchShape shape{ceil_div(layer.sequences.batch, rows) * layer.directions * step.padded_hidden,
                            kThreads};
    with_float_type(layer.dtype, [&]<class T>() {
      const bool packed = layer.hidden % kPackWidth<T> == 0 && layer.input_size % kPackWidth<T> == 0;
      with_constant<1, kPackWidth<T>>(packed ? kPackWidth<T> : 1, [&]<int kWidth>() {
        with_constant<1, kDotRows>(rows, [&]<int kRows>() {
          with_constant<Pass::ResetAfter, Pass::ResetState, Pass::ResetBefore>(step.pass, [&]<Pass kPass>() {
            launch(context, "gru_single_step", dot_step<T, kRows, kWidth, kPass>, shape, step);
          });
        });
      });
    });
  });
}

}  // namespace paddle_ops::rnn
