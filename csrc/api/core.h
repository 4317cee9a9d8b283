// All that the binding may call. The core is a shared library with no torch in it, and exports just the three
// objects at the end of this file. Errors cross as standard exceptions.
#pragma once

#include "api/cast.h"
#include "api/cross_entropy.h"
#include "api/fc.h"
#include "api/group_norm.h"
#include "api/linear_cross_entropy.h"
#include "api/norm.h"
#include "api/plans.h"
#include "api/rnn.h"
#include "api/softmax.h"

namespace paddle_ops {

// Raise it with any change to a type in this folder. The binding refuses a core of another version.
constexpr int kApiVersion = 10;

struct KernelFacts {
  const char* symbol;  // the instantiation's mangled name
  size_t static_shared_bytes;
};

template <class... Params>
using Op = void (*)(Context&, const Params&...);

// What needs CUDA. Calls act on the current device.
struct Kernels {
  Op<cast::Params, cast::Layout> cast;
  Op<cross_entropy::ForwardParams> cross_entropy_forward;
  Op<cross_entropy::BackwardParams> cross_entropy_backward;
  Op<cross_entropy::LinearParams> linear_cross_entropy;
  Op<cross_entropy::ScaleParams> scale_gradient;
  Op<fc::ForwardParams> fc_forward;
  Op<fc::BackwardParams> fc_backward;
  Op<fc::GatedParams> gated_forward;
  Op<fc::GateBackwardParams> gate_backward;
  Op<group_norm::ForwardParams> group_norm_forward;
  Op<group_norm::BackwardParams> group_norm_backward;
  Op<norm::ForwardParams> norm_forward;
  Op<norm::BackwardParams> norm_backward;
  Op<rnn::ForwardParams, rnn::Stack> rnn_forward;
  Op<rnn::BackwardParams, rnn::Stack> rnn_backward;
  Op<softmax::ForwardParams> softmax_forward;
  Op<softmax::BackwardParams> softmax_backward;

  // The binding must compile with no CUDA toolkit, so it reaches the runtime through these.
  const DeviceLimits& (*device_limits)(CUstream_st* stream);
  bool (*is_capturing)(CUstream_st* stream);
  void (*fill_bytes)(Context& context, void* data, size_t count, int byte);
  void (*copy_bytes)(Context& context, void* to, const void* from, size_t count);
  KernelFacts (*inspect)(const void* kernel);
};

}  // namespace paddle_ops

#pragma GCC visibility push(default)
extern "C" {
extern const int paddle_ops_api_version;
extern const paddle_ops::Planners paddle_ops_planners;
extern const paddle_ops::Kernels paddle_ops_kernels;  // absent from a core that was built without nvcc
}
#pragma GCC visibility pop
