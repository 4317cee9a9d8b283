// In what shape group norm's passes over the planes run. One only reduces, and the other only writes.
#pragma once

#include <optional>

#include "api/group_norm.h"
#include "rows/column_plan.h"
#include "rows/plan.h"

namespace paddle_ops::group_norm {

// Planes of one pixel lie side by side, as channels-last ones do. And a row's place in memory would decide
// which lane adds which of its elements.
constexpr bool suits_rows(const Problem& problem) {
  return !problem.channels_last && problem.pixels > 1 && !problem.batch_invariant;
}

inline StreamPlan plan_rows(const Problem& problem, int element_bytes, const DeviceLimits& device) {
  return plan_streams({problem.planes(), problem.pixels, kPackBytes / element_bytes}, device);
}

constexpr int kGroupThreads = 512;

// Nothing unless a block for each group is faster than three launches.
inline std::optional<RowPlan> plan_whole_groups(const Problem& problem, int element_bytes,
                                                const DeviceLimits& device) {
  // One block takes a small group sooner than three launches start. Larger ones gain up to 25% if they fill
  // the card, until those in flight outgrow L2. Half the threads gain 15% where they still fill it.
  constexpr int64_t kSmallBytes = 24 << 10, kHalfBlockBytes = 64 << 10, kMostBytes = 256 << 10;
  const RowShape matrix{problem.planes(), problem.pixels, kPackBytes / element_bytes};
  const int64_t bytes = problem.group_channels * problem.pixels * size_of(problem.input_type);
  const double groups_per_sm = double(problem.groups()) / device.sm_count;
  if (!suits_rows(problem) || matrix.is_ragged() || bytes > (groups_per_sm >= 1.5 ? kMostBytes : kSmallBytes))
    return std::nullopt;
  const bool takes_half = bytes <= kHalfBlockBytes && groups_per_sm >= 4;
  return plan_row_groups(matrix, problem.group_channels, takes_half ? kGroupThreads / 2 : kGroupThreads,
                         device);
}

// That the registers hold. A plan for more would leave a second wave half empty.
constexpr int column_blocks_per_sm(bool backward) { return backward ? 2 : 3; }

// In either layout, a plane's number is its column's.
inline ColumnPlan plan_columns(const Problem& problem, int element_bytes, ColumnWork work, bool backward,
                               const DeviceLimits& device) {
  const int64_t inner = problem.channels_last || problem.pixels == 1 ? problem.channels : 1;
  const ColumnShape tensor{.outer = problem.planes() / inner,
                           .length = problem.pixels,
                           .inner = inner,
                           .batch_invariant = problem.batch_invariant};
  return paddle_ops::plan_columns(tensor, element_bytes, work, device, column_blocks_per_sm(backward));
}

}  // namespace paddle_ops::group_norm
