// Products of the form a^T @ b that are too small to repay a launch each, as a small layer's gradients are.
#pragma once

#include <span>

#include "api/context.h"
#include "api/matrix.h"

namespace paddle_ops {

// As `b`, it makes the product a sum of a's columns.
constexpr Matrix column_of_ones(int64_t rows) { return {nullptr, rows, 1, 0}; }
constexpr bool is_ones(const Matrix& matrix) { return matrix.stride == 0; }

struct SmallProduct {
  Matrix a, b;   // row-major, and of the same rows
  void* result;  // contiguous
};

constexpr int kMaxSmallProducts = 12;

// Whether one launch beats a GEMM each, for this many sums in all.
constexpr bool are_small_products(int64_t rows, int64_t sums) {
  // Nothing is reused from registers, so this takes about as long as two GEMMs' launches.
  constexpr int64_t kMostProducts = 1 << 22;
  constexpr int64_t kMostRows = 1024;  // a thread's share of them is a chain of loads
  constexpr int64_t kSetupInRows = 8;  // what a sum costs before its first product
  return rows <= kMostRows && (rows + kSetupInRows) * sums <= kMostProducts;
}

// Up to kMaxSmallProducts in one launch.
void run_small_products(Context& context, DType dtype, std::span<const SmallProduct> products);

}  // namespace paddle_ops
