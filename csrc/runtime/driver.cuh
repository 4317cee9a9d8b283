// The driver's functions, which are asked of the runtime so that the extension loads without a driver.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

// The function as CUDA `version` declared it, or null if the driver is older.
#define PADDLE_OPS_DRIVER_FUNCTION(name, version) \
  reinterpret_cast<decltype(&name)>(paddle_ops::find_driver_function(#name, version))

namespace paddle_ops {

constexpr int kCuda12 = 12000;

inline void* find_driver_function(const char* name, int version) {
  void* function = nullptr;
  if (cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault) != cudaSuccess)
    cudaGetLastError();
  return function;
}

inline void check(CUresult status, const char* what) {
  if (status == CUDA_SUCCESS) return;
  throw std::runtime_error(std::string("paddle_ops: ") + what + " failed: driver error " +
                           std::to_string(status));
}

}  // namespace paddle_ops
