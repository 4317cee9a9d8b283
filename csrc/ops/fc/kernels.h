#pragma once

#include "ops/fc/plan.h"

namespace paddle_ops::fc {

void run_dots(Context& context, const ForwardParams& params, const Plan& plan);
void run_skinny(Context& context, const ForwardParams& params, const Plan& plan);
void run_gated_skinny(Context& context, const GatedParams& params, const Plan& plan);

// The rows or columns of both matrices must start on packs.
void run_split_tiles(Context& context, const ForwardParams& params, const Plan& plan);
void run_persistent_tiles(Context& context, const ForwardParams& params, const Plan& plan);

// Activates the preactivation if there is one, or else the output in place. Then multiplies by any `factors`.
void run_epilogue(Context& context, const ForwardParams& params, const void* factors = nullptr);
// Writes the gradient before the activation to `grad_sums`, and the bias's if wanted, in one pass.
void run_epilogue_backward(Context& context, const BackwardParams& params, void* grad_sums);

}  // namespace paddle_ops::fc
