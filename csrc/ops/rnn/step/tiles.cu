// One step of many sequences, for any sizes, type and card. A block owns a tile of sequences by units, with
// all gates. It multiplies the state and then the input, through a ring of stages in shared memory with
// a barrier a stage. Rows there are swizzled: their packs' numbers are XORed with their own. The warps' sums
// then meet in that memory, and `finish_tile` applies the cell.
#include "device/mma.cuh"
#include "ops/rnn/step/finish.cuh"

namespace paddle_ops::rnn {
namespace {

constexpr int kStages = StepTile::kStages;

// One gate's sums in a warp, as [16 sequences][8 units] results of `mma`.
template <class T>
using WarpSums = Accumulator<T>[2][2][4];

template <class T, class Cell, bool kTensorCores, StepTile kTile>
class TileProduct {
 public:
  static constexpr int kGates = Cell::shape().gates, kJoint = Cell::shape().joint_gates;

  WarpSums<T> sums[kGates] = {};

  __device__ TileProduct()
      : slots_(dynamic_shared() + copied_row() * kRowBytes +
               (threadIdx.x % kRowPacks ^ copied_row() % 8) * kPackBytes),
        vectors_(dynamic_shared() + (warp_down() * 32 + lane_row(false)) * kRowBytes),
        weights_(dynamic_shared() + (kTile.sequences() + warp_across() * 16 + lane_row(true)) * kRowBytes),
        vector_swizzle_(pin(swizzle(false))),
        weight_swizzle_(pin(swizzle(true))) {}

  // The lane's sums are of this sequence and every eighth after it, and of this unit, the next, and the two 8
  // further on. Without tensor cores, either operand is shared with the lane one or two away, which halves
  // the time of a 16-byte read.
  __device__ static int own_sequence() {
    return kTensorCores ? threadIdx.x % kWarpSize / 4 : threadIdx.x / 2 % 8;
  }
  __device__ static int own_unit() {
    return 2 * (kTensorCores ? threadIdx.x % 4 : threadIdx.x % 2 + threadIdx.x / 16 % 2 * 2);
  }

  __device__ static int warp_down() { return threadIdx.x / kWarpSize % kTile.warps_down; }
  __device__ static int warp_across() {
    return threadIdx.x / kWarpSize / kTile.warps_down % kTile.warps_across;
  }
  __device__ static int warp_deep() {
    return threadIdx.x / kWarpSize / kTile.warps_down / kTile.warps_across;
  }

  // Adds the product of the tile's rows of vectors[batch, depth] and of weight[G H, depth], for the joint
  // gates, the others, or all. The vectors lie `stride` apart, and are zeros if null. Rows past the last keep
  // what the stage held.
  __device__ void add(const Layer& layer, const T* vectors, int64_t stride, int64_t first_sequence,
                      const T* weight, int first_unit, int64_t depth, bool to_joint, bool to_others) {
    const int own = threadIdx.x % kRowPacks * kWidth;
    const T* sources[kCopies];
    unsigned present = 0;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int row = i * kRowsAtOnce + copied_row(), in_weight = row - kTile.sequences(),
                unit = first_unit + in_weight % kTile.units();
      const bool is_vector = i * kRowsAtOnce < kTile.sequences();
      const bool exists = is_vector ? first_sequence + row < layer.sequences.batch : unit < layer.hidden;
      const int64_t index =
          is_vector ? first_sequence + row : gates_of<Cell>(layer).offset(in_weight / kTile.units()) + unit;
      const bool is_read = exists && (vectors || !is_vector);
      sources[i] = (is_vector && vectors ? vectors : weight) +
                   (is_read ? index * (is_vector ? stride : depth) : 0) + own;
      present |= exists << i;
    }

    int filling = 0;
#pragma unroll 1
    for (int64_t k = 0; k < depth + (kStages - 1) * kDepth; k += kDepth) {
      await_copies<kStages - 2>();
      __syncthreads();
      if (k < depth)
        copy(sources, present, !vectors, k, min(depth - k, int64_t(2 * kDepth)) - own, depth % kWidth == 0,
             filling);
      commit_copies();
      filling = filling == (kStages - 1) * kStageBytes ? 0 : filling + kStageBytes;
      if (k < (kStages - 1) * kDepth) continue;
      if (to_joint) multiply<0, kJoint>(filling);
      if constexpr (kJoint < kGates) {
        if (to_others) multiply<kJoint, kGates - kJoint>(filling);
      }
    }
    __syncthreads();
  }

 private:
  static constexpr int kWidth = kPackWidth<T>, kRowBytes = kTile.row_bytes();
  static constexpr int kRowPacks = kRowBytes / kPackBytes, kDepth = kRowPacks * kWidth;
  static constexpr int kRowsAtOnce = kTile.threads() / kRowPacks;
  static constexpr int kStageRows = kTile.stage_rows(Cell::shape()), kStageBytes = kStageRows * kRowBytes;
  static constexpr int kCopies = kStageRows / kRowsAtOnce;  // by each thread, to fill a stage
  static_assert(kRowPacks % 8 == 0 && kRowsAtOnce % 8 == 0, "the swizzle repeats every 8 packs and 8 rows");
  static_assert(kTile.sequences() % kRowsAtOnce == 0 && kStageRows % kRowsAtOnce == 0,
                "a copy is of vectors or of weights, never of both");
  static_assert(kCopies <= 32, "`present` has a bit for each");

  __device__ static int copied_row() { return threadIdx.x / kRowPacks; }

  // The lane's first row among 16 of either operand.
  __device__ static int lane_row(bool of_weight) {
    const int lane = threadIdx.x % kWarpSize;
    if (!kTensorCores) return of_weight ? own_unit() : own_sequence();
    return of_weight ? lane / 16 * 8 + lane % 8 : lane % 16;
  }

  // What the bytes of the warp's part of that row are XORed with.
  __device__ static int swizzle(bool of_weight) {
    const int pack = kTensorCores ? threadIdx.x / (of_weight ? 8 : 16) % 2 : 0;
    return (pack ^ lane_row(of_weight) % 8) * kPackBytes ^ warp_deep() * kTile.warp_bytes;
  }

  // A pack of each source, of which `count` elements exist.
  __device__ void copy(const T* const (&sources)[kCopies], unsigned present, bool zeroes_vectors, int64_t k,
                       int count, bool aligned, int stage) const {
    const auto slot = [&](int i) { return slots_.at<T>(stage + i * kRowsAtOnce * kRowBytes); };
    const auto is_zero = [&](int i) { return zeroes_vectors && i * kRowsAtOnce < kTile.sequences(); };
    if (aligned) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        if (present >> i & 1) copy_async<kPackBytes>(slot(i), sources[i] + k, count > 0 && !is_zero(i));
      }
    } else if (count >= 2 * kWidth) {
      Pack<T, kWidth> packs[kCopies];
#pragma unroll
      for (int i = 0; i < kCopies; ++i) packs[i] = load_unaligned_pack<kWidth>(sources[i] + k);
      for (int i = 0; i < kCopies; ++i) store_pack(slot(i), is_zero(i) ? Pack<T, kWidth>{} : packs[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kCopies; ++i)
        store_pack(slot(i), load_elements<kWidth>(sources[i] + k, is_zero(i) ? 0 : count));
    }
  }

  template <int kFirst, int kCount>
  __device__ void multiply(int stage) {
    const auto vector_at = [&](int row, int byte) {
      return vectors_.at<T>(stage + row * kRowBytes + (byte ^ vector_swizzle_));
    };
    const auto weight_at = [&](int gate, int row, int byte) {
      return weights_.at<T>(stage + (gate * kTile.units() + row) * kRowBytes +
                            (byte ^ row % 8 * kPackBytes ^ weight_swizzle_));
    };
    if constexpr (kTensorCores) {
#pragma unroll
      for (int byte = 0; byte < kTile.warp_bytes; byte += 2 * kPackBytes) {
        const Pack<T, kWidth> vectors[] = {load_fragments(vector_at(0, byte)),
                                           load_fragments(vector_at(16, byte))};
#pragma unroll
        for (int gate = kFirst; gate < kFirst + kCount; ++gate) {
          const auto weights = load_fragments(weight_at(gate, 0, byte));
          for (int i = 0; i < 4; ++i)
            mma<T>(sums[gate][i / 2][i % 2], vectors[i / 2].words, weights.words[i % 2 * 2],
                   weights.words[i % 2 * 2 + 1]);
        }
      }
    } else {
#pragma unroll 2
      for (int byte = 0; byte < kTile.warp_bytes; byte += kPackBytes) {
        Values<T, kWidth> vectors[4];
        for (int row = 0; row < 4; ++row) vectors[row] = load_values<kWidth>(vector_at(8 * row, byte));
#pragma unroll
        for (int i = 0; i < kCount * 4; ++i) {
          const int gate = kFirst + i / 4, n = i / 2 % 2, odd = i % 2;
          const auto weights = load_values<kWidth>(weight_at(gate, 8 * n + odd, byte));
          for (int e = 0; e < kWidth; ++e) {
            for (int row = 0; row < 4; ++row)
              sums[gate][row / 2][n][row % 2 * 2 + odd] += vectors[row][e] * weights[e];
          }
        }
      }
    }
  }

  PinnedShared slots_, vectors_, weights_;
  int vector_swizzle_, weight_swizzle_;
};

template <class T, class Cell, bool kTensorCores, bool kLarge>
__global__ void __launch_bounds__(step_tile(kLarge).threads(), sizeof(T) == 8 ? 1
                                                               : kLarge       ? 2
                                                                              : 3)
    tiled_step(PADDLE_OPS_GRID_CONSTANT StepParams step) {
  using Real = Accumulator<T>;
  constexpr CellShape kShape = Cell::shape();
  constexpr StepTile kTile = step_tile(kLarge);
  constexpr int kStride = sums_stride(kTile.units());
  const Layer& layer = step.layer;
  const unsigned across = ceil_div(step.padded_hidden, kTile.units());
  const int first_unit = blockIdx.x % across * kTile.units(),
            direction = blockIdx.x / across % layer.directions;
  const int64_t first_sequence = int64_t(blockIdx.x / across / layer.directions) * kTile.sequences();
  const Parameters<const void*>& parameters = layer.parameters[direction];
  TileProduct<T, Cell, kTensorCores, kTile> product;
  const int first_row = product.warp_down() * 32 + product.own_sequence();
  await_previous_kernel();

  // One loop over the terms keeps one copy of the product's code.
  enum Term { kOperand, kState, kInput };
  constexpr bool kAllDirect = kShape.exchanges() == 1;
  const bool has_operand = !kAllDirect && step.pass == Pass::Results;
  constexpr int kApart =
      kShape.sums() - kShape.gates;  // gates whose product with the state is a sum of its own
  WarpSums<T> recurrent[std::max(kApart, 1)] = {};
#pragma unroll 1
  for (int term = has_operand ? kOperand : kState; term <= kInput; ++term) {
    const T* states = static_cast<const T*>(term == kState ? layer.initial_operand : step.operands);
    if (states) states += state_offset(layer, direction, 0, 0);
    product.add(layer, term == kInput ? static_cast<const T*>(layer.input) : states,
                term == kInput ? layer.input_stride() : layer.hidden, first_sequence,
                static_cast<const T*>(term == kInput ? parameters.weight_ih : parameters.weight_hh),
                first_unit, term == kInput ? layer.input_size : layer.hidden, kAllDirect || term != kOperand,
                kAllDirect || (has_operand && term != kState));
    if (term != kState) continue;
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const bool was_reset = StepFlags(step, first_sequence + first_row + 8 * row).reset;
      for (int i = 0; i < kShape.gates * 4; ++i) {
        Real& sum = product.sums[i / 4][row / 2][i / 2 % 2][row % 2 * 2 + i % 2];
        sum = was_reset ? 0 : sum;
      }
    }
    if constexpr (kApart > 0) {
      memcpy(recurrent, product.sums[kShape.joint_gates], sizeof(recurrent));
      memset(product.sums[kShape.joint_gates], 0, sizeof(recurrent));
    }
  }

  Real* tile = reinterpret_cast<Real*>(dynamic_shared());
  Real* own = tile + (product.warp_deep() * kShape.sums() * kTile.sequences() + first_row) * kStride +
              product.warp_across() * 16 + product.own_unit();
#pragma unroll
  for (int sum = 0; sum < kShape.sums(); ++sum) {
    const WarpSums<T>& sums = sum < kShape.gates ? product.sums[sum] : recurrent[sum - kShape.gates];
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      for (int n = 0; n < 2; ++n) {
        const Real* pair = sums[row / 2][n] + row % 2 * 2;
        store_values(own + (sum * kTile.sequences() + 8 * row) * kStride + 8 * n,
                     std::array{pair[0], pair[1]});
      }
    }
  }
  __syncthreads();
  finish_tile<T, Cell, 1, kTile.sequences(), kTile.units(), kTile.warps_deep, kTile.threads()>(
      step, tile, direction, first_sequence, first_unit);
}

}  // namespace

void run_tiled_step(Context& context, const ForwardParams& params, bool large) {
  const Layer& layer = params.layer;
  const bool tensor_cores = uses_tensor_cores(layer.dtype, layer.allow_tf32, context.device);
  for_each_pass(context, params, [&](const StepParams& step) {
    with_type_and_cell(layer, [&]<class T, class Cell>() {
      with_constant<(sizeof(T) == 2), (sizeof(T) <= 4)>(tensor_cores, [&]<bool kTensorCores>() {
        with_constant<false, kTensorCores>(large, [&]<bool kLarge>() {
          constexpr StepTile kTile = step_tile(kLarge);
          const int64_t tiles = ceil_div(layer.sequences.batch, kTile.sequences()) *
                                ceil_div(step.padded_hidden, kTile.units());
          launch(context, kernel_name(layer, "tiled_step").c_str(), tiled_step<T, Cell, kTensorCores, kLarge>,
                 {.grid = tiles * layer.directions,
                  .block = kTile.threads(),
                  .shared_bytes = kTile.shared_bytes(Cell::shape(), layer.dtype)},
                 step);
        });
      });
    });
  });
}

}  // namespace paddle_ops::rnn
