// fc with few rows or few columns, where reading the other, tall operand once is the whole cost.
//
// The tall operand goes straight to registers, in either layout: a lane loads a square of it, one pack each
// way. Tensor cores multiply that by the slim operand in 16 bits, and FMAs in float32. The warps of a block
// split K, and add up across one barrier; SplitSums adds the blocks of a cluster. Any alignment, and any size
// from two packs of K. Each 16 rows of the slim operand read the tall one again.
//
// The gated form's tall operand has the rows of its two weights in turn.
#include "device/mma.cuh"
#include "ops/fc/kernels.h"
#include "ops/fc/split_sums.cuh"
#include "runtime/launch.cuh"

namespace paddle_ops::fc {
namespace {

constexpr int kThreads = kSkinnyWarps * kWarpSize;

// Both are [count, K], with sizes and strides that the plan keeps within 32 bits.
struct Operands {
  MatrixView tall, slim;
  bool slim_in_packs;
};

// A warp is eight quads of four lanes, as the MMA has them. For FMAs the lanes are dealt out so that those
// two apart have the same number in their quads, which halves the time of a 16-byte read of shared memory.
template <class T>
__device__ int quad() {
  return sizeof(T) == 2 ? threadIdx.x % kWarpSize / 4 : threadIdx.x % kWarpSize / 8 * 2 + threadIdx.x / 2 % 2;
}

template <class T>
__device__ int lane_in_quad() {
  return sizeof(T) == 2 ? threadIdx.x % 4 : threadIdx.x / 4 % 2 * 2 + threadIdx.x % 2;
}

template <class T>
using Square = std::array<Pack<T, kPackWidth<T>>, kPackWidth<T>>;

template <class T>
__device__ const T* after_rows(const T* first, int rows, const MatrixView& matrix) {
  return first + int64_t(rows) * int(matrix.stride);
}

// `count` elements, `stride` apart, and then zeros. Inlined, it would cost the usual path its registers.
template <class T, int kWidth = kPackWidth<T>>
__device__ __noinline__ Pack<T, kWidth> gather(const T* first, int stride, int count) {
  T elements[kWidth] = {};
#pragma unroll
  for (int e = 0; e < kWidth; ++e) {
    if (e < count) elements[e] = first[int64_t(e) * stride];
  }
  Pack<T, kWidth> pack{};
  for (int e = 0; e < kWidth; ++e) pack.set(e, elements[e]);
  return pack;
}

// A lane's squares of the tall operand. Rows past its end repeat earlier ones or padding, and are not stored.
template <class T, bool kDepthMajor, bool kAligned, class Params>
class TallLoader {
 public:
  static constexpr int kWidth = kPackWidth<T>;

  __device__ TallLoader(const Params& params, const MatrixView& tall, int first_row)
      : params_(params), tall_(tall), first_row_(first_row) {}

  // Which of the warp's rows the i-th pack of a square is.
  __device__ static int row(int i) { return kDepthMajor ? 8 * i + quad<T>() : kWidth * quad<T>() + i; }

  // Whole packs may reach past a row's end, so the steps that end after this take `load_last`.
  __device__ int loadable_depth() const {
    return tall_.columns - (!kAligned ? 2 * kWidth : !kDepthMajor && tall_.rows % kWidth != 0);
  }

  __device__ void prefetch(int k) const {
    for (int i = 0; i < kWidth; ++i) prefetch_to_l2(address(k, i));
  }

  // Only issues the loads: using a value here would wait for it.
  __device__ Square<T> load(int k) const {
    Square<T> loaded;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) loaded[i] = load_one(address(k, i));
    return loaded;
  }

  // What `load` gave, as packs along K.
  __device__ static Square<T> along_depth(const Square<T>& loaded) {
    Square<T> turned = loaded;
#pragma unroll
    for (int i = 0; i < kWidth * !kDepthMajor; ++i) {
      for (int word = 0; word < 4; ++word) {
        if constexpr (sizeof(T) == 4) {
          turned[i].words[word] = loaded[word].words[i];
        } else {
          turned[i].words[word] = __byte_perm(loaded[2 * word].words[i / 2],
                                              loaded[2 * word + 1].words[i / 2], i % 2 ? 0x7632 : 0x5410);
        }
      }
    }
    return turned;
  }

  // A square along K, with zeros past the end of K. Only packs at the very end of the matrix go by elements.
  __device__ Square<T> load_last(int k) const {
    const T* data = matrix();
    const int depth = tall_.columns, stored_rows = kDepthMajor ? tall_.rows >> kIsGated<Params> : depth;
    const T* end = after_rows(data, stored_rows - 1, tall_) + (kDepthMajor ? depth : tall_.rows);
    const auto wanted = [&](int i) {
      return first_row_ + row(kDepthMajor ? i : 0) < tall_.rows && k + (kDepthMajor ? 0 : i) < depth;
    };
    const auto whole = [&](int i) { return wanted(i) && address(k, i) + 2 * kWidth <= end; };
    Square<T> square;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) square[i] = load_one(whole(i) ? address(k, i) : data);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (wanted(i) && !whole(i))
        square[i] = gather<T>(address(k, i), 1, min(end - address(k, i), int64_t(kWidth)));
    }
    square = along_depth(square);
    Pack<T, kWidth> mask{};
    for (int e = 0; e < kWidth; ++e) mask.set(e, bit_cast<T>(Bits<sizeof(T)>(k + e < depth ? -1 : 0)));
    for (auto& pack : square) {
      for (int word = 0; word < 4; ++word) pack.words[word] &= mask.words[word];
    }
    return square;
  }

 private:
  __device__ static Pack<T, kWidth> load_one(const T* first) {
    return kAligned ? load_pack<kWidth>(first) : load_unaligned_pack<kWidth>(first);
  }

  // A lane's rows are all even or all odd, so in the gated form it reads just one of the weights.
  __device__ const T* matrix() const {
    static_assert(kDepthMajor || !kIsGated<Params>);
    if constexpr (kIsGated<Params>)
      return static_cast<const T*>(row(0) % 2 ? params_.up_weight.data : tall_.data);
    return static_cast<const T*>(tall_.data);
  }

  __device__ const T* address(int k, int i) const {
    const T* data = matrix();
    const int last = tall_.rows - 1;
    if (kDepthMajor) return after_rows(data + k, min(first_row_ + row(i), last) >> kIsGated<Params>, tall_);
    return after_rows(data + min(first_row_ + row(0), last & -kWidth), k + i, tall_);
  }

  const Params& params_;
  const MatrixView& tall_;
  int first_row_;
};

// A lane holds the pack of the slim operand's row `8 * tile + quad<T>()` that matches its square.
template <class T, int kTiles>
using SlimPacks = std::array<Pack<T, kPackWidth<T>>, kTiles>;

template <class T, int kTiles>
class MmaSums {
 public:
  __device__ void add(const Square<T>& tall, const SlimPacks<T, kTiles>& slim, int) {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      for (int tile = 0; tile < kTiles; ++tile)
        mma_packs(sums_[pair][tile], tall[2 * pair], tall[2 * pair + 1], slim[tile]);
    }
  }

  // Calls `write(slim row, pack of the square, sum)` in one lane for each of the warp's sums.
  template <class Write>
  __device__ void for_each(int slim_rows, Write write) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      for (int j = 0; j < 2 * kTiles; ++j) {
        const int row = j / 2 * 8 + 2 * lane_in_quad<T>() + j % 2;
        if (row < slim_rows) write(row, i, sums_[i / 2][j / 2][i % 2 * 2 + j % 2]);
      }
    }
  }

 private:
  float sums_[4][kTiles][4] = {};
};

// Every lane needs every slim row, so those pass through shared memory.
template <int kTiles>
class FmaSums {
 public:
  __device__ void add(const Square<float>& tall, const SlimPacks<float, kTiles>& slim, int slim_rows) {
    __shared__ Pack<float, 4> staged[kSkinnyWarps][8 * kTiles][4];
    auto& rows = staged[threadIdx.x / kWarpSize];
    __syncwarp();
    for (int tile = 0; tile < kTiles; ++tile)
      rows[8 * tile + quad<float>()][lane_in_quad<float>()] = slim[tile];
    __syncwarp();
#pragma unroll
    for (int row = 0; row < 8 * kTiles; ++row) {
      if ((row == 1 || row % 4 == 0) && row >= slim_rows) break;
      const auto values = load_values<4>(reinterpret_cast<const float*>(&rows[row][lane_in_quad<float>()]));
      for (int e = 0; e < 4; ++e) {
        for (int i = 0; i < 4; ++i) sums_[row][i] += tall[i].get(e) * values[e];
      }
    }
  }

  template <class Write>
  __device__ void for_each(int slim_rows, Write write) const {
    const bool upper = lane_in_quad<float>() & 2, odd = lane_in_quad<float>() & 1;
    // Keeps one of two sums, and adds the partner's share of it.
    const auto trade = [](bool second, float a, float b, int distance) {
      return (second ? b : a) + __shfl_xor_sync(kAllLanes, second ? a : b, distance);
    };
#pragma unroll
    for (int row = 0; row < 8 * kTiles; ++row) {
      if (row >= slim_rows) break;
      const float* sums = sums_[row];
      write(row, lane_in_quad<float>(),
            trade(odd, trade(upper, sums[0], sums[2], 4), trade(upper, sums[1], sums[3], 4), 1));
    }
  }

 private:
  float sums_[8 * kTiles][4] = {};
};

template <class T, int kTiles, bool kDepthMajor, bool kAligned, class Params = ForwardParams>
__global__ void __launch_bounds__(kThreads, 2)
    skinny(PADDLE_OPS_GRID_CONSTANT Params params, PADDLE_OPS_GRID_CONSTANT Operands operands,
           PADDLE_OPS_GRID_CONSTANT Plan plan) {
  constexpr int kWidth = kPackWidth<T>, kStepDepth = skinny_step_depth(kWidth), kInFlight = 8 / kWidth;
  const auto& [tall, slim, slim_in_packs] = operands;
  const auto [row_tile, column_tile, split] = BlockPlace(plan);
  const int first_slim = row_tile * plan.tile_rows, first_tall = column_tile * plan.tile_columns;
  const int slim_rows = min(plan.tile_rows, int(slim.rows) - first_slim);
  const int warp = threadIdx.x / kWarpSize, deep = warp & (plan.depth_warps - 1);
  const int warp_offset = (warp >> exact_log2(plan.depth_warps)) * skinny_warp_columns(kWidth);
  const TallLoader<T, kDepthMajor, kAligned, Params> loader(params, tall, first_tall + warp_offset);
  SplitSums<T, Params> split_sums(
      params, plan,
      {first_slim, first_tall, slim_rows, min(plan.tile_columns, int(tall.rows) - first_tall),
       plan.strategy == Strategy::FewColumns});

  const int stride = plan.depth_warps * kStepDepth, own = lane_in_quad<T>() * kWidth;
  const int end = first_tall + warp_offset < tall.rows
                      ? min(int(tall.columns), (split + 1) * plan.steps * kStepDepth)
                      : 0;
  const auto can_load = [last = min(end, loader.loadable_depth()) - kStepDepth](int k) { return k <= last; };
  int k = (split * plan.steps + deep) * kStepDepth;
#pragma unroll 1
  for (int ahead = k; plan.prefetches && ahead < end; ahead += stride)
    loader.prefetch(min(ahead + own, int(tall.columns) - kWidth));
  await_previous_kernel();

  split_sums.load_bias();
  std::conditional_t<sizeof(T) == 2, MmaSums<T, kTiles>, FmaSums<kTiles>> sums;
  const auto load_slim = [&](int k, bool in_packs) {
    SlimPacks<T, kTiles> packs;
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const int row = first_slim + min(8 * i + quad<T>(), slim_rows - 1);
      const T* first = static_cast<const T*>(slim.data);
      packs[i] = in_packs          ? load_pack<kWidth>(after_rows(first + k, row, slim))
                 : slim.transposed ? gather(after_rows(first + row, k, slim), slim.stride, slim.columns - k)
                                   : gather(after_rows(first + k, row, slim), 1, slim.columns - k);
    }
    return packs;
  };
  const auto take_steps = [&]<int kSteps>(bool in_packs) {
#pragma unroll 1
    for (; can_load(k + (kSteps - 1) * stride); k += kSteps * stride) {
      Square<T> squares[kSteps];
      SlimPacks<T, kTiles> packs[kSteps];
      for (int i = 0; i < kSteps; ++i) packs[i] = load_slim(k + i * stride + own, in_packs);
      for (int i = 0; i < kSteps; ++i) squares[i] = loader.load(k + i * stride + own);
#pragma unroll
      for (int i = 0; i < kSteps; ++i) sums.add(loader.along_depth(squares[i]), packs[i], slim_rows);
    }
  };
  if constexpr (kAligned) {
    if (slim_in_packs) take_steps.template operator()<kInFlight>(true);
  }
  take_steps.template operator()<1>(slim_in_packs);
#pragma unroll 1
  for (; k < end; k += stride) {
    const auto packs = load_slim(k + own, false);
    sums.add(loader.load_last(k + own), packs, slim_rows);
  }

  float* staged = reinterpret_cast<float*>(dynamic_shared());
  const int row_stride = sums_stride(plan.tile_columns), warp_stride = slim_rows * row_stride;
  sums.for_each(slim_rows, [&](int row, int i, float sum) {
    staged[deep * warp_stride + row * row_stride + warp_offset + loader.row(i)] = sum;
  });
  __syncthreads();
  split_sums.finish(staged, plan.depth_warps, dynamic_shared() + plan.inbox_at);
}

Operands operands_of(const MatrixView& tall, const MatrixView& slim, DType dtype) {
  const bool slim_along_depth = !slim.transposed || slim.stride == 1;
  return {tall, slim,
          slim_along_depth && (slim.rows == 1 ? is_aligned(slim.data) : slim.starts_on_packs(dtype))};
}

// Calls `body.operator()<T, kTiles>()`. No plan is skinny in float64.
template <class Body>
void with_type_and_tiles(DType dtype, const Plan& plan, Body body) {
  with_float_type(dtype, [&]<class T>() {
    if constexpr (sizeof(T) <= 4)
      with_constant<1, 2>(plan.tile_rows / kSkinnyTileRows,
                          [&]<int kTiles>() { body.template operator()<T, kTiles>(); });
  });
}

}  // namespace

void run_skinny(Context& context, const ForwardParams& params, const Plan& plan) {
  const Problem& problem = params.problem;
  const bool few_rows = plan.strategy == Strategy::FewRows;
  const Operands operands = few_rows ? operands_of(problem.weight.t(), problem.input, problem.dtype)
                                     : operands_of(problem.input, problem.weight.t(), problem.dtype);
  with_type_and_tiles(problem.dtype, plan, [&]<class T, int kTiles>() {
    with_constant<false, true>(!operands.tall.transposed, [&]<bool kDepthMajor>() {
      with_constant<false, true>(operands.tall.starts_on_packs(problem.dtype), [&]<bool kAligned>() {
        launch(context, few_rows ? "fc_few_rows" : "fc_few_columns", skinny<T, kTiles, kDepthMajor, kAligned>,
               plan.shape, params, operands, plan);
      });
    });
  });
}

void run_gated_skinny(Context& context, const GatedParams& params, const Plan& plan) {
  Operands operands = operands_of(params.problem.weight.t(), params.problem.input, params.problem.dtype);
  operands.tall.rows *= 2;
  with_type_and_tiles(params.problem.dtype, plan, [&]<class T, int kTiles>() {
    launch(context, "fc_gated_few_rows", skinny<T, kTiles, true, true, GatedParams>, plan.shape, params,
           operands, plan);
  });
}

}  // namespace paddle_ops::fc
