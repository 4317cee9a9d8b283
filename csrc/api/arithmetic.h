#pragma once

#include <cstdint>

namespace paddle_ops {

template <class A, class B>
constexpr auto ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <class A, class B>
constexpr auto round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

constexpr int64_t next_power_of_two(int64_t value) {
  int64_t power = 1;
  while (power < value) power *= 2;
  return power;
}

constexpr int kWarpSize = 32;
constexpr int kPackBytes = 16;  // the widest load or store of one thread

inline bool is_aligned(const void* pointer, int64_t bytes = kPackBytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

}  // namespace paddle_ops
