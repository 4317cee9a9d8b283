#include <map>
#include <mutex>

#include "common/device.h"
#include "common/launch.cuh"

namespace paddle_ops {
namespace {

// Compiled like every other kernel, so what the driver says of it holds for them. The driver does not tell
// sm_90a from sm_90, so the launch bound does.
constexpr int kSm90aBound = 512;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ void __launch_bounds__(kSm90aBound) probe() {}
#else
__global__ void probe() {}
#endif

cudaFuncAttributes inspect_probe(int card) {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorUnsupportedPtxVersion || status == cudaErrorJitCompilationDisabled) {
    cudaGetLastError();
    const std::string name = std::to_string(card / 10) + "." + std::to_string(card % 10);
    throw std::runtime_error("paddle_ops has no kernels for compute capability " + name +
                             ": reinstall it with TORCH_CUDA_ARCH_LIST=" + name);
  }
  check(status, "device query");
  return attributes;
}

void count_resident_clusters(DeviceLimits& limits) {
  check(cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize, limits.shared_per_block),
        "device query");
  check(cudaFuncSetAttribute(probe, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), "device query");
  for (unsigned size = 2; size <= kMaxClusterSize; ++size) {
    cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {size, 1, 1};
    const cudaLaunchConfig_t config{size, kWarpSize, size_t(limits.shared_per_block), nullptr, &cluster, 1};
    // A size that the card refuses keeps its count of zero.
    cudaOccupancyMaxActiveClusters(&limits.resident_clusters[size], probe, &config);
    cudaGetLastError();
  }
}

DeviceLimits query(int index) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value;
    check(cudaDeviceGetAttribute(&value, which, index), "device query");
    return value;
  };
  const int card =
      attribute(cudaDevAttrComputeCapabilityMajor) * 10 + attribute(cudaDevAttrComputeCapabilityMinor);
  const cudaFuncAttributes compiled = inspect_probe(card);
  DeviceLimits limits{.capability = std::min(card, compiled.ptxVersion),
                      .sm_count = attribute(cudaDevAttrMultiProcessorCount),
                      .shared_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                      .built_for_sm90a = compiled.maxThreadsPerBlock == kSm90aBound,
                      .index = index};
  if (limits.capability >= kClusterCapability) count_resident_clusters(limits);
  return limits;
}

}  // namespace

const DeviceLimits& device_limits(int index) {
  static std::mutex mutex;
  static std::map<int, DeviceLimits> known;
  const std::lock_guard lock(mutex);
  const auto found = known.find(index);
  return (found != known.end() ? found : known.emplace(index, query(index)).first)->second;
}

}  // namespace paddle_ops
