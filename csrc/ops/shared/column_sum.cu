#include "ops/shared/column_sum.cuh"
#include "runtime/job_table.cuh"

namespace paddle_ops {
namespace {

template <class T, int kWidth>
struct PlainSource {
  const void* matrix;

  __device__ Pack<T, kWidth> load(int64_t offset) const {
    return load_pack<kWidth>(static_cast<const T*>(matrix) + offset);
  }
  __device__ Values<T, kWidth> addends(int64_t, const Pack<T, kWidth>& pack) const { return widen(pack); }
};

constexpr int kFoldThreads = 512;

using FoldJobs = JobTable<FoldJob, kMaxFoldJobs>;

// A block takes `across` columns, a power of two. Its other threads take other rows.
template <class T>
__global__ void __launch_bounds__(kFoldThreads) fold_rows(PADDLE_OPS_GRID_CONSTANT FoldJobs all, int across) {
  using Real = Accumulator<T>;
  const auto [job, block] = all.of_this_block();
  const int down = kFoldThreads / across, y = threadIdx.x / across;
  const int64_t column = block * across + threadIdx.x % across;
  await_previous_kernel();

  Real sum = 0;
  if (column < job.columns) {
    const Real* partials = static_cast<const Real*>(job.partials.data) + column;
    sum = sum_strided(partials + y * job.partials.stride, ceil_div(int(job.partials.count) - y, down),
                      down * job.partials.stride);
  }

  __shared__ Real staged[kFoldThreads];
  staged[threadIdx.x] = sum;
  __syncthreads();
  if (y > 0 || column >= job.columns) return;
  static_cast<T*>(job.result)[column] = narrow<T>(sum_strided(staged + threadIdx.x, down, across));
}

}  // namespace

PartialRows sum_columns(Context& context, const void* matrix, int64_t rows, int64_t columns, DType dtype) {
  const ColumnSumPlan plan = plan_column_sums(rows, columns, dtype, context.device);
  void* partials = context.scratch(plan.partial_bytes());
  launch_column_sums<PlainSource>(context, "column_sums", plan, partials, nullptr, matrix);
  return {partials, plan.row_groups, columns};
}

void sum_columns_into(Context& context, const void* matrix, int64_t rows, int64_t columns, DType dtype,
                      void* result) {
  total_columns<PlainSource>(context, "column_sums", plan_column_sums(rows, columns, dtype, context.device),
                             result, matrix);
}

void fold(Context& context, DType dtype, std::span<const FoldJob> jobs) {
  constexpr int kRowsPerThread = 8, kMinAcross = 16;
  for (; jobs.size() > kMaxFoldJobs; jobs = jobs.subspan(kMaxFoldJobs))
    fold(context, dtype, jobs.first(kMaxFoldJobs));
  int64_t most_rows = 1;
  for (const FoldJob& job : jobs) most_rows = std::max(most_rows, job.partials.count);
  const int64_t down = next_power_of_two(ceil_div(most_rows, kRowsPerThread));
  const int across = std::max<int>(kMinAcross, kFoldThreads / down);
  FoldJobs all;
  for (const FoldJob& job : jobs) {
    if (job.result) all.add(job, ceil_div(job.columns, across));
  }
  with_float_type(dtype, [&]<class T>() {
    launch(context, "fold_rows", fold_rows<T>, {all.grid(), kFoldThreads}, all, across);
  });
}

}  // namespace paddle_ops
