// The core's table of planners.
#include "api/core.h"
#include "ops/cast/plan.h"
#include "ops/fc/cost.h"
#include "ops/norm/group/plan.h"
#include "ops/norm/plan.h"
#include "ops/rnn/planner/cost.h"
#include "ops/softmax/cross_entropy/plan.h"
#include "ops/softmax/plan.h"
#include "runtime/ranking.h"

namespace paddle_ops {
namespace {

using Card = Planners::Card;

PlanSummary summarise(const RowPlan& plan) {
  constexpr const char* kNames[] = {"tile", "warp", "block", "cluster", "grid", "two_pass"};
  return {{"strategy", kNames[int(plan.strategy)]},
          {"shape", plan.shape},
          {"width", plan.matrix.width},
          {"packs", plan.packs},
          {"lanes", plan.lanes},
          {"slices", plan.slices},
          {"slice_packs", plan.slice_packs},
          {"rows_per_block", plan.rows_per_block},
          {"tile_rows", plan.tile_rows}};
}

PlanSummary summarise(const StreamPlan& plan) {
  PlanSummary summary = summarise(plan.rows);
  summary["strategy"] = "stream", summary["splits"] = int64_t(plan.splits);
  return summary;
}

PlanSummary summarise(const ColumnPlan& plan) {
  return {{"strategy", "columns"}, {"shape", plan.shape},   {"width", plan.width},
          {"depth", plan.depth},   {"across", plan.across}, {"along", plan.along},
          {"tiles", plan.tiles},   {"slices", plan.slices}, {"slice_length", plan.slice_length}};
}

PlanSummary summarise(const rnn::Plan& plan) {
  constexpr const char* kNames[] = {"warp",  "block", "cluster",  "grid",    "stepwise",
                                    "fused", "mma",   "mma_grid", "mma_wide"};
  return {{"strategy", kNames[int(plan.strategy)]},
          {"shape", plan.shape},
          {"tensor_cores", plan.tensor_cores},
          {"words", plan.words},
          {"width", plan.width},
          {"units", plan.units},
          {"blocks", plan.blocks},
          {"slices", plan.slices},
          {"columns", plan.columns},
          {"jobs", plan.jobs},
          {"kernel", plan.mma.kernel},
          {"projects", plan.mma.projects_input},
          {"chunk_rows", plan.mma.chunk_rows},
          {"split", plan.split != rnn::Split::None},
          {"polled", plan.l2.is_polled},
          {"first_owner", plan.first_owner},
          {"microseconds", plan.microseconds}};
}

PlanSummary summarise(const rnn::StepPlan& plan) {
  constexpr const char* kNames[] = {"dots", "tiles", "large_tiles", "wgmma", "gemms"};
  return {{"strategy", kNames[int(plan.kernel)]}, {"microseconds", plan.microseconds}};
}

PlanSummary summarise(const fc::Plan& plan) {
  constexpr const char* kNames[] = {"dots",        "few_rows",         "few_columns",
                                    "split_tiles", "persistent_tiles", "gemm"};
  return {{"strategy", kNames[int(plan.strategy)]},
          {"shape", plan.shape},
          {"tile_rows", plan.tile_rows},
          {"tile_columns", plan.tile_columns},
          {"row_tiles", plan.row_tiles},
          {"column_tiles", plan.column_tiles},
          {"splits", plan.splits},
          {"steps", plan.steps},
          {"depth_warps", plan.depth_warps},
          {"lanes", plan.lanes},
          {"stages", plan.stages},
          {"microseconds", plan.microseconds}};
}

// In the order of the built-in constants, so that a rank names the same plan under any trial.
template <class Problem>
std::vector<PlanSummary> summarise_all(const Problem& problem, Card card, CostConstants* trial) {
  std::vector<PlanSummary> summaries;
  for (auto& plan : fastest_first(list_plans(problem, card))) {
    plan.microseconds = estimate_microseconds(plan, problem, card, Costs(trial));
    summaries.push_back(summarise(plan));
  }
  return summaries;
}

PlanSummary plan_cast(const cast::Params& params) {
  const cast::Plan plan = cast::plan_flat(params);
  return {{"shape", plan.shape}, {"packs", plan.packs}};
}

PlanSummary plan_cross_entropy(const cross_entropy::Problem& problem, bool backward, Card card) {
  return problem.inner == 1 ? summarise(cross_entropy::plan_rows(problem, card))
                            : summarise(cross_entropy::plan_columns(problem, backward, card));
}

// The plan of the first chunk.
PlanSummary plan_linear_cross_entropy(const cross_entropy::Problem& problem, Card card) {
  cross_entropy::Problem chunk = problem;
  chunk.outer = cross_entropy::plan_chunk_rows(problem, 0);
  PlanSummary summary = summarise(cross_entropy::plan_in_place(chunk, card));
  summary["chunk_rows"] = chunk.outer;
  return summary;
}

// The plan of the first stage.
PlanSummary plan_group_norm(const group_norm::Problem& problem, Card card) {
  if (const auto whole = group_norm::plan_whole_groups(problem, size_of(problem.output_type), card)) {
    PlanSummary summary = summarise(*whole);
    summary["strategy"] = "whole_groups";
    return summary;
  }
  return group_norm::suits_rows(problem)
             ? summarise(group_norm::plan_rows(problem, size_of(problem.output_type), card))
             : summarise(group_norm::plan_columns(problem, size_of(problem.output_type), ColumnWork::Reduces,
                                                  false, card));
}

PlanSummary plan_norm(const norm::Problem& problem, bool backward, Card card) {
  if (!norm::suits_rows(problem, card)) return summarise(norm::plan_columns(problem, card));
  return summarise(backward ? norm::plan_backward(problem, card) : norm::plan_forward(problem, card));
}

PlanSummary plan_softmax(const softmax::Problem& problem, bool backward, Card card) {
  return softmax::suits_rows(problem, backward, card) ? summarise(softmax::plan_rows(problem, backward, card))
                                                      : summarise(softmax::plan_columns(problem, card));
}

std::vector<PlanSummary> plan_rnn(const rnn::Layer& layer, int layers, bool backward, Card card,
                                  CostConstants* trial) {
  rnn::Problem problem = rnn::problem_of(layer, backward);
  problem.layers = layers;
  return summarise_all(problem, card, trial);
}

}  // namespace
}  // namespace paddle_ops

using namespace paddle_ops;

const int paddle_ops_api_version = kApiVersion;

const Planners paddle_ops_planners{
    .cast = plan_cast,
    .cross_entropy = plan_cross_entropy,
    .linear_cross_entropy = plan_linear_cross_entropy,
    .group_norm = plan_group_norm,
    .norm = plan_norm,
    .softmax = plan_softmax,
    .fc = summarise_all<fc::Problem>,
    .rnn = plan_rnn,
    .rnn_step = summarise_all<rnn::Layer>,
    .row_static_shared_bytes = kRowStaticSharedBytes,
    .fc_static_shared_bytes = fc::kStaticSharedBytes,
    .rnn_static_shared_bytes = rnn::kStaticSharedBytes,
};
