// A step as the MMA strategies take it: its Cell's arithmetic on either side of the exchange.
#pragma once

#include "ops/rnn/common/step_values.cuh"

namespace paddle_ops::rnn {

// Where the weights are rounded to 11 bits, tanh may be `kApproximate` too.
template <class Cell, class Units, bool kApproximate>
struct ForwardStep {
  static constexpr int kGates = Cell::shape().gates;
  using Sums = std::array<Units, kGates>;

  Slots<Cell, Units> slots;
  States<Cell, Units> next;

  ForwardStep() = default;

  // `read(value)` gives an input.
  template <class Read>
  __device__ ForwardStep(const Slots<Cell, Units>& biases, Read read) : slots(biases) {
    for (int input = 0; input < Cell::shape().inputs(); ++input) slots[input] = slots[input] + read(input);
  }

  // What each gate's product with the state is added to.
  __device__ Sums addends() const {
    return array_of<0, kGates>([&](int gate) { return slots[Cell::shape().recurrent_sum(gate)]; });
  }

  __device__ void finish(auto&& options, const Sums& sums, const States<Cell, Units>& states) {
    for (int gate = 0; gate < kGates; ++gate) slots[Cell::shape().recurrent_sum(gate)] = sums[gate];
    Cell::template open<kApproximate>(options, slots);
    next = Cell::template close<kApproximate>(options, slots, states);
  }

  __device__ Units result(int value) const { return value == kOutputValue<Cell> ? next[0] : slots[value]; }
};

// A step's gradients are linear in those of its states. So all of the Cell's arithmetic can run while the
// exchange is under way, and one multiply-add is left for when it ends. A cell that reduces must wait
// instead, since each unit's gradients then depend on all that arrive.
template <class Cell, class Units>
struct BackwardStep {
  using Gradients = typename Cell::template Gradients<Units>;
  static constexpr int kGates = Cell::shape().gates, kSums = Cell::shape().sums();

  static constexpr bool kWaits = Cell::shape().reduces;

  Units previous;
  Saved<Cell, Units> saved;
  States<Cell, Units> carried;
  Gradients grads, slopes;

  // `partial` lacks the part that is on its way through the weights. `read(value)` gives an input.
  template <class Read>
  __device__ BackwardStep(auto&& options, const States<Cell, Units>& partial,
                          const Constants<Cell, Units>& constants, const Units& previous, Read read)
      : previous(previous), saved(read_saved<Cell, Units>(constants, read)), carried(partial) {
    carried[0] = carried[0] + read(kGradOutputValue<Cell>);
    if constexpr (kWaits) return;
    grads = {options, carried, saved, previous};
    // The slopes are with respect to the first state alone.
    States<Cell, Units> one{};
    one[0].fill(1);
    for (int i = 1; i <= Cell::shape().outputs; ++i) saved[Cell::shape().slots - i] = {};
    slopes = {options, one, saved, previous};
  }

  // The end of the exchange is made to depend on these, or the compiler would do the arithmetic only after
  // it.
  __device__ uint32_t prepared_bits() const {
    uint32_t bits = 0;
    for (int sum = 0; sum < kSums; ++sum) {
      for (int e = 0; e < previous.size(); ++e)
        bits |= __float_as_uint(grads.slots[sum][e]) | __float_as_uint(slopes.slots[sum][e]);
    }
    return bits;
  }

  __device__ void finish(auto&& options, const Units& received) {
    if constexpr (kWaits) {
      carried[0] = carried[0] + received;
      grads = {options, carried, saved, previous};
      return;
    }
    for (int sum = 0; sum < kSums; ++sum) grads.slots[sum] = grads.slots[sum] + slopes.slots[sum] * received;
    for (int i = 0; i < grads.states.size(); ++i)
      grads.states[i] = grads.states[i] + slopes.states[i] * received;
  }

  // The gradient of each gate's product with the state.
  __device__ std::array<Units, kGates> recurrent() const {
    return array_of<0, kGates>([&](int gate) { return grads.slots[Cell::shape().recurrent_gradient(gate)]; });
  }

  __device__ Units result(int value) const {
    return value == kOutputValue<Cell> ? previous : grads.slots[value];
  }
};

// A thread's part of the biases' gradients: the sum of what its steps leave in `grad_gates`.
template <class Cell>
struct BiasSums {
  static constexpr int kSums = Cell::shape().sums();
  std::array<float, kSums> sums{};

  template <class Units>
  __device__ void add(bool is_live, const BackwardStep<Cell, Units>& step, int element) {
    for (int sum = 0; sum < kSums; ++sum) sums[sum] += is_live ? step.result(sum)[element] : -0.f;
  }

  __device__ void store(const BackwardRecurrence& params, const Owner& owner, int row) const {
    if (!params.bias_sums || owner.unit >= params.layer.hidden) return;
    float* first = owner.in_row<float>(params.bias_sums, params.layer, row, kSums);
    for (int sum = 0; sum < kSums; ++sum) first[sum * params.layer.hidden] = sums[sum];
  }
};

// Zero, from a source that the compiler cannot see through.
__device__ inline uint32_t opaque_zero() { return pin(threadIdx.x) - threadIdx.x; }

}  // namespace paddle_ops::rnn
