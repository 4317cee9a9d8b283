// Copies that pad with zeros, crop or repeat, to give kernels and GEMMs the operands they want.
#pragma once

#include <array>
#include <vector>

#include "api/context.h"
#include "api/matrix.h"

namespace paddle_ops {

using Extents = std::array<int64_t, 3>;

// Collects copies, and runs up to kMaxJobs of them in each launch.
class Repacker {
 public:
  struct Job {
    const void* source;
    void* destination;  // contiguous
    Extents source_sizes, source_strides, sizes;
    bool repeats_last_row = false;  // along the middle axis, in place of zeros
  };

  static constexpr int kMaxJobs = 16;

  Repacker(Context& context, DType dtype) : context_(context), dtype_(dtype) {}

  // From a contiguous array of sizes `from` to one of sizes `to`. A null array is skipped.
  void resize(const void* source, const Extents& from, void* destination, const Extents& to,
              bool repeats_last_row = false);

  // One row into every row of a matrix.
  void repeat(const void* row, void* destination, int64_t rows, int64_t columns);

  // These return scratch memory, or null for null. `resized` returns the source if it already has the sizes.
  const void* resized(const void* source, const Extents& from, const Extents& to,
                      bool repeats_last_row = false);
  // The matrix with these sizes, and with rows or columns that start on packs. Copied only if need be.
  MatrixView padded(const MatrixView& matrix, int64_t rows, int64_t columns);
  // Scratch to compute into, which `run` then copies to `destination`; or that itself, if the sizes agree.
  void* staged_for(void* destination, const Extents& from, const Extents& to);

  void run();

 private:
  void* allocate(const Extents& sizes);

  Context& context_;
  DType dtype_;
  std::vector<Job> jobs_;
};

}  // namespace paddle_ops
