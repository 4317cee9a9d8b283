#include <map>
#include <mutex>

#include "runtime/cuda_context.cuh"
#include "runtime/device_limits.h"
#include "runtime/launch.cuh"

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

// A green context owns fewer than the card has. Drivers before 12.4 have no such contexts.
int count_sms(CUcontext context, int of_card) {
  constexpr int kGreenContextVersion = 12040;
  const auto get_resource = PADDLE_OPS_DRIVER_FUNCTION(cuCtxGetDevResource, kGreenContextVersion);
  CUdevResource resource{};
  if (!get_resource || get_resource(context, &resource, CU_DEV_RESOURCE_TYPE_SM) != CUDA_SUCCESS)
    return of_card;
  return std::min<int>(resource.sm.smCount, of_card);
}

DeviceLimits query(CUcontext context, int context_number) {
  const CurrentContext scope(context);  // for which the occupancy queries answer
  const int index = current_device();
  const auto attribute = [&](cudaDeviceAttr which) {
    int value;
    check(cudaDeviceGetAttribute(&value, which, index), "device query");
    return value;
  };
  const int card =
      attribute(cudaDevAttrComputeCapabilityMajor) * 10 + attribute(cudaDevAttrComputeCapabilityMinor);
  const cudaFuncAttributes compiled = inspect_probe(card);
  const int sm_count = attribute(cudaDevAttrMultiProcessorCount);
  // The clock is in kHz, the bus in bits, and the memory moves data on both edges of the clock.
  const int64_t bandwidth = int64_t(attribute(cudaDevAttrMemoryClockRate)) *
                            attribute(cudaDevAttrGlobalMemoryBusWidth) / 8 * 2 / 1000;
  DeviceLimits limits{.capability = std::min(card, compiled.ptxVersion),
                      .sm_count = count_sms(context, sm_count),
                      .shared_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                      .built_for_sm90a = compiled.maxThreadsPerBlock == kSm90aBound,
                      .bandwidth_per_sm = std::max<int>(1, bandwidth / sm_count),
                      .context_number = context_number};
  if (limits.capability >= kClusterCapability) count_resident_clusters(limits);
  return limits;
}

}  // namespace

const DeviceLimits& device_limits(cudaStream_t stream) {
  static const auto get_id = PADDLE_OPS_DRIVER_FUNCTION(cuCtxGetId, kCuda12);
  static std::mutex mutex;
  static std::map<unsigned long long, DeviceLimits> known;  // by ID, since a new context can reuse an address
  const CUcontext context = context_of(stream);
  unsigned long long id;
  check(get_id(context, &id), "device query");
  const std::lock_guard lock(mutex);
  const auto found = known.find(id);
  return (found != known.end() ? found : known.emplace(id, query(context, known.size())).first)->second;
}

}  // namespace paddle_ops
