#pragma once

#include "api/context.h"

namespace paddle_ops {

// What the kernels of a stream on the current device may use. Queried once for each CUDA context.
const DeviceLimits& device_limits(CUstream_st* stream);

}  // namespace paddle_ops
