// A block takes one tile of one product, over one part of the rows, and `fold` adds up the parts. All
// products run side by side, so those that share an operand find it in L2.
//
// The rows of both operands pass through a ring of stages in shared memory, with a barrier for each. A warp
// has 64 x 32 sums. Where the tile needs fewer than all warps, the others take other slices of each stage.
// Operands must be whole packs.
#include <vector>

#include "device/mma.cuh"
#include "device/reduce.cuh"
#include "ops/shared/column_sum.h"
#include "ops/shared/row_products.h"
#include "runtime/job_table.cuh"
#include "runtime/launch.cuh"

namespace paddle_ops {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kBlocksPerSm = 2;
constexpr int kTileSide = 128, kWarpHeight = 64, kWarpWidth = 32, kFragmentSide = 16;
// The depth of one MMA.
constexpr int kStepBytes = 32;
template <class T>
constexpr int kStepRows = kStepBytes / sizeof(T);
// An odd multiple of this many elements keeps the rows of a fragment in different banks.
constexpr int kPadding = 8;
// A stage holds 32 of the widest rows, and the ring just fits the smallest SM of capability 8.
constexpr int kStages = 3, kStageBytes = 32 * (2 * kTileSide + kPadding) * sizeof(float);
constexpr int kSharedBytes = kStages * kStageBytes;

// A part's partial row holds the product, and then the column sums.
struct Job {
  MatrixView a, b;
  float* partials;
  bool sums_columns;

  constexpr int64_t partial_size() const { return a.columns * (b.columns + 1); }
  constexpr int tiles_across() const { return std::max<int>(1, ceil_div(b.columns, kTileSide)); }
  constexpr int tiles() const { return ceil_div(a.columns, kTileSide) * tiles_across(); }
};

using Jobs = JobTable<Job, kMaxTallProducts>;

[[maybe_unused]] __device__ int warp() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

// A tile's place in its product, and how its block is laid out.
struct Tile {
  int top, left, height, width, warps_across;
  // A row of a stage has a's columns and then b's. What pads them meets only sums that nobody reads.
  int row_size, stage_rows;

  __device__ Tile(const Job& job, int index, int element_bytes)
      : top(index / job.tiles_across() * kTileSide),
        left(index % job.tiles_across() * kTileSide),
        height(min(int(job.a.columns) - top, kTileSide)),
        width(min(int(job.b.columns) - left, kTileSide)),
        warps_across(max(1, ceil_div(width, kWarpWidth))),
        row_size(b_in_row() + round_up(width, kFragmentSide) + kPadding),
        stage_rows(kStageBytes / (row_size * kStepBytes) * kStepBytes / element_bytes) {}

  __device__ int b_in_row() const { return round_up(height, kFragmentSide); }
};

// A thread copies the same pack of every so many rows.
template <class T>
class Copier {
 public:
  __device__ Copier(const Job& job, const Tile& tile, int64_t first_row) {
    const int packs = (tile.height + tile.width) / kWidth, column = threadIdx.x % packs * kWidth;
    const bool is_of_a = column < tile.height;
    const MatrixView& matrix = is_of_a ? job.a : job.b;
    down_ = kThreads / packs, y_ = threadIdx.x < down_ * packs ? threadIdx.x / packs : kStageBytes;
    stride_ = matrix.stride;
    in_stage_ = pin(y_ * tile.row_size + (is_of_a ? column : tile.b_in_row() + column - tile.height));
    source_ = static_cast<const T*>(matrix.data) + (first_row + y_) * stride_ +
              (is_of_a ? tile.top + column : tile.left + column - tile.height);
  }

  // Fills a stage with the next rows, of which `rows_left` exist. Zeros follow them.
  __device__ void fetch(T* stage, const Tile& tile, int rows_left) {
    const T* source = source_;
    stage += in_stage_;
#pragma unroll 1
    for (int row = y_; row < tile.stage_rows;) {
#pragma unroll
      for (int i = 0; i < kAtOnce;
           ++i, row += down_, stage += down_ * tile.row_size, source += down_ * stride_) {
        if (row < tile.stage_rows) copy_async<kPackBytes>(stage, source, row < rows_left);
      }
    }
    source_ += tile.stage_rows * stride_;
  }

 private:
  static constexpr int kWidth = kPackWidth<T>, kAtOnce = 4;

  const T* source_;
  int stride_, down_, y_, in_stage_;
};

// One step's rows in 16 columns, as the MMA's tall operand or as two of its narrow ones. A float32 is not
// rounded.
template <bool kTall, class T>
__device__ Pack<T, kPackWidth<T>> load_fragment(const T* corner, int row_size) {
  const int lane = lane_index();
  if constexpr (sizeof(T) == 2) {
    const int low = lane / 8 % 2 * 8, high = lane / 16 * 8;
    return load_fragments<true>(corner + (lane % 8 + (kTall ? high : low)) * row_size + (kTall ? low : high));
  } else {
    const T *upper = corner + lane % 4 * row_size + lane / 4, *lower = upper + 4 * row_size;
    return narrow<T>(kTall ? std::array{upper[0], upper[8], lower[0], lower[8]}
                           : std::array{upper[0], lower[0], upper[8], lower[8]});
  }
}

// Warp w sums the w-th 16 columns of `a`. A product with ones is exact in 16 bits, but not in TF32.
template <class T>
class ColumnSums {
 public:
  __device__ ColumnSums(const Job& job, const Tile& tile)
      : first_(warp() * kFragmentSide),
        is_wanted_(job.sums_columns && tile.left == 0 && first_ < tile.height) {}

  __device__ void add(const T* stage, const Tile& tile) {
    if (!is_wanted_) return;
    float of_stage[4] = {};
#pragma unroll 4
    for (int row = 0; row < tile.stage_rows; row += kStepRows<T>) {
      const auto columns = load_fragment<true>(stage + row * tile.row_size + first_, tile.row_size);
      if constexpr (sizeof(T) == 2) {
        const uint32_t ones = narrow<T>(std::array{1.f, 1.f}).words[0];
        mma<T>(of_stage, columns.words, ones, ones);
      } else {
        for (int i = 0; i < 4; ++i) of_stage[i % 2 * 2] += columns.get(i);
      }
    }
    sums_[0] += of_stage[0], sums_[1] += of_stage[2];
  }

  __device__ void store(float* partials, const Tile& tile) const {
    for (int i = 0; i < 2 && is_wanted_; ++i) {
      const int column = first_ + 8 * i + lane_index() / 4;
      const float sum = sizeof(T) == 2 ? sums_[i] : ThreadGroup(4).sum(sums_[i]);
      if (lane_index() % 4 == 0 && column < tile.height) partials[column] = sum;
    }
  }

 private:
  int first_;
  bool is_wanted_;
  float sums_[2] = {};
};

// A warp's sums, as an MMA's accumulators. Exact float32 forms the same ones by FMAs.
template <class T, bool kTensorCores>
class ProductSums {
 public:
  __device__ explicit ProductSums(const Tile& tile) {
    const int warps_of_slice = ceil_div(tile.height, kWarpHeight) * tile.warps_across;
    const int own = warp() % warps_of_slice;
    slice_ = warp() / warps_of_slice, slices_ = kWarps / warps_of_slice;
    top_ = own / tile.warps_across * kWarpHeight, left_ = own % tile.warps_across * kWarpWidth;
  }

  __device__ void add(const T* stage, const Tile& tile) {
    if (slice_ >= slices_ || tile.width == 0) return;
    const auto add_of_height = [&]<int kHigh>() {
      tile.width - left_ > kFragmentSide ? add_steps<kHigh, 2>(stage, tile)
                                         : add_steps<kHigh, 1>(stage, tile);
    };
    const int fragments = ceil_div(tile.height - top_, kFragmentSide);
    if (fragments > 2) return add_of_height.template operator()<4>();
    fragments > 1 ? add_of_height.template operator()<2>() : add_of_height.template operator()<1>();
  }

  // The whole block calls this. The slices meet where the stages were.
  __device__ void store(float* partials, int stride, const Tile& tile) const {
    float* room = reinterpret_cast<float*>(dynamic_shared());
    const int row_size = tile.warps_across * kWarpWidth + kPadding;
    const int slice_size = round_up(tile.height, kWarpHeight) * row_size;
    float* own =
        room + slice_ * slice_size + (top_ + lane_index() / 4) * row_size + left_ + lane_index() % 4 * 2;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kWarpHeight / 8; ++i) {
      for (int j = 0; j < kWarpWidth / 8 && slice_ < slices_; ++j)
        store_values(own + 8 * (i * row_size + j), std::array{at(i, 2 * j), at(i, 2 * j + 1)});
    }
    __syncthreads();
    const int column = threadIdx.x % (tile.warps_across * kWarpWidth / 4) * 4;
    const int down = kThreads / (tile.warps_across * kWarpWidth / 4);
    const int y = threadIdx.x / (tile.warps_across * kWarpWidth / 4);
    if (y >= down || column >= tile.width) return;
#pragma unroll 4
    for (int row = y; row < tile.height; row += down) {
      std::array<float, 4> total{};
#pragma unroll 1
      for (int slice = 0; slice < slices_; ++slice) {
        const auto values = load_values<4>(room + slice * slice_size + row * row_size + column);
        for (int i = 0; i < 4; ++i) total[i] += values[i];
      }
      store_values(partials + row * stride + column, total);
    }
  }

 private:
  // The lane's sum in its i-th row and j-th column.
  __device__ float& at(int i, int j) const { return sums_[i / 2][j / 2][i % 2 * 2 + j % 2]; }

  // For a warp that has this many fragments of `a` and of `b`.
  template <int kHigh, int kWide>
  __device__ void add_steps(const T* stage, const Tile& tile) {
#pragma unroll 1
    for (int row = slice_ * kStepRows<T>; row < tile.stage_rows; row += slices_ * kStepRows<T>) {
      const T *a = stage + row * tile.row_size + top_,
              *b = stage + row * tile.row_size + tile.b_in_row() + left_;
      if constexpr (kTensorCores) {
        Pack<T, kPackWidth<T>> of_a[kHigh], of_b[kWide];
        for (int j = 0; j < kWide; ++j)
          of_b[j] = as_mma_operand(load_fragment<false>(b + j * kFragmentSide, tile.row_size));
        for (int i = 0; i < kHigh; ++i)
          of_a[i] = as_mma_operand(load_fragment<true>(a + i * kFragmentSide, tile.row_size));
#pragma unroll
        for (int i = 0; i < kHigh; ++i) {
          for (int j = 0; j < 2 * kWide; ++j)
            mma<T>(sums_[i][j], of_a[i].words, of_b[j / 2].words[j % 2 * 2],
                   of_b[j / 2].words[j % 2 * 2 + 1]);
        }
      } else {
#pragma unroll 2
        for (int k = 0; k < kStepRows<T>; ++k, a += tile.row_size, b += tile.row_size) {
          std::array<float, 2> of_b[2 * kWide];
          for (int j = 0; j < 2 * kWide; ++j) of_b[j] = load_values<2>(b + 8 * j + lane_index() % 4 * 2);
#pragma unroll
          for (int i = 0; i < 2 * kHigh; ++i) {
            const float of_a = a[8 * i + lane_index() / 4];
            for (int j = 0; j < 4 * kWide; ++j) at(i, j) += of_a * of_b[j / 2][j % 2];
          }
        }
      }
    }
  }

  int slice_, slices_, top_, left_;
  mutable float sums_[kWarpHeight / kFragmentSide][kWarpWidth / 8][4] = {};
};

template <class T, bool kTensorCores>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    tall_products(PADDLE_OPS_GRID_CONSTANT Jobs all, int part_rows) {
  if constexpr (kHasAsyncCopy) {
    const auto [job, block] = all.of_this_block();
    const int part = int(block) / job.tiles();
    const Tile tile(job, int(block) % job.tiles(), sizeof(T));
    Copier<T> copier(job, tile, part * part_rows);
    ProductSums<T, kTensorCores> products(tile);
    ColumnSums<T> columns(job, tile);
    const PinnedShared ring(dynamic_shared());
    const auto after = [](int stage) {
      return stage == kSharedBytes - kStageBytes ? 0 : stage + kStageBytes;
    };
    await_previous_kernel();

    // The first rounds only fill the ring.
    const int rows = min(part_rows, int(job.a.rows) - part * part_rows),
              ahead = (kStages - 1) * tile.stage_rows;
#pragma unroll 1
    for (int row = -ahead, filled = 0; row < rows; row += tile.stage_rows, filled = after(filled)) {
      await_copies<kStages - 2>();
      __syncthreads();
      if (row + ahead < rows) copier.fetch(ring.at<T>(filled), tile, rows - row - ahead);
      commit_copies();
      if (row < 0) continue;
      products.add(ring.at<T>(after(filled)), tile);
      columns.add(ring.at<T>(after(filled)), tile);
    }

    float* partials = job.partials + part * job.partial_size();
    columns.store(partials + job.a.columns * job.b.columns + tile.top, tile);
    products.store(partials + tile.top * job.b.columns + tile.left, job.b.columns, tile);
  }
}

Job job_of(const RowProduct& product) {
  Job job{product.a, product.b, nullptr, product.column_sums != nullptr};
  if (!product.result) job.b.columns = 0;
  return job;
}

int64_t count_tiles(std::span<const RowProduct> products) {
  int64_t tiles = 0;
  for (const RowProduct& product : products) tiles += job_of(product).tiles();
  return tiles;
}

}  // namespace

bool suits_tall_products(const DeviceLimits& device, DType dtype, std::span<const RowProduct> products) {
  // cuBLAS is as fast at 24 tiles, where arithmetic starts to set the time, and at 1,024 rows.
  constexpr int kMostTiles = 16, kFewestRows = 1024;
  const bool in_packs = std::ranges::all_of(products, [&](const RowProduct& each) {
    return each.a.rows >= kFewestRows && each.a.rows < 1 << 30 && each.a.moves_in_packs(dtype) &&
           (!each.result || each.b.moves_in_packs(dtype));
  });
  const bool has_kernel = device.capability >= kMmaCapability && device.shared_per_block >= kSharedBytes &&
                          dtype != DType::Float64;
  return has_kernel && in_packs && count_tiles(products) <= kMostTiles;
}

void run_tall_products(Context& context, DType dtype, bool allow_tf32, std::span<const RowProduct> products) {
  if (products.empty()) return;
  constexpr int64_t kFewestPartRows = 128;  // with half, the fold of 4,096 rows takes 3 us longer
  const int64_t rows = products[0].a.rows;
  const int64_t most_parts =
      std::max<int64_t>(1, kBlocksPerSm * context.device.sm_count / count_tiles(products));
  // A thread adds a part's rows in turn. With four times as many, exact float32 had five times torch's error.
  const int64_t most_part_rows = dtype == DType::Float32 && !allow_tf32 ? 8 * kFewestPartRows : INT32_MAX;
  const int64_t part_rows = std::clamp(ceil_div(rows, most_parts), kFewestPartRows, most_part_rows),
                parts = ceil_div(rows, part_rows);

  const ScratchScope scope(context);
  int64_t row_size = 0;
  for (const RowProduct& product : products) row_size += job_of(product).partial_size();
  float* partials = static_cast<float*>(context.scratch(parts * row_size * sizeof(float)));
  Jobs all;
  std::vector<FoldJob> folds;
  for (const RowProduct& product : products) {
    Job job = job_of(product);
    job.partials = std::exchange(partials, partials + parts * job.partial_size());
    all.add(job, parts * job.tiles());
    const int64_t size = job.a.columns * job.b.columns;
    folds.push_back({{job.partials, parts, job.partial_size()}, size, product.result});
    folds.push_back({{job.partials + size, parts, job.partial_size()}, job.a.columns, product.column_sums});
  }
  with_float_type(dtype, [&]<class T>() {
    if constexpr (sizeof(T) < 8) {
      const auto kernel = allow_tf32 ? tall_products<T, true> : tall_products<T, sizeof(T) == 2>;
      launch(context, "tall_products", kernel,
             {.grid = all.grid(), .block = kThreads, .shared_bytes = kSharedBytes}, all, part_rows);
    }
  });
  fold(context, dtype, folds);
}

}  // namespace paddle_ops
