// Neighbouring threads take neighbouring sums of one product, and a few threads share each sum's rows. They
// add up across one barrier, in a fixed order. Any alignment.
#include "device/job_table.cuh"
#include "device/pack.cuh"
#include "device/ptx.cuh"
#include "ops/shared/small_products.h"
#include "runtime/launch.cuh"

namespace paddle_ops {
namespace {

constexpr int kThreads = 512, kInFlight = 8;

using Products = JobTable<SmallProduct, kMaxSmallProducts>;

// A block takes `across` sums, a power of two. Its other threads take other rows.
template <class T>
__global__ void __launch_bounds__(kThreads)
    small_products(PADDLE_OPS_GRID_CONSTANT Products all, int across) {
  using Real = Accumulator<T>;
  const auto [product, block] = all.of_this_block();
  const auto& [a, b, result] = product;
  const int rows = a.rows, columns = b.columns, down = kThreads / across, y = threadIdx.x / across;
  const int at = block * across + threadIdx.x % across;
  const bool exists = at < a.columns * columns;
  await_previous_kernel();

  const auto load = [&](const Matrix& matrix, int row, int column) {
    return load_pack<1>(static_cast<const T*>(matrix.data) + row * matrix.stride + column);
  };
  Real sum = 0;
#pragma unroll 1
  for (int first = y; exists && first < rows; first += kInFlight * down) {
    Pack<T, 1> left[kInFlight] = {}, right[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int row = first + i * down;
      if (row < rows) left[i] = load(a, row, at / columns);
      if (row < rows && !is_ones(b)) right[i] = load(b, row, at % columns);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) sum += widen(left[i])[0] * (is_ones(b) ? 1 : widen(right[i])[0]);
  }

  __shared__ Real staged[kThreads];
  staged[threadIdx.x] = sum;
  __syncthreads();
  if (y == 0 && exists)
    static_cast<T*>(result)[at] = narrow<T>(sum_strided(staged + threadIdx.x, down, across));
}

}  // namespace

void run_small_products(Context& context, DType dtype, std::span<const SmallProduct> products) {
  constexpr int kMinAcross = 16;
  if (products.empty()) return;
  const int64_t down = next_power_of_two(ceil_div(products[0].a.rows, kInFlight));
  const int across = std::max<int>(kMinAcross, kThreads / down);
  Products all;
  for (const SmallProduct& product : products)
    all.add(product, ceil_div(product.a.columns * product.b.columns, across));
  with_float_type(dtype, [&]<class T>() {
    launch(context, "small_products", small_products<T>, {all.grid(), kThreads}, all, across);
  });
}

}  // namespace paddle_ops
