// One step whose products are large enough for cuBLAS to be faster, for any sizes and a cell with one
// exchange. Two GEMMs a direction form the products, and then a thread finishes one unit of one sequence.
// Nothing synchronises.
#include "ops/rnn/layers/layer.h"
#include "ops/rnn/step/finish.cuh"
#include "runtime/independent_gemms.h"

namespace paddle_ops::rnn {
namespace {

constexpr int kThreads = 256;

// Both products are [D, batch, G H].
template <class T, class Cell>
__global__ void __launch_bounds__(kThreads)
    finish_step(PADDLE_OPS_GRID_CONSTANT StepParams step, const T* of_input, const T* of_state) {
  constexpr CellShape kShape = Cell::shape();
  const Layer& layer = step.layer;
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x, row = thread / step.padded_hidden;
  const int unit = thread - row * step.padded_hidden, direction = row >= layer.sequences.batch;
  const int64_t sequence = row - direction * layer.sequences.batch;
  await_previous_kernel();
  if (row >= layer.directions * layer.sequences.batch) return;

  const StepUnits<T, Cell, 1> own(step, direction, unit);
  const auto before = own.load(sequence);
  typename StepUnits<T, Cell, 1>::Sums slots{};
#pragma unroll
  for (int gate = 0; gate < kShape.gates; ++gate) {
    const int64_t at = (row * kShape.gates + gate) * layer.hidden + min(unit, layer.hidden - 1);
    const int recurrent = kShape.recurrent_sum(gate);
    slots[gate] = load_values<1>(of_input + at);
    slots[recurrent] = slots[recurrent] + zero_if(before.flags.reset, load_values<1>(of_state + at));
  }
  own.finish(layer.cell, sequence, slots, before);
}

}  // namespace

void run_gemm_step(Context& context, const ForwardParams& params) {
  const Layer& layer = params.layer;
  const int64_t batch = layer.sequences.batch, hidden = layer.hidden, sums = layer.cell_shape.gates * hidden;
  void* of_input = allocate_rows(context, layer, layer.cell_shape.gates);
  void* of_state = allocate_rows(context, layer, layer.cell_shape.gates);
  const void* states = layer.initial_operand;
  if (!states) {
    void* zeros = allocate_rows(context, layer, 1);
    fill_bytes(context, zeros, layer.directions * batch * hidden * size_of(layer.dtype), 0);
    states = zeros;
  }
  IndependentGemms gemms(context);
  for (int d = 0; d < layer.directions; ++d) {
    const auto product = [&](const MatrixView& vectors, const MatrixView& weight, void* results) {
      gemms.add(vectors, weight.t(), {advance(results, layer.dtype, d * batch * sums), batch, sums, sums},
                {layer.dtype, layer.allow_tf32});
    };
    product(input_of(layer), weight_ih_of(layer, d), of_input);
    product({advance(states, layer.dtype, d * batch * hidden), batch, hidden, hidden},
            {layer.parameters[d].weight_hh, sums, hidden, hidden}, of_state);
  }
  gemms.finish();

  const StepParams step = first_step(params);
  const LaunchShape shape{ceil_div(layer.directions * batch * step.padded_hidden, kThreads), kThreads};
  with_type_and_cell(layer, [&]<class T, class Cell>() {
    if constexpr (Cell::shape().exchanges() == 1)
      launch(context, kernel_name(layer, "gemm_step").c_str(), finish_step<T, Cell>, shape, step,
             static_cast<const T*>(of_input), static_cast<const T*>(of_state));
  });
}

}  // namespace paddle_ops::rnn
