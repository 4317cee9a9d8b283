// What the cost models share. Times are in microseconds.
#pragma once

#include "api/plans.h"

namespace paddle_ops {

// A model states each constant where it uses it, as `cost("name", value, "unit")`. That is just the value,
// except under `python -m benchmarks.fit_costs`, which tries others and prints the best by name.
class Costs {
 public:
  explicit Costs(CostConstants* trial = nullptr) : trial_(trial) {}

  float operator()(const char* name, float value, const char* unit) const {
    if (!trial_) return value;
    trial_->units.try_emplace(name, unit);
    return trial_->values.try_emplace(name, value).first->second;
  }

 private:
  CostConstants* trial_;
};

// The time to read and write this many bytes in all.
inline float memory_microseconds(float bytes, const DeviceLimits& device) {
  constexpr float kShareOfPeak = 0.895;  // an elementwise kernel moves 3.0 of an H100's 3.35 TB/s
  return bytes / (kShareOfPeak * device.bandwidth_per_sm * device.sm_count);
}

}  // namespace paddle_ops
