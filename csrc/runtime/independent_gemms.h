#pragma once

#include <vector>

#include "runtime/gemm.h"

namespace paddle_ops {

// GEMMs that may run in any order, except that one which accumulates follows the one before it.
//
// In float64 a small GEMM keeps a few SMs busy for a long time, so those wait for `finish`, and then run side
// by side. Others run at once.
class IndependentGemms {
 public:
  explicit IndependentGemms(Context& context) : context_(context) {}

  // As `multiply`.
  void add(const MatrixView& a, const MatrixView& b, const MatrixView& result, const GemmOptions& options);
  // Later launches on the context's stream see all results.
  void finish();

 private:
  struct Product {
    MatrixView a, b, result;
    GemmOptions options;
  };

  Context& context_;
  std::vector<Product> waiting_;
};

}  // namespace paddle_ops
