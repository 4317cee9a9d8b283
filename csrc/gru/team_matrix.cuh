// The recurrent weights, spread over the registers of a team of blocks.
//
// Every thread has two roles. As an owner it computes the gates of kWidth units of one sequence, and sends
// its values to each block of the team. As part of a Product it multiplies what the block received. A block
// barrier separates the product from the owners' reading of its partial sums; the exchange is the other
// synchronisation: a block barrier, the cluster's mailboxes, or a counter in L2.
#pragma once

#include "gru/products.cuh"

namespace paddle_ops::gru {

// A cooperative team's part of the scratch memory, zeroed before the launch: a counter on a line of its own,
// then two copies of the operand vectors.
constexpr int kCounterBytes = 128;
constexpr int64_t exchange_bytes(const Plan& plan) { return kCounterBytes + 2 * round_up(plan.partials_at, kCounterBytes); }

template <class T, class Product, int kWords, int kUnitsPerThread, bool kBackward>
class TeamMatrix {
 public:
  static constexpr int kWidth = kUnitsPerThread, kMaxThreads = max_team_threads(kWords);
  static constexpr int kStages = ring_stages(false, kWidth, kBackward);
  using Units = std::array<float, kWidth>;

  __device__ TeamMatrix(const Plan& plan, int hidden, char* exchange)
      : plan_(plan), product_(plan), hidden_(hidden), exchange_(exchange + blockIdx.x / plan.blocks * exchange_bytes(plan)) {
    column_ = threadIdx.x / (plan.units / kWidth);
    unit_in_block_ = threadIdx.x % (plan.units / kWidth) * kWidth;
    unit_ = blockIdx.x % plan.blocks * plan.units + unit_in_block_;

    // Nobody sends the padding past H, which meets zero weights and must be finite.
    for (int at = threadIdx.x * kPackBytes; at < plan.partials_at; at += blockDim.x * kPackBytes) {
      *reinterpret_cast<uint4*>(dynamic_shared() + at) = {};
    }
    if (plan.strategy != Strategy::Cluster) {
      __syncthreads();
      return;
    }
    if (threadIdx.x < 2) mailbox(threadIdx.x).open();
    cluster_sync();
  }

  __device__ int column() const { return column_; }
  __device__ int unit() const { return unit_; }

  __device__ void load(const Layer& layer, const T* weight) { product_.load(layer, weight, unit_ - unit_in_block_); }

  // Work between `send` and `receive` hides behind the exchange.
  template <size_t kVectors>
  __device__ void send(const std::array<Units, kVectors>& vectors) {
    using Operand = decltype(Product::to_operand(vectors[0]));
    constexpr int kElementBytes = sizeof(Operand) / kWidth;
    const int vector_bytes = plan_.columns * plan_.operand_stride, at = column_ * plan_.operand_stride + unit_ * kElementBytes;
    const auto store_to = [&](char* buffer) {
      if (!is_owner()) return;
      for (int v = 0; v < kVectors; ++v) {
        *reinterpret_cast<Operand*>(buffer + at + v * vector_bytes) = Product::to_operand(vectors[v]);
      }
    };

    if (plan_.strategy == Strategy::Cluster) {
      Mailbox& box = mailbox(exchanges_ % 2);
      if (is_owner()) {
        Operand operands[kVectors];
        for (int v = 0; v < kVectors; ++v) operands[v] = Product::to_operand(vectors[v]);
#pragma unroll 4
        for (int rank = 0; rank < plan_.blocks; ++rank) {
          for (int v = 0; v < kVectors; ++v) box.send(rank, received() + at + v * vector_bytes, operands[v]);
        }
      }
      if (threadIdx.x == blockDim.x - 1) box.expect(kVectors * plan_.columns * hidden_ * kElementBytes);
    } else if (plan_.strategy == Strategy::Block) {
      store_to(dynamic_shared());
    } else {
      store_to(in_l2());
      __syncthreads();
      if (threadIdx.x == blockDim.x - 1) count_arrival(counter());
    }
  }

  // The products of the gates from kFirst with what was last sent. Meaningful in owners only.
  template <int kFirst, int kCount>
  __device__ std::array<Units, kBackward ? 1 : kCount> receive() {
    constexpr int kSums = kBackward ? 1 : kCount;
    if (plan_.strategy == Strategy::Cluster) {
      mailbox(exchanges_ % 2).receive(exchanges_ / 2);
    } else {
      if (plan_.strategy == Strategy::Grid) fetch_from_l2(kBackward ? kCount : 1);
      __syncthreads();
    }
    product_.template multiply<kFirst, kCount, kBackward>(plan_, received());
    ++exchanges_;
    __syncthreads();

    std::array<Units, kSums> sums{};
    if (!is_owner()) return sums;
#pragma unroll(kWidth == 1 ? 8 : 2)
    for (int slice = 0; slice < plan_.slices; ++slice) {
      for (int g = 0; g < kSums; ++g) {
        sums[g] = sums[g] + load_values<kWidth>(partial_sums(plan_, kSums, slice, g, column_, unit_in_block_));
      }
    }
    return sums;
  }

 private:
  __device__ static Mailbox& mailbox(int which) {
    __shared__ Mailbox mailboxes[2];
    return mailboxes[which];
  }

  __device__ bool is_owner() const { return column_ < plan_.columns && unit_ < hidden_; }

  // Another block can be one exchange ahead and no more, so whatever it writes to has two copies.
  __device__ char* received() const {
    return dynamic_shared() + (plan_.strategy == Strategy::Cluster ? exchanges_ % 2 * (plan_.partials_at / 2) : 0);
  }
  __device__ char* in_l2() const {
    return exchange_ + kCounterBytes + exchanges_ % 2 * round_up(plan_.partials_at, kCounterBytes);
  }
  __device__ unsigned* counter() const { return reinterpret_cast<unsigned*>(exchange_); }

  __device__ void fetch_from_l2(int vectors) {
    if (threadIdx.x == blockDim.x - 1) await_count(counter(), (exchanges_ + 1) * plan_.blocks);
    __syncthreads();
    const int bytes = vectors * plan_.columns * plan_.operand_stride;
    for (int at = threadIdx.x * kPackBytes; at < bytes; at += blockDim.x * kPackBytes) {
      copy_async<kPackBytes>(dynamic_shared() + at, in_l2() + at);
    }
    commit_copies();
    await_copies<0>();
  }

  const Plan& plan_;
  Product product_;
  int hidden_;
  char* exchange_;
  int column_, unit_in_block_, unit_;
  unsigned exchanges_ = 0;
};

}  // namespace paddle_ops::gru
