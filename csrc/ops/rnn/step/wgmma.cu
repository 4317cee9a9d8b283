// One step of very many sequences on Hopper, where the products set the time. A block owns 64 or 128
// sequences by 64 units, with all gates. A TilePipeline multiplies the state and then the input, so no
// projection is stored; the sums then meet in the pipeline's memory, and `finish_tile` applies the cell. For
// cells with one exchange, sizes that are whole packs, and sequences that step together.
#include "device/tile_pipeline.cuh"
#include "ops/rnn/step/finish.cuh"

namespace paddle_ops::rnn {
namespace {

constexpr int kUnits = kWgmmaStepUnits, kStride = sums_stride(kUnits);
// The warps beyond the pipeline's only help to finish, which would otherwise take a third of the time. With
// 512 threads each has 128 registers, which the sums of four gates would fill.
constexpr int threads(int gates) { return gates < 4 ? 512 : 384; }
constexpr int stages(int groups, int gates) { return groups == 2 ? 4 : gates < 4 ? 6 : 5; }
constexpr int sum_bytes(int groups) { return groups * kBoxRows * kStride * sizeof(float); }

// vectors[time] @ weight^T.
struct Term {
  CUtensorMap vectors, weight;
  int time, depth;
};

template <class T, class Cell, int kGroups>
__global__ void __launch_bounds__(threads(Cell::shape().gates), 1)
    wgmma_step(PADDLE_OPS_GRID_CONSTANT StepParams step, PADDLE_OPS_GRID_CONSTANT Term state,
               PADDLE_OPS_GRID_CONSTANT Term input, int direction) {
  constexpr CellShape kShape = Cell::shape();
  static_assert(kShape.gates * sum_bytes(kGroups) <=
                    stages(kGroups, kShape.gates) * (kGroups + kShape.gates) * kBoxBytes,
                "the gates' sums fit over the stages");
  using Pipeline = TilePipeline<T, kGroups, kShape.gates>;
  constexpr int kSequences = kGroups * kBoxRows, kTiles = kUnits / 8;
  const unsigned across = ceil_div(step.layer.hidden, kUnits);
  const int first_unit = blockIdx.x % across * kUnits, first_sequence = blockIdx.x / across * kSequences;
  Pipeline pipeline(stages(kGroups, kShape.gates));
  if (pipeline.is_producer()) {
    for (const CUtensorMap* map : {&state.vectors, &state.weight, &input.vectors, &input.weight})
      prefetch_map(*map);
  }
  // The sums of the state alone are ready first, so they lie after the stages, and the others over them.
  float* staged = reinterpret_cast<float*>(pipeline.memory_after() - kShape.gates * sum_bytes(kGroups));
  await_previous_kernel();

  if (pipeline.is_producer()) {
    for (const Term* term : {&state, &input}) {
#pragma unroll 1
      for (int k = 0; k < term->depth; k += Pipeline::kDepth) {
        pipeline.fill({&term->vectors, k, first_sequence, term->time}, kSequences,
                      [&](int gate) { return Box{&term->weight, k, first_unit, gate}; });
      }
    }
  }
  typename Pipeline::Sums sums = {};
  const auto stage = [&](int sum, int gate) {
    float* own = staged + (sum * kSequences + pipeline.first_row()) * kStride + pipeline.first_column();
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const float* pair = sums[gate * kTiles + i / 2] + i % 2 * 2;
      store_values(own + i % 2 * 8 * kStride + i / 2 * 8, std::array{pair[0], pair[1]});
    }
  };
  if (pipeline.is_consumer()) {
    const bool was_reset[] = {StepFlags(step, first_sequence + pipeline.first_row()).reset,
                              StepFlags(step, first_sequence + pipeline.first_row() + 8).reset};
    pipeline.multiply(sums, ceil_div(state.depth, Pipeline::kDepth));
#pragma unroll
    for (auto& four : sums) {
      for (int i = 0; i < 4; ++i) four[i] = was_reset[i / 2] ? 0 : four[i];
    }
#pragma unroll
    for (int gate = kShape.joint_gates; gate < kShape.gates; ++gate) {
      stage(kShape.recurrent_sum(gate), gate);
      memset(sums[gate * kTiles], 0, kTiles * sizeof(sums[0]));
    }
    pipeline.multiply(sums, ceil_div(input.depth, Pipeline::kDepth));
  }
  __syncthreads();
  if (pipeline.is_consumer()) {
#pragma unroll
    for (int gate = 0; gate < kShape.gates; ++gate) stage(gate, gate);
  }
  __syncthreads();
  finish_tile<T, Cell, 4, kSequences, kUnits, 1, threads(kShape.gates)>(step, staged, direction,
                                                                        first_sequence, first_unit);
}

}  // namespace

void run_wgmma_steps(Context& context, const ForwardParams& params) {
  const Layer& layer = params.layer;
  const Sequences& all = layer.sequences;
  const int64_t hidden = layer.hidden;
  const CellShape cell = layer.cell_shape;
  const int sequences = wgmma_step_sequences(all.batch, hidden, context.device),
            groups = sequences / kBoxRows;
  const auto map_rows = [&](const void* data, int64_t columns, int64_t stride) {
    return make_tensor_map(
        {data, columns, all.batch, all.batch_rows * stride, all.steps, all.step_rows * stride}, layer.dtype,
        sequences);
  };
  const auto map_weight = [&](const void* data, int64_t depth) {
    return make_tensor_map({data, depth, hidden, depth, cell.gates, hidden * depth}, layer.dtype);
  };
  const LaunchShape shape{.grid = ceil_div(all.batch, sequences) * ceil_div(hidden, kUnits),
                          .block = threads(cell.gates),
                          .shared_bytes = pipeline_bytes(groups + cell.gates, stages(groups, cell.gates)) +
                                          (cell.sums() - cell.gates) * sum_bytes(groups)};
  const std::string name = kernel_name(layer, "wgmma_step");
  void* carry = cell.states > 1 && all.steps > 1 ? allocate_carry(context, layer) : nullptr;

  for (int d = 0; d < layer.directions; ++d) {
    const Parameters<const void*>& parameters = layer.parameters[d];
    Term input{map_rows(layer.input, layer.input_size, layer.input_stride()),
               map_weight(parameters.weight_ih, layer.input_size), 0, int(layer.input_size)};
    // A step past the input's last reads as zeros.
    Term state{input.vectors, map_weight(parameters.weight_hh, hidden), all.steps, int(hidden)};
    if (layer.initial_operand) {
      const void* initial = advance(layer.initial_operand, layer.dtype, d * all.batch * hidden);
      state.vectors = make_tensor_map({initial, hidden, all.batch, hidden}, layer.dtype, sequences);
      state.time = 0;
    }
    const CUtensorMap outputs =
        map_rows(advance(params.output, layer.dtype, d * hidden), hidden, layer.directions * hidden);
    StepParams step = first_step(params);
    step.carry = carry;
    for (int index = 0; index != all.steps; ++index) {
      step.time = input.time = d == 1 || layer.reverse ? all.steps - 1 - index : index;
      step.is_last = index == all.steps - 1;
      with_type_and_cell(layer, [&]<class T, class Cell>() {
        with_constant<1, 2>(groups, [&]<int kGroups>() {
          if constexpr (sizeof(T) <= 4 && Cell::shape().exchanges() == 1)
            launch(context, name.c_str(), wgmma_step<T, Cell, kGroups>, shape, step, state, input, d);
        });
      });
      step.previous_time = step.time;
      state = {outputs, state.weight, step.time, int(hidden)};
    }
  }
}

}  // namespace paddle_ops::rnn
