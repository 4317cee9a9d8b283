// The GRU's arithmetic, in both passes. cell.cuh says how a kernel calls it.
//
//   r = gate(W_r x + U_r h),   z = gate(W_z x + U_z h),   h' = (1 - z) n + z h, or (1 - z) h + z n
//   n = activation(W_n x + r * (U_n h))   if the reset comes after the product, as in torch
//   n = activation(W_n x + U_n (r * h))   if it comes before, as in Paddle
//
// Each product includes its bias.
#pragma once

#include "api/rnn.h"
#include "ops/rnn/common/units.cuh"

namespace paddle_ops::rnn {

template <bool kResetAfter>
struct Gru {
  static constexpr CellShape shape() { return shape_of(CellKind::Gru, kResetAfter); }

  enum Slot { kReset, kUpdate, kCandidate, kRecurrent };  // the last holds the product with U_n
  template <class Units>
  using Slots = std::array<Units, shape().slots>;
  template <class Units>
  using States = std::array<Units, shape().states>;

  static constexpr int kSlotsReadBack = kResetAfter ? kRecurrent + 1 : kCandidate + 1;

  __device__ static bool swaps_gates(const CellOptions& options) {
    return !kResetAfter && options.update_first;
  }

  // Both gates under one branch on the activation, so that their latencies overlap.
  template <bool kApproximate = false, class Real, size_t kWidth>
  __device__ static void open(const CellOptions& options, Slots<std::array<Real, kWidth>>& slots) {
    const auto sums = bit_cast<std::array<Real, 2 * kWidth>>(std::array{slots[kReset], slots[kUpdate]});
    const auto both = activate_simple<kApproximate>(options.gate_activation, sums);
    for (int i = 0; i < kWidth; ++i) slots[kReset][i] = both[i], slots[kUpdate][i] = both[kWidth + i];
  }

  template <class Units>
  __device__ static Units operand(const CellOptions&, const Slots<Units>& slots,
                                  const States<Units>& states) {
    return slots[kReset] * states[0];
  }

  template <bool kApproximate = false, class Units>
  __device__ static States<Units> close(const CellOptions& options, Slots<Units>& slots,
                                        States<Units> states) {
    auto& [state] = states;
    auto& [reset, update, candidate, recurrent] = slots;
    candidate = activate_simple<kApproximate>(options.activation,
                                              candidate + (kResetAfter ? reset * recurrent : recurrent));
    for (int i = 0; i < state.size(); ++i) {
      const auto at_zero = options.update_keeps_state ? candidate[i] : state[i];
      const auto at_one = options.update_keeps_state ? state[i] : candidate[i];
      state[i] = (1 - update[i]) * at_zero + update[i] * at_one;
    }
    return states;
  }

  template <class Units>
  struct Gradients {
    Slots<Units> slots{};
    States<Units> states{};

    Gradients() = default;

    __device__ Gradients(const CellOptions& options, const States<Units>& grads, const Slots<Units>& saved,
                         const Units& previous) {
      const auto& [grad] = grads;
      const auto& [r, z, n, recurrent] = saved;
      for (int i = 0; i < grad.size(); ++i) {
        const auto weighed = grad[i] * z[i], rest = grad[i] * (1 - z[i]);
        states[0][i] = options.update_keeps_state ? weighed : rest;
        slots[kCandidate][i] = options.update_keeps_state ? rest : weighed;
        slots[kUpdate][i] = grad[i] * (options.update_keeps_state ? previous[i] - n[i] : n[i] - previous[i]);
      }
      slots[kUpdate] = through(options.gate_activation, slots[kUpdate], z);
      slots[kCandidate] = through(options.activation, slots[kCandidate], n);
      if constexpr (kResetAfter) {
        slots[kReset] = through(options.gate_activation, slots[kCandidate] * recurrent, r);
        slots[kRecurrent] = slots[kCandidate] * r;
      }
    }

    __device__ void add_operand(const CellOptions& options, const Units& grad_operand,
                                const Slots<Units>& saved, const Units& previous) {
      slots[kReset] = through(options.gate_activation, grad_operand * previous, saved[kReset]);
      states[0] = states[0] + grad_operand * saved[kReset];
      slots[kRecurrent] = saved[kReset] * previous;
    }
  };
};

}  // namespace paddle_ops::rnn
