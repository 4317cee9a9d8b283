#include "binding/common/debug.h"

#include <ATen/ops/full.h>

#include <mutex>
#include <utility>

#include "binding/common/torch_internals.h"

namespace paddle_ops::debug {
namespace {

std::mutex mutex;
std::atomic<int> recordings = 0;
std::vector<Launch> launches;
std::vector<at::Tensor> guards;

}  // namespace

DeviceLimits limited(DeviceLimits device) {
  device.capability = std::min(device.capability, capability_limit.load());
  device.shared_per_block = std::min(device.shared_per_block, shared_limit.load());
  if (const int bandwidth = bandwidth_per_sm) device.bandwidth_per_sm = bandwidth;
  const int most_sms = sm_limit;
  if (device.sm_count <= most_sms) return device;
  device.sm_count = most_sms;
  for (int size = 2; size <= kMaxClusterSize; ++size)
    device.resident_clusters[size] = std::min(device.resident_clusters[size], device.sm_count / size);
  return device;
}

at::Tensor poisoned(at::Tensor result) {
  constexpr int64_t kGuardBytes = 64;
  if (!poisons || !result.is_cuda()) return result;
  const at::Tensor bytes =
      at::full(int64_t(result.nbytes()) + kGuardBytes, kPoison, result.options().dtype(at::kByte));
  internals::replace_storage(result, bytes.storage());
  const std::lock_guard lock(mutex);
  guards.push_back(bytes.slice(0, -kGuardBytes));
  return result;
}

std::vector<at::Tensor> take_guards() {
  const std::lock_guard lock(mutex);
  return std::exchange(guards, {});
}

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

bool is_recording() { return recordings > 0; }

void record(const Launch& launch) {
  const std::lock_guard lock(mutex);
  launches.push_back(launch);
}

}  // namespace paddle_ops::debug
