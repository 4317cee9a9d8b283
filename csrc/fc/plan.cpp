#include "fc/fc.h"

namespace paddle_ops::fc {
namespace {

// One batch of loads for each thread: more lanes idle, and fewer wait for memory twice.
constexpr int kPacksPerDotLane = 4;
// Narrower tiles fetch half-used lines: 32 bytes a row are up to 40% slower than 64.
constexpr int kMinScaleLanes = 4;

}  // namespace

Plan plan_forward(const Problem& problem, const DeviceLimits& device) {
  if (problem.rows() > max_few_rows(size_of(problem.dtype))) return {Strategy::Gemm};

  const bool dot = problem.weight.transposed;
  const bool packed =
      problem.weight.moves_in_packs(problem.dtype) && (!dot || problem.input.moves_in_packs(problem.dtype));
  const int width = packed ? pack_width(problem.dtype, problem.dtype) : 1,
            rows = next_power_of_two(problem.rows());

  if (dot) {
    const int64_t teams = ceil_div(problem.columns(), kDotOutputs);
    const int lanes = std::clamp<int64_t>(next_power_of_two(problem.depth() / width / kPacksPerDotLane),
                                          kWarpSize, kDotThreads);
    return {Strategy::FewRowsDot, rows, width, lanes, {ceil_div(teams, kDotThreads / lanes), kDotThreads}};
  }
  // The widest tile that still gives half the SMs a block.
  const int64_t packs = problem.columns() / width;
  int lanes = kWarpSize;
  while (lanes > kMinScaleLanes && ceil_div(packs, lanes) < device.sm_count / 2) lanes /= 2;
  return {Strategy::FewRowsScale, rows, width, lanes, {ceil_div(packs, lanes), kScaleThreads}};
}

}  // namespace paddle_ops::fc
