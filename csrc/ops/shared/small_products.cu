// Neighbouring threads take neighbouring square tiles of one product, and a few threads share each tile's
// rows. They add up across one barrier, in a fixed order. Operands that are not whole packs make a tile one
// sum.
#include <vector>

#include "device/pack.cuh"
#include "device/ptx.cuh"
#include "ops/shared/row_products.h"
#include "runtime/job_table.cuh"
#include "runtime/launch.cuh"

namespace paddle_ops {
namespace {

constexpr int kThreads = 512, kInFlight = 8;
constexpr int widest_side(int element_size) { return element_size < 8 ? 4 : 2; }

// A right operand that makes the product a sum of a's columns.
constexpr MatrixView column_of_ones(int64_t rows) { return {nullptr, rows, 1, 0}; }
constexpr bool is_ones(const MatrixView& matrix) { return matrix.stride == 0; }

struct SmallProduct {
  MatrixView a, b;
  void* result;
};

using Products = JobTable<SmallProduct, 2 * kMaxSmallProducts>;

// A block takes `across` tiles, a power of two. Its other threads take other rows.
template <class T, int kSide>
__global__ void __launch_bounds__(kThreads)
    small_products(PADDLE_OPS_GRID_CONSTANT Products all, int across) {
  const auto [product, block] = all.of_this_block();
  const auto& [a, b, result] = product;
  const int rows = a.rows, columns = b.columns, down = kThreads / across, y = threadIdx.x / across;
  const int tiles_to_a_row = ceil_div(columns, kSide), tile = block * across + threadIdx.x % across;
  const int top = tile / tiles_to_a_row * kSide, left = tile % tiles_to_a_row * kSide;
  const bool exists = top < a.columns;
  await_previous_kernel();

  const auto load = [&](const MatrixView& matrix, int row, int column) {
    return load_pack<kSide>(static_cast<const T*>(matrix.data) + row * matrix.stride + column);
  };
  const auto ones = Pack<T, kSide>::filled(narrow<T>(Accumulator<T>(1)));
  Values<T, kSide * kSide> sums{};
#pragma unroll 1
  for (int first = y; exists && first < rows; first += kInFlight * down) {
    Pack<T, kSide> of_a[kInFlight] = {}, of_b[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int row = first + i * down;
      if (row < rows) of_a[i] = load(a, row, top), of_b[i] = is_ones(b) ? ones : load(b, row, left);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      for (int e = 0; e < kSide * kSide; ++e)
        sums[e] += widen(of_a[i])[e / kSide] * widen(of_b[i])[e % kSide];
    }
  }

  __shared__ Accumulator<T> staged[kSide * kSide][kThreads];
  for (int e = 0; e < kSide * kSide; ++e) staged[e][threadIdx.x] = sums[e];
  __syncthreads();
  // The threads that shared a tile's rows now share its sums.
  for (int e = y; exists && e < kSide * kSide; e += down) {
    const int row = top + e / kSide, column = left + e % kSide;
    if (column < columns)
      static_cast<T*>(result)[row * columns + column] =
          narrow<T>(sum_strided(&staged[e][threadIdx.x % across], down, across));
  }
}

int side_for(DType dtype, std::span<const SmallProduct> products) {
  const bool in_packs = std::ranges::all_of(products, [&](const SmallProduct& each) {
    return each.a.moves_in_packs(dtype) && (is_ones(each.b) || each.b.moves_in_packs(dtype));
  });
  return in_packs ? widest_side(size_of(dtype)) : 1;
}

int64_t count_tiles(const SmallProduct& product, int side) {
  return product.a.columns / side * ceil_div(product.b.columns, side);
}

bool beats_gemms(int64_t rows, int64_t tiles, int side) {
  // A step is one row of one tile. This many take about as long as two GEMMs and the biases' sums.
  constexpr int64_t kMostSteps = 1 << 22;
  constexpr int64_t kMostRows = 4096;  // a thread's share of them is a chain of loads
  constexpr int64_t kStepsToFinishASum = 4;
  return rows <= kMostRows && (rows + kStepsToFinishASum * side * side) * tiles <= kMostSteps;
}

// A tile gets a thread for each batch of loads, and at least one for each of its sums. It gets fewer where
// that would take more than one wave of blocks, or leave a block less than a sector of each row.
int tiles_per_block(int64_t rows, int64_t tiles, int side, const DeviceLimits& device) {
  constexpr int kFewestColumns = 16;
  const int blocks_per_sm = side > 1 ? 1 : 2;  // that the registers hold
  const int64_t threads_per_tile =
      std::max<int64_t>(side * side, next_power_of_two(ceil_div(rows, kInFlight)));
  const int64_t for_one_wave = next_power_of_two(ceil_div(tiles, device.sm_count * blocks_per_sm));
  return std::clamp<int64_t>(std::max(kThreads / threads_per_tile, for_one_wave), kFewestColumns / side,
                             kThreads);
}

}  // namespace

bool try_small_products(Context& context, DType dtype, std::span<const RowProduct> given) {
  std::vector<SmallProduct> products;
  for (const auto& [a, b, result, column_sums] : given) {
    if (result) products.push_back({a, b, result});
    if (column_sums) products.push_back({a, column_of_ones(a.rows), column_sums});
  }
  if (products.empty()) return true;
  const int side = side_for(dtype, products);
  const int64_t rows = products[0].a.rows;
  int64_t tiles = 0;
  for (const SmallProduct& product : products) tiles += count_tiles(product, side);
  if (!beats_gemms(rows, tiles, side)) return false;

  const int across = tiles_per_block(rows, tiles, side, context.device);
  Products all;
  for (const SmallProduct& product : products) all.add(product, ceil_div(count_tiles(product, side), across));
  with_float_type(dtype, [&]<class T>() {
    with_constant<1, widest_side(sizeof(T))>(side, [&]<int kSide>() {
      launch(context, "small_products", small_products<T, kSide>, {all.grid(), kThreads}, all, across);
    });
  });
  return true;
}

}  // namespace paddle_ops
