#pragma once

#include <array>
#include <cstdint>
#include <map>

namespace paddle_ops {

// What `compute()` gave this thread for the same key at the same place in the code. It spares small calls the
// microseconds of planning, so it holds only what follows from sizes and never from data.
template <size_t kSize, class Compute>
auto remembered(const int64_t (&key)[kSize], Compute compute) {
  constexpr size_t kMostEntries = 1024;
  thread_local std::map<std::array<int64_t, kSize>, decltype(compute())> known;
  if (const auto found = known.find(std::to_array(key)); found != known.end()) return found->second;
  if (known.size() == kMostEntries) known.clear();
  return known.emplace(std::to_array(key), compute()).first->second;
}

}  // namespace paddle_ops
