// The state behind paddle_ops.debug. It is shared by all threads, because autograd runs backward passes on
// its own.
#pragma once

#include <atomic>
#include <limits>
#include <vector>

#include "common/context.h"

namespace paddle_ops::debug {

inline std::atomic<int> capability_limit = std::numeric_limits<int>::max();
inline std::atomic<int> plan_rank = 0;

struct Launch {
  const char* kernel;
  LaunchShape shape;
};

// Recordings nest: `stop_recording` takes what `start_recording` returned.
size_t start_recording();
std::vector<Launch> stop_recording(size_t start);
void record(const Launch& launch);

}  // namespace paddle_ops::debug
