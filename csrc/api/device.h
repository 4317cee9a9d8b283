#pragma once

#include <array>
#include <cstdint>

#include "api/dtype.h"

namespace paddle_ops {

// Compute capabilities, as major * 10 + minor.
constexpr int kHalfMmaCapability = 70;  // tensor cores, for float16 alone
constexpr int kMmaCapability = 80;      // mma.sync in bf16 and TF32
constexpr int kClusterCapability = 90;  // clusters, st.async and dependent launch

constexpr int kMaxClusterSize = 16, kPortableClusterSize = 8;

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
  int collective_sms = 0;    // how many SMs another stream's collective may hold for as long as it likes

  // Tells cards apart in `remembered` plans.
  int64_t key() const {
    const int64_t sms = (int64_t(context_number) << 12 | sm_count) << 8 | collective_sms;
    return (sms << 20 | shared_per_block) << 8 | capability;
  }

  // Whether cuBLAS multiplies this type on tensor cores.
  bool has_tensor_cores_for(DType type, bool allow_tf32) const {
    if (type == DType::Float16) return capability >= kHalfMmaCapability;
    return capability >= kMmaCapability &&
           (type == DType::BFloat16 || (type == DType::Float32 && allow_tf32));
  }

  // Blocks that wait for each other start only once all of them fit. A collective can hold its SMs until
  // a peer has our result, so a grid or a large cluster that needed those SMs would never start.
  void leave_room_for_collectives() {
    constexpr int kMostNcclBlocks = 32;  // NCCL's default limit for one kernel
    collective_sms = kMostNcclBlocks;
    std::fill(resident_clusters.begin() + kPortableClusterSize + 1, resident_clusters.end(), 0);
  }
  int cooperative_sms() const { return std::max(0, sm_count - collective_sms); }

  // No later card has wgmma, and plain sm_90 code cannot use it.
  bool has_wgmma() const { return built_for_sm90a && capability == kClusterCapability; }

  int max_cluster() const {
    int size = capability >= kClusterCapability ? kMaxClusterSize : 1;
    while (size > 1 && resident_clusters[size] == 0) --size;
    return size;
  }
};

}  // namespace paddle_ops
