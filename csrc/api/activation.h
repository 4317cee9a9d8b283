#pragma once

namespace paddle_ops {

// Exported programs can hold these numbers: append only.
enum class Activation { Identity, Relu, Sigmoid, Tanh, Gelu, GeluTanh, Silu };

// Whether the slope needs the activation's input. For the others the output gives it.
constexpr bool slope_needs_input(Activation activation) {
  return activation == Activation::Gelu || activation == Activation::GeluTanh ||
         activation == Activation::Silu;
}

}  // namespace paddle_ops
