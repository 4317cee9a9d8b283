#include "ops/shared/column_sum.cuh"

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

struct FoldJobs {
  FoldJob jobs[kMaxFoldJobs];
  int64_t first_block[kMaxFoldJobs + 1];
  int across;  // columns of a block, a power of two; its other threads take other rows
};

template <class T>
__global__ void __launch_bounds__(kFoldThreads) fold_rows(PADDLE_OPS_GRID_CONSTANT FoldJobs all) {
  using Real = Accumulator<T>;
  int index = 0;
  while (blockIdx.x >= all.first_block[index + 1]) ++index;
  const FoldJob& job = all.jobs[index];
  const int down = kFoldThreads / all.across, y = threadIdx.x / all.across;
  const int64_t column = (blockIdx.x - all.first_block[index]) * all.across + threadIdx.x % all.across;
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
  static_cast<T*>(job.result)[column] = narrow<T>(sum_strided(staged + threadIdx.x, down, all.across));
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
  if (jobs.size() > kMaxFoldJobs) throw std::logic_error("paddle_ops: too many jobs for one fold");
  int64_t most_rows = 1;
  for (const FoldJob& job : jobs) most_rows = std::max(most_rows, job.partials.count);
  const int64_t down = next_power_of_two(ceil_div(most_rows, kRowsPerThread));

  FoldJobs all{.across = std::max<int>(kMinAcross, kFoldThreads / down)};
  int count = 0;
  for (const FoldJob& job : jobs) {
    if (!job.result) continue;
    all.jobs[count] = job;
    all.first_block[count + 1] = all.first_block[count] + ceil_div(job.columns, all.across);
    ++count;
  }
  with_float_type(dtype, [&]<class T>() {
    launch(context, "fold_rows", fold_rows<T>, {.grid = all.first_block[count], .block = kFoldThreads}, all);
  });
}

}  // namespace paddle_ops
