// What a cell thread owns: one unit of one or two sequences, and their rows of the ring.
//
// The ring holds two chunks of steps, as floats. While the cell warps work through one chunk, and overwrite
// its inputs with its results, the movers store the results of the chunk before and load the next in its
// place.
#pragma once

#include "ops/rnn/mma/cluster/team.cuh"

namespace paddle_ops::rnn {

template <MmaShape kShape>
using UnitsOf = std::array<float, kShape.kernel.width>;
template <MmaShape kShape>
using MaskOf = std::array<bool, kShape.kernel.width>;

template <class Cell, MmaShape kShape>
class Cells {
 public:
  static constexpr int kWidth = kShape.kernel.width;
  using Units = UnitsOf<kShape>;
  using Mask = MaskOf<kShape>;

  // A thread's further sequence lies kQuadLanes columns on.
  __device__ Cells(const Team<kShape>& team, int column, int unit)
      : layer_(team.params.layer),
        ring_(team.plan.mma),
        owners_(owners_of(team, column, unit)),
        first_row_(dynamic_shared() + kShape.ring_at() + (column & ring_.ring_columns - 1) * kRowBytes +
                   unit * sizeof(float)),
        flag_offset_(pin(kShape.flag_in_row() - unit * sizeof(float))),
        has_row_(kWidth > 1 || pin(column < ring_.ring_columns)) {
    // An Owner of a unit past H has no steps, but the whole team must agree on the sequences'.
    for (int e = 0; e < kWidth; ++e) {
      const int length = SequenceRows(layer_, owners_[e].direction, owners_[e].sequence).length;
      lengths_[e] =
          pin(column + e * kQuadLanes < team.plan.columns ? team.params.window.steps_of(length) : 0);
    }
  }

  __device__ int steps() const { return __shfl_sync(kAllLanes, owners_[0].tile_steps, 0); }
  __device__ Mask have(int step) const {
    return array_of<0, kWidth>([&](int e) { return step < lengths_[e]; });
  }
  __device__ Mask start_anew() const {
    return array_of<0, kWidth>([&](int e) { return starts_anew(layer_, owners_[e]); });
  }

  // Calls `step(position)` for each, in the order of the pass. That may read and write the step's rows.
  template <class Step>
  __device__ void for_steps(Step step) {
    const int count = steps(), chunk_steps = ring_.chunk_steps(), step_bytes = ring_.ring_columns * kRowBytes;
    for (int position = 0, chunk = 0;; ++chunk) {
      Team<kShape>::meet();
      if (position == count) return;
      const int end = min(count, position + chunk_steps);
      row_ = chunk % 2 * ring_.chunk_rows * kRowBytes;
#pragma unroll 1
      do {
        step(position);
        row_ += step_bytes;
      } while (++position < end);
    }
  }

  __device__ Units read(int value) const {
    return array_of<0, kWidth>([&](int e) { return *in_row<float>(value * kValueBytes, e); });
  }
  __device__ Mask flags() const {
    return array_of<0, kWidth>([&](int e) { return *in_row<int32_t>(flag_offset_, e) != 0; });
  }
  // A step's output, and its first `kSlots` results if they are `wanted`.
  template <int kSlots, class Step>
  __device__ void write(const Step& step, bool wanted = true) const {
    if constexpr (kWidth == 1) __syncwarp();  // the idle lanes have read the row that this overwrites
#pragma unroll
    for (int i = 0; i <= kSlots; ++i) {
      const int value = i < kSlots ? i : kOutputValue<Cell>;
      if (!(has_row_ & (wanted | i == kSlots))) continue;
      for (int e = 0; e < kWidth; ++e) *in_row<float>(value * kValueBytes, e) = step.result(value)[e];
    }
  }

  __device__ Slots<Cell, Units> load_biases() const {
    return load<kShape.cell.slots>([&]<class T>(const Owner& owner) {
      return rnn::load_biases<Cell, T, 1>(layer_, owner.direction, owner.unit);
    });
  }

  __device__ States<Cell, Units> load_states(void* carry, const StateArrays<const void*>& arrays) const {
    return load<kShape.cell.states>(
        [&]<class T>(const Owner& owner) { return owner.load_states<T, Cell, 1>(layer_, carry, arrays); });
  }

  __device__ Constants<Cell, Units> load_constants() const {
    return load<kShape.cell.constants>([&]<class T>(const Owner& owner) {
      return rnn::load_constants<Cell, T, 1>(layer_, owner.in_states(layer_));
    });
  }

  __device__ void store_states(void* carry, const StateArrays<void*>& arrays,
                               const States<Cell, Units>& states) const {
    with_narrow_type(layer_.dtype, [&]<class T>() {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        const auto own = array_of<0, kShape.cell.states>([&](int i) { return std::array{states[i][e]}; });
        if (owners_[e].is_active) owners_[e].template store_states<T>(layer_, carry, arrays, own);
      }
    });
  }

  __device__ void store_bias_sums(const BackwardRecurrence& params,
                                  const std::array<BiasSums<Cell>, kWidth>& sums) const {
    for (int e = 0; e < kWidth; ++e) {
      if (owners_[e].is_active) sums[e].store(params, owners_[e], owners_[e].sequence);
    }
  }

 private:
  static constexpr int kRowBytes = kShape.ring_row_bytes(), kValueBytes = kShape.kernel.units * sizeof(float);

  __device__ static std::array<Owner, kWidth> owners_of(const Team<kShape>& team, int column, int unit) {
    if constexpr (kWidth == 1) {
      return {team.owner(column, unit)};
    } else {
      return {team.owner(column, unit), team.owner(column + kQuadLanes, unit)};
    }
  }

  template <class T>
  __device__ T* in_row(int byte, int sequence) const {
    return first_row_.at<T>(row_ + byte + sequence * kQuadLanes * kRowBytes);
  }

  // `load_one.operator()<T>(owner)` gives an array of one unit's values. They are zero for a missing
  // sequence.
  template <size_t kCount, class Load>
  __device__ std::array<Units, kCount> load(Load load_one) const {
    std::array<Units, kCount> values{};
    with_narrow_type(layer_.dtype, [&]<class T>() {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        if (!owners_[e].is_active) continue;
        const auto own = load_one.template operator()<T>(owners_[e]);
        for (int i = 0; i < kCount; ++i) values[i][e] = own[i][0];
      }
    });
    return values;
  }

  const Layer& layer_;
  const MmaPlan& ring_;
  std::array<Owner, kWidth> owners_;
  std::array<int, kWidth> lengths_;
  PinnedShared first_row_;
  int flag_offset_, row_ = 0;
  bool has_row_;  // a ring of few columns has none for the idle threads, which read another's
};

}  // namespace paddle_ops::rnn
