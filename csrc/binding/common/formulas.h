// The way from C++ to the plain-torch formulas in paddle_ops/_ops/.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace paddle_ops::binding {

// The namespace that holds them. Python sets it on import.
inline py::handle formulas;

template <class Result, class... Arguments>
Result call_formula(const char* name, const Arguments&... arguments) {
  const py::gil_scoped_acquire gil;
  return formulas.attr(name)(arguments...).template cast<Result>();
}

}  // namespace paddle_ops::binding
