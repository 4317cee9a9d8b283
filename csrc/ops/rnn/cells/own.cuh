// A user's own cell. paddle_ops/_scan/source.py writes its Arithmetic, and this makes a Cell of that.
#pragma once

#include "ops/rnn/cells/cell.cuh"

namespace paddle_ops::rnn {

// ---- What the Arithmetic calls, beside CUDA's own functions.

template <class Units>
using RealOf = decltype(+Units()[0]);

constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000),
                kNan = __builtin_bit_cast(float, 0x7fc00000);

// As in torch, these two keep NaN.
template <class Real>
__device__ Real maximum(Real a, Real b) {
  return a < b || isnan(b) ? b : a;
}
template <class Real>
__device__ Real minimum(Real a, Real b) {
  return b < a || isnan(b) ? b : a;
}

template <class T, class Real>
__device__ Real rounded_to(Real value) {
  return widen(narrow<T>(float(value)));
}

template <class Arithmetic>
struct OwnCell {
  static constexpr CellShape shape() { return Arithmetic::shape(); }
  static constexpr int kSlotsReadBack = shape().slots;

  __device__ static bool swaps_gates(const CellOptions&) { return false; }

  template <bool kApproximate = false>
  __device__ static void open(auto&, auto&) {}

  template <class Units>
  __device__ static Units operand(auto& team, const Slots<OwnCell, Units>& slots,
                                  const States<OwnCell, Units>& states) {
    Units operand;
    Arithmetic::template operand<Units>(team, slots, states, operand);
    return operand;
  }

  template <bool kApproximate = false, class Units>
  __device__ static States<OwnCell, Units> close(auto& team, Slots<OwnCell, Units>& slots,
                                                 const States<OwnCell, Units>& states) {
    Slots<OwnCell, Units> saved{};
    States<OwnCell, Units> next = states;
    Arithmetic::template forward<Units>(team, slots, states, saved, next);
    slots = saved;
    return next;
  }

  // The Arithmetic has one backward pass, which takes the operand's gradient too. With two exchanges it runs
  // twice, and the compiler keeps of each run what is read.
  template <class Units>
  struct Gradients {
    Slots<OwnCell, Units> slots{};
    States<OwnCell, Units> states{}, incoming{};

    Gradients() = default;

    __device__ Gradients(auto& team, const States<OwnCell, Units>& grads, const Saved<OwnCell, Units>& saved,
                         const Units& previous)
        : incoming(grads) {
      add_operand(team, {}, saved, previous);
    }

    __device__ void add_operand(auto& team, const Units& grad_operand, const Saved<OwnCell, Units>& saved,
                                const Units& previous) {
      Arithmetic::template backward<Units>(team, saved, previous, incoming, grad_operand, slots, states);
      if constexpr (shape().has_spare_slot()) slots[shape().sums()] = previous;
    }
  };
};

}  // namespace paddle_ops::rnn
