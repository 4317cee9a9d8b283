// Where the values lie that a persistent kernel's step reads and writes.
#pragma once

#include "ops/rnn/cells/cell.cuh"
#include "ops/rnn/common/owner.cuh"

namespace paddle_ops::rnn {

// They are numbered: first the cell's slots, and then these. Backward, the output is that of the step before.
template <class Cell>
constexpr int kOutputValue = Cell::shape().slots;
template <class Cell>
constexpr int kGradOutputValue = Cell::shape().slots + 1;

// Calls `fetch(value, source, wanted)` for each input. `step_starts` is the layer's, which a caller may know
// to be null.
template <class Cell, class T, class Fetch>
__device__ void for_inputs(const ForwardRecurrence& params, const Owner& owner, int step,
                           const int64_t* step_starts, Fetch fetch) {
  const T* projection = owner.in_row<const T>(params.input_projection, params.layer,
                                              owner.row(step, step_starts), params.projection_blocks);
  for (int input = 0; input < Cell::shape().inputs(); ++input)
    fetch(input, projection + owner.gates.offset(input), owner.has(step));
}

template <class Cell, class T, class Fetch>
__device__ void for_inputs(const BackwardRecurrence& params, const Owner& owner, int step,
                           const int64_t* step_starts, Fetch fetch) {
  const Layer& layer = params.layer;
  const int row = owner.row(step, step_starts);
  const bool is_live = owner.has(step), is_first = params.window.first + step == 0;
  const T* saved = owner.in_row<const T>(params.gates, layer, row, Cell::shape().slots);
  for (int slot = 0; slot < Cell::kSlotsReadBack; ++slot)
    fetch(slot, saved + owner.gates.offset(slot), is_live);
  const T* initial_state = static_cast<const T*>(layer.initial_operand) + owner.in_states(layer);
  const T* earlier_output =
      owner.in_output<const T>(params.output, layer, owner.row(step - 1, step_starts, is_live & !is_first));
  fetch(kOutputValue<Cell>, is_first ? initial_state : earlier_output,
        is_live & (!is_first | layer.initial_operand != nullptr));
  fetch(kGradOutputValue<Cell>, owner.in_output<const T>(params.grad_output, layer, row),
        is_live & params.grad_output != nullptr);
}

// Copies to shared memory the flag of the reset that follows a step, in the order of the pass.
template <class Recurrence>
__device__ void fetch_reset(const Recurrence& params, const Owner& owner, int step, void* flag) {
  const int32_t* resets = params.layer.sequences.resets;
  step += std::is_same_v<Recurrence, ForwardRecurrence>;
  copy_async<4>(flag, resets + owner.row(step, nullptr), resets && owner.has(step));
}

// Calls `store(value, destination)` for each result of the step that has this row.
template <class Cell, class T, class Store>
__device__ void for_results(const ForwardRecurrence& params, const Owner& owner, int row, Store store) {
  const Layer& layer = params.layer;
  store(kOutputValue<Cell>, owner.in_output<T>(params.output, layer, row));
  if (!params.gates) return;
  T* saved = owner.in_row<T>(params.gates, layer, row, Cell::shape().slots);
  for (int slot = 0; slot < Cell::kSlotsReadBack; ++slot) store(slot, saved + slot * layer.hidden);
}

template <class Cell, class T, class Store>
__device__ void for_results(const BackwardRecurrence& params, const Owner& owner, int row, Store store) {
  constexpr CellShape kCell = Cell::shape();
  const Layer& layer = params.layer;
  T* grads = owner.in_row<T>(params.grad_gates, layer, row, kCell.slots);
  for (int sum = 0; sum < kCell.sums(); ++sum) store(sum, grads + sum * layer.hidden);
  store(kOutputValue<Cell>, kCell.has_spare_slot() ? grads + kCell.sums() * layer.hidden
                                                   : owner.in_row<T>(params.previous_states, layer, row, 1));
}

__device__ inline bool starts_anew(const Layer& layer, const Owner& owner) {
  return layer.sequences.resets && owner.has(0) && layer.sequences.resets[owner.row(0, nullptr)];
}

}  // namespace paddle_ops::rnn
