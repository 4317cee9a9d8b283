// A block turns one square tile in shared memory, across one barrier, so that both its reads and its writes
// are contiguous. Any size and stride.
#include "device/pack.cuh"
#include "device/ptx.cuh"
#include "ops/shared/transpose.h"
#include "runtime/launch.cuh"

namespace paddle_ops {
namespace {

constexpr int kSide = 64, kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads) transpose(Matrix from, Matrix to) {
  constexpr int kLinesAtOnce = kThreads / kSide, kInFlight = kSide / kLinesAtOnce;
  const unsigned across = ceil_div(from.columns, kSide), down = ceil_div(from.rows, kSide);
  const unsigned band = blockIdx.x / across, batch = band / down;
  const int64_t top = int64_t(band % down) * kSide, left = int64_t(blockIdx.x % across) * kSide;
  const int rows = min(from.rows - top, int64_t(kSide)), columns = min(from.columns - left, int64_t(kSide));
  const int x = threadIdx.x % kSide, y = threadIdx.x / kSide;
  const T* source = static_cast<const T*>(from.data) + batch * from.batch_stride + top * from.stride + left;
  T* destination =
      static_cast<T*>(const_cast<void*>(to.data)) + batch * to.batch_stride + left * to.stride + top;
  await_previous_kernel();

  T loaded[kInFlight] = {};
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int row = i * kLinesAtOnce + y;
    if (row < rows && x < columns) loaded[i] = source[row * from.stride + x];
  }
  __shared__ T tile[kSide][kSide + 4 / sizeof(T)];  // one word wider, to spread a column over the banks
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) tile[i * kLinesAtOnce + y][x] = loaded[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int column = i * kLinesAtOnce + y;
    if (column < columns && x < rows) destination[column * to.stride + x] = tile[x][column];
  }
}

}  // namespace

Matrix to_column_major(Context& context, DType dtype, const Matrix& matrix, void* room, int batches) {
  const int64_t stride = round_up(matrix.rows, pack_width(dtype, dtype));
  const Matrix copy{room,   matrix.rows, matrix.columns,
                    stride, true,        batches > 1 ? matrix.columns * stride : 0};
  const int64_t tiles = batches * ceil_div(matrix.rows, kSide) * ceil_div(matrix.columns, kSide);
  with_constant<2, 4>(size_of(dtype), [&]<int kBytes>() {
    launch(context, "transpose", transpose<Bits<kBytes>>, {tiles, kThreads}, matrix, copy);
  });
  return copy;
}

}  // namespace paddle_ops
