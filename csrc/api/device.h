#pragma once

#include <array>
#include <cstdint>

namespace paddle_ops {

// Compute capabilities, as major * 10 + minor.
constexpr int kMmaCapability = 80;      // mma.sync in bf16 and TF32
constexpr int kClusterCapability = 90;  // clusters, st.async and dependent launch

constexpr int kMaxClusterSize = 16;

// All that a plan may know about a card, or about the part of it that a green context owns.
struct DeviceLimits {
  int capability;  // the lower of the card's and the one its kernels were compiled for
  int sm_count;
  int shared_per_block;
  // By cluster size: how many clusters run at once when each block fills an SM.
  std::array<int, kMaxClusterSize + 1> resident_clusters;
  bool built_for_sm90a = false;
  int bandwidth_per_sm = 0;  // bytes a microsecond: the memory's peak, shared among the whole card's SMs
  int context_number = 0;    // counts the CUDA contexts that have been seen

  // Tells cards apart in `remembered` plans.
  int64_t key() const {
    return ((int64_t(context_number) << 20 | shared_per_block) << 12 | sm_count) << 8 | capability;
  }

  // No later card has wgmma, and plain sm_90 code cannot use it.
  bool has_wgmma() const { return built_for_sm90a && capability == kClusterCapability; }

  int max_cluster() const {
    int size = capability >= kClusterCapability ? kMaxClusterSize : 1;
    while (size > 1 && resident_clusters[size] == 0) --size;
    return size;
  }
};

}  // namespace paddle_ops
