// The CUDA context of a stream, which need not be the current one: it may be a green context.
#pragma once

#include "runtime/driver.cuh"
#include "runtime/launch.cuh"

namespace paddle_ops {

inline int current_device() {
  int index;
  check(cudaGetDevice(&index), "device query");
  return index;
}

inline CUcontext context_of(cudaStream_t stream) {
  static const auto get_current = PADDLE_OPS_DRIVER_FUNCTION(cuCtxGetCurrent, kCuda12);
  static const auto get_of_stream = PADDLE_OPS_DRIVER_FUNCTION(cuStreamGetCtx, kCuda12);
  CUcontext context;
  check(get_current(&context), "device query");
  // The driver's functions need a current context, which a new thread lacks. Any other thread keeps its own.
  if (!context) check(cudaSetDevice(current_device()), "device query");
  check(get_of_stream(stream, &context), "device query");
  return context;
}

// Makes a context the current one, for as long as it lives.
class CurrentContext {
 public:
  explicit CurrentContext(CUcontext context) {
    check(PADDLE_OPS_DRIVER_FUNCTION(cuCtxPushCurrent, kCuda12)(context), "device query");
  }
  ~CurrentContext() {
    CUcontext popped;
    PADDLE_OPS_DRIVER_FUNCTION(cuCtxPopCurrent, kCuda12)(&popped);
  }
};

}  // namespace paddle_ops
