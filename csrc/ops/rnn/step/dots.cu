// One step of a few sequences, for the cell modules and streaming. A block owns one unit of up to kDotRows
// sequences: one warp takes the input's dot products and the other the state's, and they meet at one barrier.
// Any sizes, but every few sequences read the weights again.
#include "device/reduce.cuh"
#include "ops/rnn/step/finish.cuh"

namespace paddle_ops::rnn {
namespace {

constexpr int kThreads = 2 * kWarpSize;

template <class T, class Cell, int kRows, int kWidth, Pass kPass>
__global__ void __launch_bounds__(kThreads) dot_step(PADDLE_OPS_GRID_CONSTANT StepParams step) {
  constexpr CellShape kShape = Cell::shape();
  constexpr int kGates = kPass == Pass::Operand ? kShape.operand_gates : kShape.gates;
  using Real = Accumulator<T>;
  const Layer& layer = step.layer;
  const int64_t batch = layer.sequences.batch,
                first = int64_t(blockIdx.x / step.padded_hidden / layer.directions) * kRows;
  const int unit = blockIdx.x % step.padded_hidden,
            direction = blockIdx.x / step.padded_hidden % layer.directions;
  const int64_t sequence = threadIdx.x < kRows ? first + threadIdx.x : batch;
  await_previous_kernel();

  // Fetched before the products, to share their wait for memory.
  const StepUnits<T, Cell, 1> own(step, direction, unit);
  const auto before = own.load(sequence);

  const bool of_state = threadIdx.x >= kWarpSize;
  const int64_t depth = unit >= layer.hidden ? 0 : of_state ? layer.hidden : layer.input_size;
  const T* weight = static_cast<const T*>(of_state ? layer.parameters[direction].weight_hh
                                                   : layer.parameters[direction].weight_ih);
  const T* vectors = static_cast<const T*>(of_state ? layer.initial_operand : layer.input);
  const int64_t first_vector = of_state ? direction * batch : 0,
                stride = of_state ? layer.hidden : layer.input_stride();
  Real sums[kRows][kGates] = {};
  constexpr int kUnrolling = kRows * kWidth > 16 ? 1 : 2;  // 2 slows four rows of 16-bit packs by 28%
#pragma unroll kUnrolling
  for (int64_t k = threadIdx.x % kWarpSize * kWidth; k < depth; k += kWarpSize * kWidth) {
    Values<T, kWidth> weights[kGates];
    for (int gate = 0; gate < kGates; ++gate) {
      weights[gate] = load_values<kWidth>(weight + (gates_of<Cell>(layer).offset(gate) + unit) * depth + k);
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int64_t at = (first_vector + min(first + row, batch - 1)) * stride + k;
      const auto vector = load_or_zero<T, kWidth>(vectors, at);
      const auto operand = kGates > kShape.direct_gates && of_state
                               ? load_values<kWidth>(static_cast<const T*>(step.operands) + at)
                               : vector;
      for (int gate = 0; gate < kGates; ++gate) {
        for (int e = 0; e < kWidth; ++e)
          sums[row][gate] += weights[gate][e] * (gate < kShape.direct_gates ? vector : operand)[e];
      }
    }
  }

  __shared__ Real totals[2][kRows][kGates];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    for (int gate = 0; gate < kGates; ++gate) {
      const Real total = sum_lanes(sums[row][gate]);
      if (threadIdx.x % kWarpSize == 0) totals[of_state][row][gate] = total;
    }
  }
  __syncthreads();
  if (sequence >= batch) return;

  typename StepUnits<T, Cell, 1>::Sums slots{};
#pragma unroll
  for (int gate = 0; gate < kGates; ++gate) {
    const Real from_state = before.flags.reset ? 0 : totals[1][threadIdx.x][gate];
    slots[gate] = {totals[0][threadIdx.x][gate]};
    slots[kShape.recurrent_sum(gate)] = {gate < kShape.joint_gates ? slots[gate][0] + from_state
                                                                   : from_state};
  }
  own.finish(layer.cell, sequence, slots, before);
}

}  // namespace

void run_dot_step(Context& context, const ForwardParams& params) {
  const Layer& layer = params.layer;
  const int rows = layer.sequences.batch == 1 ? 1 : kDotRows;
  for_each_pass(context, params, [&](const StepParams& step) {
    const LaunchShape shape{ceil_div(layer.sequences.batch, rows) * layer.directions * step.padded_hidden,
                            kThreads};
    with_type_and_cell(layer, [&]<class T, class Cell>() {
      const bool packed = layer.hidden % kPackWidth<T> == 0 && layer.input_size % kPackWidth<T> == 0;
      with_constant<1, kPackWidth<T>>(packed ? kPackWidth<T> : 1, [&]<int kWidth>() {
        with_constant<1, kDotRows>(rows, [&]<int kRows>() {
          constexpr Pass kFirstPass = Cell::shape().exchanges() == 2 ? Pass::Operand : Pass::Results;
          with_constant<kFirstPass, Pass::Results>(step.pass, [&]<Pass kPass>() {
            launch(context, kernel_name(layer, "single_step").c_str(),
                   dot_step<T, Cell, kRows, kWidth, kPass>, shape, step);
          });
        });
      });
    });
  });
}

}  // namespace paddle_ops::rnn
