// What both wgmma kernels share: fc's operands as boxes for a TilePipeline.
#pragma once

#include "device/tile_pipeline.cuh"
#include "ops/fc/plan.h"
#include "runtime/launch.cuh"

namespace paddle_ops::fc {

struct TileOperands {
  CUtensorMap input, weight;
  int input_rows;  // the input's rows in one TMA box

  TileOperands(const Problem& problem, const Plan& plan)
      : input_rows(std::min<int64_t>(problem.rows(), plan.tile_rows)) {
    const MatrixView stored = problem.weight.transposed ? problem.weight.t() : problem.weight;
    input = make_tensor_map({problem.input.data, problem.depth(), problem.rows(), problem.input.stride},
                            problem.dtype, input_rows);
    weight = make_tensor_map({stored.data, stored.columns, stored.rows, stored.stride}, problem.dtype);
  }

  // The last tile moves back to end with the input, and so writes a few rows again, with the same bits. A box
  // that is mostly outside its array loads so slowly that 129 rows took a third longer than 256.
  __device__ int first_row(const Problem& problem, int nominal) const {
    return min(nominal, int(problem.rows()) - input_rows);
  }

  template <bool kDepthMajor>
  __device__ Box weight_box(int k, int column) const {
    return kDepthMajor ? Box{&weight, k, column} : Box{&weight, column, k};
  }

  // Feeds the pipeline these steps of one tile.
  template <class T, int kGroups, int kBoxes, bool kDepthMajor>
  __device__ void feed(TilePipeline<T, kGroups, kBoxes, kDepthMajor>& pipeline, int row, int column,
                       int first_step, int steps) const {
#pragma unroll 1
    for (int k = first_step * pipeline.kDepth; steps-- > 0; k += pipeline.kDepth) {
      pipeline.fill({&input, k, row}, input_rows,
                    [&](int box) { return weight_box<kDepthMajor>(k, column + box * kBoxRows); });
    }
  }
};

// Calls `body.operator()<T, kDepthMajor>()` with the problem's 16-bit type and the layout of its weight.
template <class Body>
void with_tile_types(const Problem& problem, Body&& body) {
  with_constant<false, true>(problem.weight.transposed, [&]<bool kDepthMajor>() {
    if (problem.dtype == DType::Float16) return body.template operator()<half, kDepthMajor>();
    body.template operator()<bfloat16, kDepthMajor>();
  });
}

}  // namespace paddle_ops::fc
