// A block turns one square tile in shared memory, across one barrier, so that both its reads and its writes
// are contiguous. Any size and stride.
#include "device/pack.cuh"
#include "device/ptx.cuh"
#include "ops/shared/transpose.h"
#include "runtime/launch.cuh"

namespace paddle_ops {
namespace {

constexpr int kSide = kTransposedSide, kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads) transpose_tiles(PADDLE_OPS_GRID_CONSTANT Transposition job) {
  constexpr int kLinesAtOnce = kThreads / kSide, kInFlight = kSide / kLinesAtOnce;
  const unsigned across = ceil_div(job.columns, kSide), down = ceil_div(job.rows, kSide);
  const unsigned band = blockIdx.x / across;
  const int64_t top = int64_t(band % down) * kSide, left = int64_t(blockIdx.x % across) * kSide;
  const int rows = min(job.rows - top, int64_t(kSide)), columns = min(job.columns - left, int64_t(kSide));
  const int x = threadIdx.x % kSide, y = threadIdx.x / kSide;
  const T* source = static_cast<const T*>(job.from) + top * job.from_stride + left;
  T* destination = static_cast<T*>(job.to) + left * job.to_stride + top;
  for (unsigned matrix = band / down, axis = 0; matrix > 0; matrix /= unsigned(job.batch[axis++].size)) {
    const unsigned index = matrix % unsigned(job.batch[axis].size);
    source += index * job.batch[axis].from_stride, destination += index * job.batch[axis].to_stride;
  }
  await_previous_kernel();

  T loaded[kInFlight] = {};
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int row = i * kLinesAtOnce + y;
    if (row < rows && x < columns) loaded[i] = source[row * job.from_stride + x];
  }
  // One word wider, to spread a column over the banks.
  __shared__ T tile[kSide][kSide + ceil_div(4, sizeof(T))];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) tile[i * kLinesAtOnce + y][x] = loaded[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int column = i * kLinesAtOnce + y;
    if (column < columns && x < rows) destination[column * job.to_stride + x] = tile[x][column];
  }
}

}  // namespace

void transpose(Context& context, int element_bytes, const Transposition& job) {
  int64_t tiles = ceil_div(job.rows, kSide) * ceil_div(job.columns, kSide);
  for (const Transposition::Axis& axis : job.batch) tiles *= axis.size;
  with_constant<2, 4, 8>(element_bytes, [&]<int kBytes>() {
    launch(context, "transpose", transpose_tiles<Bits<kBytes>>, {tiles, kThreads}, job);
  });
}

MatrixView to_column_major(Context& context, DType dtype, const MatrixView& matrix, void* room, int batches) {
  const int64_t stride = round_up(matrix.rows, pack_width(dtype, dtype));
  const MatrixView copy{room,   matrix.rows, matrix.columns,
                        stride, true,        batches > 1 ? matrix.columns * stride : 0};
  transpose(context, size_of(dtype),
            {matrix.data,
             room,
             matrix.rows,
             matrix.columns,
             matrix.stride,
             stride,
             {{batches, matrix.batch_stride, copy.batch_stride}}});
  return copy;
}

}  // namespace paddle_ops
