// The gradients of a layer's input and parameters, from those of its gates.
#include <vector>

#include "ops/fc/kernels.h"
#include "ops/rnn/layers/layer.h"
#include "ops/shared/column_sum.h"
#include "ops/shared/repack.h"
#include "ops/shared/row_products.h"
#include "ops/shared/transpose.h"
#include "runtime/independent_gemms.h"

namespace paddle_ops::rnn {
namespace {

// TF32 GEMMs want their right operand's columns contiguous. Small layers would feel only the copy's launch.
bool gains_from_column_major(const Layer& layer, const MatrixView& right) {
  // A weight's copy saves 6% of a training step at H = 512 and B = 1024.
  constexpr int64_t kMinRows = 8192, kMinColumns = 256;
  return layer.dtype == DType::Float32 && layer.allow_tf32 && layer.sequences.rows >= kMinRows &&
         right.columns >= kMinColumns;
}

// The right operands of `reduce_rows`. They are as long as the input, so each copy replaces the one before.
class RowOperands {
 public:
  RowOperands(Context& context, const Layer& layer) : context_(context), layer_(layer) {}

  MatrixView prepare(const MatrixView& right) {
    // Hopper's wgmma reads TF32 in no other layout. The copies save 7 to 9% of a training step at
    // H = 1024, and cost 2% at 384.
    constexpr int kMinHidden = 512;
    const bool pays = context_.device.capability == kClusterCapability && layer_.hidden >= kMinHidden;
    if (!pays || !gains_from_column_major(layer_, right)) return right;
    const int64_t widest = std::max<int64_t>(layer_.hidden, layer_.takes_projection ? 0 : layer_.input_size);
    if (right.data == copied_) return copy_;
    if (!room_) room_ = context_.scratch(column_major_bytes(right.rows, widest, layer_.dtype));
    copied_ = right.data;
    return copy_ = to_column_major(context_, layer_.dtype, right, room_);
  }

 private:
  Context& context_;
  const Layer& layer_;
  void* room_ = nullptr;
  const void* copied_ = nullptr;
  MatrixView copy_{};
};

// A shorter last part takes a GEMM of its own, 3 to 5 us, so somewhat longer parts win if they divide evenly.
int64_t rows_per_part(int64_t rows, int64_t most_parts, int multiple) {
  constexpr int64_t kMostExtraRows = 256;
  const int64_t shortest = round_up(ceil_div(rows, most_parts), multiple);
  for (int64_t parts = most_parts; parts > 1 && rows <= parts * (shortest + kMostExtraRows); --parts) {
    if (rows % (parts * multiple) == 0) return rows / parts;
  }
  return shortest;
}

// result = a^T @ b. A small result over many rows would keep few SMs busy, so the rows are cut into a batch
// of GEMMs, and `folds` gets the job of adding those.
void reduce_rows(Context& context, const Layer& layer, MatrixView a, MatrixView b, void* result,
                 IndependentGemms& gemms, std::vector<FoldJob>& folds) {
  constexpr int kTile = 128;
  const int64_t rows = a.rows, size = a.columns * b.columns;
  // cuBLAS's own split is as good, up to these counts of rows. Within half a tile it gives up sooner.
  const bool is_tiny = size <= kTile * kTile / 2;
  const int64_t fewest_rows = is_tiny ? 1 << 10 : 1 << 14, fewest_rows_per_part = is_tiny ? 128 : 512;
  const int64_t tiles = ceil_div(a.columns, kTile) * ceil_div(b.columns, kTile);
  const int64_t wanted_parts = std::min(rows / fewest_rows_per_part, context.device.sm_count / tiles);
  GemmOptions options{layer.dtype, layer.allow_tf32};
  // The parts' sums are float32, which cuBLAS forms from bfloat16 only where the tensor cores take it.
  const bool can_widen = layer.dtype != DType::BFloat16 || context.device.capability >= kMmaCapability;
  if (rows < fewest_rows || wanted_parts < 4 || !can_widen)
    return gemms.add(a.t(), b, {result, a.columns, b.columns, b.columns}, options);

  const int64_t part_rows = rows_per_part(rows, wanted_parts, b.transposed ? size_multiple(layer.dtype) : 1);
  const int64_t whole_parts = rows / part_rows;
  const int64_t parts = ceil_div(rows, part_rows);
  const DType real = accumulator_of(layer.dtype);
  void* partials = context.scratch(parts * size * size_of(real));
  const auto run = [&](int64_t first_part, int batches, int64_t count) {
    const auto part_of = [&](const MatrixView& matrix) {
      const int64_t apart = part_rows * (matrix.transposed ? 1 : matrix.stride);
      return MatrixView{advance(matrix.data, layer.dtype, first_part * apart),
                        count,
                        matrix.columns,
                        matrix.stride,
                        matrix.transposed,
                        apart};
    };
    options.wide_result = true;
    options.batches = batches;
    const MatrixView sums{
        advance(partials, real, first_part * size), a.columns, b.columns, b.columns, false, size};
    gemms.add(part_of(a).t(), part_of(b), sums, options);
  };
  run(0, whole_parts, part_rows);
  if (parts > whole_parts) run(whole_parts, 1, rows - whole_parts * part_rows);
  folds.push_back({{partials, parts, size}, size, result});
}

// The gradients of all parameters, some of them in parts. Those of one right operand come together.
std::vector<RowProduct> list_gradients(const BackwardRecurrence& params) {
  const Layer& layer = params.layer;
  const int64_t hidden = layer.hidden;
  const CellShape cell = layer.cell_shape;
  // The joint gates' recurrent gradients lie in the first slots, and the other gates' together elsewhere.
  const int joint = cell.joint_gates, others = cell.gates - joint,
            first_other = cell.recurrent_gradient(joint);
  constexpr int kParts = 3;  // one for the input, and two for the state
  static_assert(kMaxDirections * kParts <= kMaxSmallProducts && kMaxStackLayers * kParts <= kMaxTallProducts);
  std::vector<RowProduct> gradients;
  for (int d = 0; d < layer.directions; ++d) {
    const auto slots = [&](int first, int count) {
      return blocks_of(layer, params.grad_gates, cell.slots, d, first, count);
    };
    const auto add = [&](const MatrixView& a, const MatrixView& b, void* weight, void* bias, int first_gate) {
      const auto from_gate = [&](void* gradient, int64_t columns) {
        return gradient && columns ? advance(gradient, layer.dtype, first_gate * hidden * columns) : nullptr;
      };
      if (a.columns > 0 && (weight || bias))
        gradients.push_back({a, b, from_gate(weight, b.columns), from_gate(bias, 1)});
    };
    const MatrixView previous =
        cell.has_spare_slot() ? slots(cell.sums(), 1) : blocks_of(layer, params.previous_states, 1, d, 0, 1);
    const MatrixView operand = cell.exchanges() == 1 ? previous : slots(cell.recurrent_sum(joint), 1);
    const Parameters<void*>& grads = params.grads[d];
    add(slots(0, cell.gates), input_of(layer), grads.weight_ih, grads.bias_ih, 0);
    add(slots(0, joint), previous, grads.weight_hh, grads.bias_hh, 0);
    add(slots(first_other, others), operand, grads.weight_hh, grads.bias_hh, joint);
  }
  return gradients;
}

void run_gemms(Context& context, const BackwardRecurrence& params, const std::vector<RowProduct>& gradients,
               IndependentGemms& gemms) {
  const Layer& layer = params.layer;
  // The sums of all columns, with this many for each direction. Each bias folds those that its `a` covers.
  const int64_t row_width = layer.cell_shape.slots * layer.hidden;
  const int64_t sums_width = params.bias_sums ? layer.cell_shape.sums() * layer.hidden : row_width;
  PartialRows all_sums{params.bias_sums, params.bias_rows, layer.directions * sums_width};
  const ScratchScope scope(context);
  std::vector<FoldJob> folds;
  RowOperands operands(context, layer);
  for (const auto& [a, b, result, column_sums] : gradients) {
    if (result) reduce_rows(context, layer, a, operands.prepare(b), result, gemms, folds);
    if (!column_sums) continue;
    if (!all_sums.data) all_sums = sum_columns(context, params.grad_gates, a.rows, a.stride, layer.dtype);
    const int64_t first = (static_cast<const char*>(a.data) - static_cast<const char*>(params.grad_gates)) /
                          size_of(layer.dtype);
    PartialRows own = all_sums;
    own.data =
        advance(own.data, accumulator_of(layer.dtype), first / row_width * sums_width + first % row_width);
    folds.push_back({own, a.columns, column_sums});
  }
  gemms.finish();
  fold(context, layer.dtype, folds);
}

// For a narrow input cuBLAS's tiles are mostly padding, and fc may have a faster kernel.
bool try_few_columns(Context& context, const Layer& layer, const MatrixView& grads, void* grad_input) {
  const fc::Problem problem{grads, weight_ih_of(layer, 0), layer.dtype, Activation::Identity,
                            layer.allow_tf32};
  const fc::Plan plan = fc::plan_forward(problem, context.device, 0);
  if (plan.strategy != fc::Strategy::FewColumns) return false;
  return fc::run_skinny(context, {.problem = problem, .output = grad_input}, plan), true;
}

void form_input_gradient(Context& context, const BackwardRecurrence& params, IndependentGemms& gemms) {
  const Layer& layer = params.layer;
  const int64_t rows = layer.sequences.rows;
  const CellShape cell = layer.cell_shape;
  if (layer.takes_projection) {
    Repacker repacker(context, layer.dtype);
    repacker.resize(params.grad_gates, {rows, cell.slots, layer.hidden}, params.grad_input,
                    {rows, cell.inputs(), layer.hidden});
    return repacker.run();
  }
  for (int d = 0; d < layer.directions; ++d) {
    const MatrixView grads = blocks_of(layer, params.grad_gates, cell.slots, d, 0, cell.gates);
    if (d == 0 && try_few_columns(context, layer, grads, params.grad_input)) continue;
    const ScratchScope scope(context);
    gemms.add(grads, as_right_operand(context, layer, weight_ih_of(layer, d)),
              {params.grad_input, rows, layer.input_size, layer.input_size},
              {.dtype = layer.dtype, .allow_tf32 = layer.allow_tf32, .accumulate = d > 0});
  }
}

}  // namespace

void provide_bias_sums(Context& context, BackwardRecurrence& params, const Plan& plan) {
  // With fewer steps the sums are nearly as large as what they sum. One float32 for all of a sequence's steps
  // rounds more than an exact layer may.
  constexpr int kFewestSteps = 8;
  const Layer& layer = params.layer;
  if (layer.sequences.steps < kFewestSteps ||
      !uses_tensor_cores(layer.dtype, layer.allow_tf32, context.device))
    return;
  if (plan.strategy == Strategy::Mma) params.bias_rows = layer.sequences.batch;
  if (plan.strategy == Strategy::MmaGrid)
    params.bias_rows = plan.jobs / layer.directions * plan.owner_groups * kMmaColumns;
  const int64_t count = params.bias_rows * layer.directions * layer.cell_shape.sums() * layer.hidden;
  if (count > 0) params.bias_sums = static_cast<float*>(context.scratch(count * sizeof(float)));
}

void form_gradients(Context& context, std::span<const BackwardRecurrence> layers) {
  const Layer& first = layers[0].layer;
  IndependentGemms gemms(context);
  if (layers.back().grad_input) form_input_gradient(context, layers.back(), gemms);
  std::vector<RowProduct> tall;
  for (const BackwardRecurrence& params : layers) {
    const std::vector<RowProduct> gradients = list_gradients(params);
    if (try_small_products(context, first.dtype, gradients)) continue;
    if (suits_tall_products(context.device, first.dtype, gradients)) {
      tall.insert(tall.end(), gradients.begin(), gradients.end());
    } else {
      run_gemms(context, params, gradients, gemms);
    }
  }
  gemms.finish();
  run_tall_products(context, first.dtype, first.allow_tf32, tall);
}

MatrixView as_right_operand(Context& context, const Layer& layer, const MatrixView& weight) {
  if (!gains_from_column_major(layer, weight)) return weight;
  void* room = context.scratch(column_major_bytes(weight.rows, weight.columns, layer.dtype));
  return to_column_major(context, layer.dtype, weight, room);
}

}  // namespace paddle_ops::rnn
