// The owner warps, which apply the Cell, and read and write the layer's arrays.
#pragma once

#include "ops/rnn/common/input_ring.cuh"
#include "ops/rnn/mma/grid/products.cuh"
#include "ops/rnn/mma/steps.cuh"

namespace paddle_ops::rnn {

// One unit of one sequence in each of its group's tiles. What differs between the tiles waits in shared
// memory.
template <class Cell, MmaGridShape kShape, class T>
class TileOwner {
 public:
  using Units = std::array<float, 1>;
  using Recurrence = std::conditional_t<kShape.backward, BackwardRecurrence, ForwardRecurrence>;

  __device__ TileOwner(const Recurrence& params, const GridTeam<kShape>& team, int group)
      : params_(params),
        team_(team),
        group_(group),
        groups_(team.plan.owner_groups),
        first_(in_tile(0)),
        steps_(__shfl_sync(kAllLanes, first_.tile_steps, 0)),
        turns_(dynamic_shared() + kShape.turns_at(groups_) + thread() * sizeof(int)),
        ring_(dynamic_shared() + kShape.ring_at(groups_), group * kOwnerThreads + thread()),
        sender_(team.room, team.rank, team.owner_blocks()),
        partials_(sum_index()),
        gate_sums_(team.room, team.rank, sum_index()) {}

  __device__ void run()
    requires(!kShape.backward)
  {
    const Layer& layer = params_.layer;
    Slots<Cell, Units> biases{};
    if (first_.unit < layer.hidden) biases = load_biases<Cell, T, 1>(layer, first_.direction, first_.unit);
    begin(layer.initial_states);
    for_tiles([&](int tile) {
      if (starts_anew(layer, recall(tile))) keep(tile, {});
      send({0, tile}, states_of(tile)[0]);
    });
    for_turns([&](Turn turn, const Owner& owner, States<Cell, Units> states) {
      ForwardStep<Cell, Units, kShape.split == Split::None> step(
          biases, [&](int value) { return ring_.read(value); });
      const bool is_live = owner.has(turn.position), is_reset = ring_.flag();
      const auto addends = step.addends();
      partials_.turn_to(group_);
      team_.meet(group_);
      step.finish(CellOptions::torchs(), array_of<0, kShape.cell.gates>([&](int gate) {
                    return partials_.template sum<1>(gate) + addends[gate];
                  }),
                  states);
      send({turn.position + 1, turn.tile}, zero_if(!is_live | is_reset, step.next[0]));
      keep(turn.tile, choose(is_live, zero_if(is_reset, step.next), states));
      store(owner, turn.position, step);
    });
    for_tiles([&](int tile) { end(tile, params_.final_states, states_of(tile)); });
  }

  __device__ void run()
    requires(kShape.backward)
  {
    begin(params_.grad_final_states);
    const uint32_t zero = opaque_zero();
    BiasSums<Cell> bias_sums;
    for_turns([&](Turn turn, const Owner& owner, States<Cell, Units> carried) {
      const bool is_live = owner.has(step_at(turn)), was_reset = ring_.flag();
      const auto constants = is_live
                                 ? load_constants<Cell, T, 1>(params_.layer, owner.in_states(params_.layer))
                                 : Constants<Cell, Units>{};
      BackwardStep<Cell, Units> step(CellOptions::torchs(), carried, constants,
                                     zero_if(was_reset, ring_.read(kOutputValue<Cell>)),
                                     [&](int value) { return ring_.read(value); });
      step.finish(CellOptions::torchs(),
                  receive({turn.position - 1, turn.tile + int(step.prepared_bits() & zero)}));
      send(turn, bit_cast<Vectors<kShape>>(zero_if(!is_live | was_reset, step.recurrent())));
      const Turn next = turn.next(team_.tiles, groups_);
      if constexpr (kShape.gate_blocks() > 1) gate_sums_.request({next.position - 1, next.tile});
      keep(turn.tile, choose(is_live, zero_if(was_reset, step.grads.states), carried));
      store(owner, step_at(turn), step);
      bias_sums.add(is_live, step, 0);
    });
    bias_sums.store(
        params_, first_,
        (team_.job / params_.layer.directions * groups_ + group_) * kMmaColumns + Sender::column());
    for_tiles([&](int tile) {
      States<Cell, Units> carried = states_of(tile);
      if constexpr (kShape.gate_blocks() > 1) gate_sums_.request({steps_ - 1, tile});
      carried[0] = carried[0] + receive({steps_ - 1, tile});
      end(tile, params_.grad_initial_states, carried);
    });
  }

 private:
  using Sender = rnn::Sender<kShape, T>;
  using Ring = InputRing<T, 1, kShape.ring()>;
  enum Word { kLength, kFirstRow, kRowStep, kStates };

  __device__ static int thread() { return threadIdx.x % kOwnerThreads; }
  // Which accumulator of a result is this thread's: see Partials.
  __device__ static int sum_index() {
    const int column = Sender::column(), unit = Sender::unit();
    return (column / 2 * kCoreSide + unit % kCoreSide) * 4 + unit / kCoreSide * 2 + column % 2;
  }

  __device__ int step_at(Turn turn) const {
    return kShape.backward ? steps_ - 1 - turn.position : turn.position;
  }

  __device__ Owner in_tile(int tile) const {
    return team_.owner(tile * kMmaColumns + Sender::column(), Sender::unit());
  }

  __device__ int& word(int tile, int index) const {
    return turns_.at<int>()[(tile * kShape.turn_words() + index) * kOwnerThreads];
  }

  // As `in_tile`, but faster.
  __device__ Owner recall(int tile) const {
    Owner owner = first_;
    owner.sequence += tile * kMmaColumns;
    owner.length = word(tile, kLength), owner.first_row = word(tile, kFirstRow),
    owner.row_step = word(tile, kRowStep);
    return owner;
  }

  __device__ States<Cell, Units> states_of(int tile) const {
    return array_of<0, kShape.cell.states>(
        [&](int i) { return Units{__int_as_float(word(tile, kStates + i))}; });
  }
  __device__ void keep(int tile, const States<Cell, Units>& states) const {
    for (int i = 0; i < kShape.cell.states; ++i) word(tile, kStates + i) = __float_as_int(states[i][0]);
  }

  template <class Body>
  __device__ void for_tiles(Body body) const {
#pragma unroll 1
    for (int tile = group_; tile < team_.tiles; tile += groups_) body(tile);
  }

  __device__ void begin(const StateArrays<const void*>& arrays) const {
    for_tiles([&](int tile) {
      const Owner owner = in_tile(tile);
      word(tile, kLength) = owner.length, word(tile, kFirstRow) = owner.first_row,
                 word(tile, kRowStep) = owner.row_step;
      keep(tile, owner.is_active ? owner.load_states<T, Cell, 1>(params_.layer, nullptr, arrays)
                                 : States<Cell, Units>{});
    });
  }

  __device__ void end(int tile, const StateArrays<void*>& arrays, const States<Cell, Units>& states) const {
    const Owner owner = in_tile(tile);
    if (owner.is_active) owner.store_states<T>(params_.layer, nullptr, arrays, states);
  }

  // Calls `body(turn, owner, states)` for each, with its inputs in the ring. The first rounds only fill that.
  template <class Body>
  __device__ void for_turns(Body body) {
    Turn turn{0, group_}, ahead = turn;
#pragma unroll 1
    for (int early = Ring::kStages; turn.position < steps_; ahead = ahead.next(team_.tiles, groups_)) {
      if (early > 0) {
        --early;
      } else {
        ring_.await();
        body(turn, recall(turn.tile), states_of(turn.tile));
        turn = turn.next(team_.tiles, groups_);
      }
      const Owner owner = recall(ahead.tile);
      for_inputs<Cell, T>(
          params_, owner, step_at(ahead), params_.layer.sequences.step_starts,
          [&](int value, const T* source, bool wanted) { ring_.fetch(value, source, 0, wanted); });
      ring_.fetch_flag(params_, owner, step_at(ahead));
      ring_.turn();
    }
  }

  __device__ void send(Turn turn, const Vectors<kShape>& values) const {
    sender_.send(turn, values);
    if (team_.rests & turn.position < steps_) team_.wake_products();
  }

  // What a backward turn's gradients gave through the weights. Before the first that is zero.
  __device__ Units receive(Turn turn) {
    if (turn.position < 0) return {};
    if constexpr (kShape.gate_blocks() > 1) return {gate_sums_.receive(turn)};
    partials_.turn_to(group_);
    team_.meet(group_);
    return partials_.template sum<1>(0);
  }

  template <class Step>
  __device__ void store(const Owner& owner, int at, const Step& step) const {
    for_results<Cell, T>(
        params_, owner, owner.row(at, params_.layer.sequences.step_starts),
        [&](int value, T* destination) { store_values_if(owner.has(at), destination, step.result(value)); });
  }

  const Recurrence& params_;
  const GridTeam<kShape>& team_;
  int group_, groups_;
  Owner first_;
  int steps_;
  PinnedShared turns_;
  Ring ring_;
  Sender sender_;
  Partials<kShape> partials_;
  GateSums<kShape> gate_sums_;
};

}  // namespace paddle_ops::rnn
