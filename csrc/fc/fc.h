// output = activation(input @ weight + bias).
#pragma once

#include "common/activation.h"
#include "common/context.h"
#include "common/dtype.h"
#include "common/gemm.h"

namespace paddle_ops::fc {

struct Problem {
  Matrix input;   // [M, K], row-major
  Matrix weight;  // [K, N]; transposed for torch's layout
  DType dtype;
  Activation activation;
  bool allow_tf32;

  constexpr int64_t rows() const { return input.rows; }
  constexpr int64_t depth() const { return input.columns; }
  constexpr int64_t columns() const { return weight.columns; }
};

// All but the two matrices are contiguous and 16-byte aligned.
struct ForwardParams {
  Problem problem;
  const void* bias;  // may be null
  void* output;
  void* preactivation;  // written if not null
};

struct BackwardParams {
  Problem problem;
  const void* grad_output;
  const void* saved;                           // the preactivation if `slope_needs_input`, or else the output
  void *grad_input, *grad_weight, *grad_bias;  // each may be null
  bool grad_weight_transposed;                 // stored [N, K] instead of [K, N]
};

void forward(Context& context, const ForwardParams& params);
void backward(Context& context, const BackwardParams& params);

enum class Strategy {
  FewRowsDot,    // K is contiguous in the weight: threads share the dot products of a few outputs
  FewRowsScale,  // N is contiguous: threads add scaled rows of the weight
  Gemm,          // cuBLAS
};

// Beyond these, arithmetic sets the time and cuBLAS has tensor cores: at K = N = 4096 in bf16, 4 rows take
// 17 us against its 14. In float32 it has none, and 8 rows take 32 us against its 48.
constexpr int max_few_rows(int element_size) { return element_size == 2 ? 2 : 8; }
constexpr int kDotThreads = 128;
constexpr int kDotOutputs = 2;  // of a team, so that each load of the input serves several
constexpr int kScaleThreads = 512;

struct Plan {
  Strategy strategy;
  int rows;   // M rounded up to a power of two
  int width;  // elements to an access: a whole pack, or 1
  int lanes;  // Dot: threads along K, whole warps. Scale: threads along N, a power of two
  LaunchShape shape;
};

Plan plan_forward(const Problem& problem, const DeviceLimits& device);
void run_few_rows(Context& context, const ForwardParams& params, const Plan& plan);

// Activates the preactivation if there is one, or else the output in place.
void run_epilogue(Context& context, const ForwardParams& params);
// Writes the gradient before the activation to `grad_sums`, and the bias's if wanted, in one pass.
void run_epilogue_backward(Context& context, const BackwardParams& params, void* grad_sums);

}  // namespace paddle_ops::fc
