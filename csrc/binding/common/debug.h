// The state behind paddle_ops.debug. It is shared by all threads, because autograd runs backward passes on
// its own.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <limits>
#include <string>
#include <vector>

#include "api/context.h"

namespace paddle_ops::debug {

inline std::atomic<int> capability_limit = std::numeric_limits<int>::max();
inline std::atomic<int> plan_rank = 0;

// The settings below are for tests. With a smaller card, small inputs reach the kernels that are meant for
// large ones.
inline std::atomic<int> sm_limit = std::numeric_limits<int>::max();
inline std::atomic<int> shared_limit = std::numeric_limits<int>::max();
inline std::atomic<int> bandwidth_per_sm = 0;             // in place of the card's own, unless 0
inline std::atomic<bool> skips_gemms = false;             // see `Context::blas`
inline std::atomic<bool> spreads_large_clusters = false;  // see `Context`
// Tests can give the private operators their formulas as CPU kernels, and so check values without a GPU.
inline std::atomic<bool> has_cpu_kernels = false;
// Results and scratch start as this byte, which is NaN in every floating type.
inline std::atomic<bool> poisons = false;
constexpr int kPoison = 0xff;

DeviceLimits limited(DeviceLimits device);
// A new, dense result. If `poisons` is set, its storage is poisoned, and goes on past its end.
at::Tensor poisoned(at::Tensor result);
// The bytes past the end of each result that was poisoned since the last call.
std::vector<at::Tensor> take_guards();

struct Launch {
  std::string kernel;
  LaunchShape shape;
  const char* symbol;  // the instantiation's mangled name; null for cuBLAS
  size_t static_shared_bytes;
};

// Recordings nest: `stop_recording` takes what `start_recording` returned.
size_t start_recording();
std::vector<Launch> stop_recording(size_t start);
bool is_recording();
void record(const Launch& launch);

}  // namespace paddle_ops::debug
