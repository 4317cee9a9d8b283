#include "binding/common/core.h"

#include <c10/util/Exception.h>
#include <dlfcn.h>

namespace paddle_ops::binding {
namespace {

const Kernels* loaded_kernels = nullptr;
const Planners* loaded_planners = nullptr;

}  // namespace

void load_core(const std::string& path) {
  void* core = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  TORCH_CHECK(core, dlerror());
  const auto* version = static_cast<const int*>(dlsym(core, "paddle_ops_api_version"));
  TORCH_CHECK(version && *version == kApiVersion, path, " does not have version ", kApiVersion,
              " of the core's interface");
  loaded_planners = static_cast<const Planners*>(dlsym(core, "paddle_ops_planners"));
  loaded_kernels = static_cast<const Kernels*>(dlsym(core, "paddle_ops_kernels"));
}

const Kernels& kernels() {
  TORCH_CHECK(loaded_kernels,
              "paddle_ops was installed without its kernels: reinstall it beside a CUDA build of torch, with "
              "`pip install --force-reinstall --no-deps .` in its source folder.");
  return *loaded_kernels;
}

const Planners& planners() {
  TORCH_CHECK(loaded_planners, "paddle_ops was built for CUDA, so its planners need a CUDA build of torch.");
  return *loaded_planners;
}

}  // namespace paddle_ops::binding
