#include "torch/debug.h"

#include <mutex>

namespace paddle_ops::debug {
namespace {

std::mutex mutex;
std::atomic<int> recordings = 0;
std::vector<Launch> launches;

}  // namespace

size_t start_recording() {
  const std::lock_guard lock(mutex);
  if (recordings++ == 0) launches.clear();
  return launches.size();
}

std::vector<Launch> stop_recording(size_t start) {
  const std::lock_guard lock(mutex);
  --recordings;
  return {launches.begin() + start, launches.end()};
}

void record(const Launch& launch) {
  if (recordings == 0) return;
  const std::lock_guard lock(mutex);
  launches.push_back(launch);
}

}  // namespace paddle_ops::debug
