#include <limits>
#include <mutex>
#include <set>

#include "runtime/device_limits.h"
#include "runtime/launch.cuh"

namespace paddle_ops {
namespace {

// A block gets 48 KB without asking, static shared memory included.
constexpr int kPortableSharedBytes = 40 << 10;

// Raises a kernel's limits to the card's, once, so that threads never race to set different ones.
void lift_limits(const Context& context, const void* kernel, const char* name) {
  static std::mutex mutex;
  static std::set<std::pair<const void*, int>> lifted;
  const std::pair key(kernel, context.device.context_number);
  const std::lock_guard lock(mutex);
  if (lifted.contains(key)) return;

  const DeviceLimits& device = device_limits(context.stream);  // without the limits that tests set
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), name);
  const int dynamic_bytes = device.shared_per_block - attributes.sharedSizeBytes;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes), name);
  if (device.capability >= kClusterCapability) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), name);
  }
  lifted.insert(key);
}

void require_resident(const void* kernel, const char* name, const LaunchShape& shape, int sm_count) {
  int per_sm;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, kernel, shape.block, shape.shared_bytes),
        name);
  if (shape.grid > per_sm * sm_count) throw NotResident(name);
}

}  // namespace

void launch_untyped(Context& context, const char* name, const void* kernel, const LaunchShape& shape,
                    void** arguments) {
  if (shape.grid == 0) return;
  if (shape.grid > std::numeric_limits<int>::max()) check(cudaErrorInvalidConfiguration, name);
  if (shape.shared_bytes > kPortableSharedBytes || shape.cluster > kPortableClusterSize) {
    lift_limits(context, kernel, name);
  }

  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {unsigned(shape.cluster), 1, 1};
  }
  if (shape.cooperative) {
    require_resident(kernel, name, shape, context.device.cooperative_sms());
    attributes[count].id = cudaLaunchAttributeCooperative;
    attributes[count++].val.cooperative = 1;
  } else if (shape.starts_early && context.device.capability >= kClusterCapability) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }

  // With over half of its shared memory, a block has an SM to itself.
  const bool spreads = context.spreads_large_clusters && shape.cluster > kPortableClusterSize;
  const int least_shared_bytes = spreads ? device_limits(context.stream).shared_per_block / 2 + (4 << 10) : 0;
  const cudaLaunchConfig_t config{unsigned(shape.grid),
                                  unsigned(shape.block),
                                  size_t(std::max(shape.shared_bytes, least_shared_bytes)),
                                  context.stream,
                                  attributes,
                                  count};
  const cudaError_t status = cudaLaunchKernelExC(&config, kernel, arguments);
  if (status == cudaErrorCooperativeLaunchTooLarge) {  // MPS can lend fewer SMs than the card reports
    cudaGetLastError();
    throw NotResident(name);
  }
  check(status, name);
  context.launched(name, kernel, shape);
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(stream, &status), "stream query");
  return status != cudaStreamCaptureStatusNone;
}

void fill_bytes(Context& context, void* data, size_t count, int byte) {
  check(cudaMemsetAsync(data, byte, count, context.stream), "memset");
}

void copy_bytes(Context& context, void* to, const void* from, size_t count) {
  check(cudaMemcpyAsync(to, from, count, cudaMemcpyDeviceToDevice, context.stream), "memcpy");
}

}  // namespace paddle_ops
