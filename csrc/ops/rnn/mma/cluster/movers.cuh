// The mover warps, which fill and drain the ring. Only they know of types, packing, the direction and the
// other layers of a stack.
//
// A thread takes the same four of every 32 units of a row. A lone warp runs an instruction every few cycles,
// so finding the row's addresses must be shared by many copies.
#pragma once

#include "ops/rnn/mma/cluster/projection.cuh"

namespace paddle_ops::rnn {

template <class Cell, MmaShape kShape, class T>
class Mover {
 public:
  __device__ explicit Mover(const Team<kShape>& team)
      : team_(team),
        params_(team.params),
        ring_(team.plan.mma),
        first_row_(dynamic_shared() + kShape.ring_at()),
        owner_(team.owner(threadIdx.x / kRowMovers & ring_.ring_columns - 1, 0)),
        source_(source_of(team, owner_.direction)),
        projection_(team, source_.size),
        kept_(kShape.projects() ? team.pipeline.kept[team.stage] : nullptr) {
    owner_.unit += unit();
    units_left_ = pin(params_.layer.hidden - owner_.unit);
  }

  __device__ void run() const {
    team_.meet();
    if (source_.rows) projection_.fetch_weights(source_.weight, params_.layer.hidden, team_.first_unit());
    const int chunks = ceil_div(owner_.tile_steps, ring_.chunk_steps());
#pragma unroll 1
    for (int chunk = 0; chunk <= chunks; ++chunk) {
      if (chunk < chunks) fill(chunk);
      team_.meet();
      if (chunk > 0) drain(chunk - 1);
    }
    await_copies<0>();  // the weights, if no step needed them
  }

 private:
  static constexpr int kWidth = 4, kUnits = kShape.kernel.units, kPieceUnits = kWidth * kRowMovers;

  // The rows to project, if any.
  struct Source {
    const T *rows, *weight;
    int size, stride;  // rows that lack their padding have the smaller stride
  };

  __device__ static Source source_of(const Team<kShape>& team, int direction) {
    const Layer& layer = team.params.layer;
    if constexpr (!kShape.projects()) {
      return {};
    } else if constexpr (kShape.backward) {
      if (team.stage == 0) return {};
      const BackwardRecurrence& above = team.pipeline.stages[team.stage - 1];
      return {static_cast<const T*>(above.grad_gates),
              static_cast<const T*>(above.layer.parameters[0].weight_ih), kShape.cell.gates * layer.hidden,
              kShape.cell.slots * layer.hidden};
    } else {
      if (team.params.input_projection) return {};
      return {static_cast<const T*>(layer.input),
              static_cast<const T*>(layer.parameters[direction].weight_ih), int(layer.input_size),
              int(layer.input_width())};
    }
  }

  // The thread's first.
  __device__ static int unit() { return threadIdx.x % kRowMovers * kWidth; }

  struct Row {
    char* first;

    __device__ float* at(int value, int unit) const {
      return reinterpret_cast<float*>(first) + value * kUnits + unit;
    }
    __device__ uint8_t* mask(int unit) const {
      return reinterpret_cast<uint8_t*>(first) + kShape.mask_in_row() + unit;
    }
  };

  __device__ Row ring_row(unsigned chunk, int index) const {
    return {first_row_.at<char>((chunk % 2 * ring_.chunk_rows + index) * kShape.ring_row_bytes())};
  }

  // Calls `body(step, index, row)` for this thread's rows of a chunk.
  template <class Body>
  __device__ void for_rows(int chunk, Body body) const {
    for_own_rows(ring_.chunk_rows, [&](int index) {
      const int position = chunk * ring_.chunk_rows + index >> exact_log2(ring_.ring_columns);
      body(kShape.backward ? owner_.tile_steps - 1 - position : position, index, ring_row(chunk, index));
    });
  }

  // Calls `body(offset, exists)` for this thread's pieces of a row. The offset counts from its first unit.
  template <class Body>
  __device__ void for_pieces(Body body) const {
#pragma unroll
    for (int offset = 0; offset < kUnits; offset += kPieceUnits) body(offset, offset < units_left_);
  }

  __device__ int row_of(int step) const { return owner_.row(step, params_.layer.sequences.step_starts); }

  template <size_t kCount>
  __device__ std::array<float, kCount> dropped(std::array<float, kCount> values, const uint8_t* mask) const {
    const Pack<uint8_t, kCount> kept = load_pack<kCount>(mask);
    for (int i = 0; i < kCount; ++i) values[i] *= kept.get(i) ? team_.pipeline.kept_scale : 0;
    return values;
  }

  __device__ void fill(int chunk) const {
    const bool has_inputs = kShape.backward || !source_.rows;
    for_rows(chunk, [&](int step, int, Row row) {
      if (unit() == 0) fetch_reset(params_, owner_, step, row.first + kShape.flag_in_row());
      if (has_inputs) fetch_inputs(step, row);
      if (!kept_) return;
      const bool* mask = owner_.in_row<const bool>(kept_, params_.layer, row_of(step), 1);
      for_pieces([&](int offset, bool exists) {
        copy_async<kWidth>(row.mask(unit() + offset), mask + offset, exists & owner_.has(step));
      });
    });
    if (source_.rows) fetch_sources(chunk);
    commit_copies();
    await_copies<0>();
    if (sizeof(T) < sizeof(float) && has_inputs) widen_inputs(chunk);
    if (source_.rows) project(chunk);
  }

  __device__ void fetch_inputs(int step, Row row) const {
    for_inputs<Cell, T>(params_, owner_, step, params_.layer.sequences.step_starts,
                        [&](int value, const T* source, bool wanted) {
                          const int padding = value < kOutputValue<Cell> ? 0 : params_.layer.output_padding;
                          for_pieces([&](int offset, bool) {
                            copy_elements_async<kWidth>(row.at(value, unit() + offset), source + offset,
                                                        wanted ? units_left_ - padding - offset : 0,
                                                        padding % kWidth == 0);
                          });
                        });
  }

  __device__ void fetch_sources(int chunk) const {
    if (team_.stage > 0) {
      await_count(team_.counters() - kCountersPerTeam + threadIdx.x % kWarpSize % team_.plan.blocks,
                  kMoverWarps * (chunk + 1));
      __syncwarp();
    }
    for_rows(chunk, [&](int step, int index, Row) {
      projection_.fetch(index, source_.rows + int64_t(row_of(step)) * source_.stride,
                        owner_.has(step) ? min(source_.size, source_.stride) : 0);
    });
  }

  __device__ void widen_inputs(int chunk) const {
    constexpr int kInputs = kShape.backward ? kShape.ring_values() : kShape.cell.inputs();
    for_rows(chunk, [&](int, int, Row row) {
      for_pieces([&](int offset, bool) {
        const auto at = [&](int value) { return row.at(value, unit() + offset); };
        const auto inputs = array_of<0, kInputs>(
            [&](int value) { return load_pack<kWidth>(reinterpret_cast<T*>(at(value))); });
        for (int value = 0; value < kInputs; ++value) store_values(at(value), widen(inputs[value]));
      });
    });
  }

  __device__ void project(int chunk) const {
    projection_.multiply(ring_.chunk_rows, [&](int index, int sum, int unit, std::array<float, 2> pair) {
      const Row row = ring_row(chunk, index);
      if (kShape.backward && kept_) pair = dropped(pair, row.mask(unit));
      store_values(row.at(kShape.backward ? kGradOutputValue<Cell> : sum, unit), pair);
    });
  }

  __device__ void drain(int chunk) const {
    for_rows(chunk, [&](int step, int, Row row) {
      const auto store = [&](T* destination, int padding, auto values_at) {
        for_pieces([&](int offset, bool) {
          const int count = owner_.has(step) ? units_left_ - padding - offset : 0;
          const auto values = values_at(unit() + offset);
          if (padding % kWidth == 0) return store_values_if(count > 0, destination + offset, values);
          for (int i = 0; i < kWidth; ++i)
            store_values_if(i < count, destination + offset + i, std::array{values[i]});
        });
      };
      for_results<Cell, T>(params_, owner_, row_of(step), [&](int value, T* destination) {
        const bool is_output = !kShape.backward && value == kOutputValue<Cell>;
        store(destination, is_output ? params_.layer.output_padding : 0,
              [&](int unit) { return load_values<kWidth>(row.at(value, unit)); });
      });
      if (kShape.backward || !kept_) return;
      // The backward pass will drop the output as it was stored.
      store(owner_.in_row<T>(team_.pipeline.dropped, params_.layer, row_of(step), 1), 0, [&](int unit) {
        return dropped(widen(narrow<T>(load_values<kWidth>(row.at(kOutputValue<Cell>, unit)))),
                       row.mask(unit));
      });
    });
    if (team_.stage + 1 == team_.plan.layers) return;
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) count_arrival(team_.counters() + team_.rank);
  }

  const Team<kShape>& team_;
  const typename Team<kShape>::Recurrence& params_;
  const MmaPlan& ring_;
  PinnedShared first_row_;
  Owner owner_;
  Source source_;
  Projection<kShape, T> projection_;
  const bool* kept_;  // the dropout on this layer's output, or null
  int units_left_;    // from the thread's first to H
};

}  // namespace paddle_ops::rnn
