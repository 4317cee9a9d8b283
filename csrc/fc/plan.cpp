#include <cstdlib>
#include "fc/fc.h"

namespace paddle_ops::fc {
namespace {
int knob(const char* name, int otherwise) { const char* v = getenv(name); return v ? atoi(v) : otherwise; }

bool moves_in_packs(const Matrix& matrix, int width) {
  const int64_t contiguous = matrix.transposed ? matrix.rows : matrix.columns;
  return is_aligned(matrix.data) && matrix.stride % width == 0 && contiguous % width == 0;
}

}  // namespace

Plan plan_forward(const Problem& problem, const DeviceLimits& device) {
  const int most_rows = knob("PO_FEW", max_few_rows(size_of(problem.dtype)));
  if (problem.rows() > most_rows) return {Strategy::Gemm};

  const bool dot = problem.weight.transposed;
  const int full_width = pack_width(problem.dtype, problem.dtype);
  const bool packed = moves_in_packs(problem.weight, full_width) && (!dot || moves_in_packs(problem.input, full_width));
  const int width = packed ? full_width : 1, rows = next_power_of_two(problem.rows());

  if (dot) {
    const int64_t teams = ceil_div(problem.columns(), kDotOutputs);
    const int lanes = knob("PO_LANES", std::clamp<int64_t>(next_power_of_two(problem.depth() / width / 4), kWarpSize, kDotThreads));
    return {Strategy::FewRowsDot, rows, width, lanes, {ceil_div(teams, kDotThreads / lanes), kDotThreads}};
  }
  // The widest tile that still gives most SMs a block.
  const int64_t packs = problem.columns() / width;
  int lanes = kWarpSize;
  while (lanes > 1 && ceil_div(packs, lanes) < device.sm_count * 3 / 4) lanes /= 2;
  lanes = knob("PO_LANES", lanes);
  return {Strategy::FewRowsScale, rows, width, lanes, {ceil_div(packs, lanes), kScaleThreads}};
}

}  // namespace paddle_ops::fc
