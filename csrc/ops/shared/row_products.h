// Products of the form a^T @ b, which sum over the rows of both, as a small layer's gradients do. With a GEMM
// each, they would spend their time on launches, or on reading `a` again.
#pragma once

#include <span>

#include "api/context.h"
#include "api/matrix.h"

namespace paddle_ops {

// Either result may be null. Both are contiguous.
struct RowProduct {
  MatrixView a, b;  // row-major. All products of a call have the same rows
  void* result;
  void* column_sums;  // of `a`
};

constexpr int kMaxSmallProducts = 8, kMaxTallProducts = 16;

// For few rows: one launch. Does nothing, and returns false, if that is not the fastest way.
bool try_small_products(Context& context, DType dtype, std::span<const RowProduct> products);

// For many rows: one launch, and a fold.
bool suits_tall_products(const DeviceLimits& device, DType dtype, std::span<const RowProduct> products);
void run_tall_products(Context& context, DType dtype, bool allow_tf32, std::span<const RowProduct> products);

}  // namespace paddle_ops
