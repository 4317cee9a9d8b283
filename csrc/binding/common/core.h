// The core, which the package loads right after the binding.
#pragma once

#include "api/core.h"

namespace paddle_ops::binding {

void load_core(const std::string& path);

// Each table throws, saying what to do, if this installation lacks it.
const Kernels& kernels();
const Planners& planners();

}  // namespace paddle_ops::binding
