// From a layer to the Cell that its options name.
#pragma once

#include <string>

#include "ops/rnn/cells/cell.cuh"
#include "ops/rnn/cells/gru.cuh"
#include "ops/rnn/cells/lstm.cuh"
#include "ops/rnn/cells/plain.cuh"
#include "runtime/dispatch.cuh"

namespace paddle_ops::rnn {

// Calls `body.operator()<Cell>()` with the Cell that the options name.
template <class Body>
void with_cell(const CellOptions& options, Body&& body) {
  const auto run = [&]<class Cell>(Cell) {
    static_assert(is_supported(Cell::shape()));
    body.template operator()<Cell>();
  };
  if (options.kind == CellKind::Lstm) return run(Lstm());
  if (options.kind == CellKind::Plain) return run(Plain());
  options.reset_after ? run(Gru<true>()) : run(Gru<false>());
}

// For `explain`, such as "lstm_stepwise".
inline std::string kernel_name(const Layer& layer, const char* strategy) {
  constexpr const char* kCells[] = {"gru_", "lstm_", "rnn_", "scan_"};
  return std::string(kCells[int(layer.cell.kind)]) + strategy;
}

// Calls `body.operator()<T, Cell>()` with the layer's.
template <class Body>
void with_type_and_cell(const Layer& layer, Body&& body) {
  with_float_type(layer.dtype, [&]<class T>() {
    with_cell(layer.cell, [&]<class Cell>() { body.template operator()<T, Cell>(); });
  });
}

}  // namespace paddle_ops::rnn
