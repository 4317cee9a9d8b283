// paddle_ops._C: the operators' entry from eager Python, which is faster than torch.ops, and the debug state.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "torch/debug.h"
#include "torch/ops.h"
#include "torch/override.h"

// Lets an operator take a list of tensors, as torch's own caster lets it take a list of sizes.
template <>
struct pybind11::detail::type_caster<at::TensorList> {
  PYBIND11_TYPE_CASTER(at::TensorList, const_name("list[torch.Tensor]"));

  bool load(handle source, bool convert) {
    if (!tensors.load(source, convert)) return false;
    value = static_cast<std::vector<at::Tensor>&>(tensors);
    return true;
  }

  make_caster<std::vector<at::Tensor>> tensors;
};

namespace paddle_ops {

void bind_plans(py::module_ plans);

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  const auto bind = [&](const char* name, auto* function) {
    module.def(name, torch::wrap_pybind_function_no_gil(*function));
  };
  bind("cast", ops::cast);
  bind("softmax", ops::softmax);
  bind("log_softmax", ops::log_softmax);
  bind("layer_norm", ops::layer_norm);
  bind("layer_norm_forward", ops::layer_norm_forward);
  bind("layer_norm_grad", ops::layer_norm_grad);
  bind("linear", ops::linear);
  bind("fc", ops::fc);
  bind("gru", ops::gru);
  bind("dynamic_gru", ops::dynamic_gru);
  bind("_gru_layer", ops::gru_layer);
  bind("_gru_cell", ops::gru_cell);
  module.def("begin_override", ops::begin_override);
  module.def("end_override", ops::end_override);

  py::class_<LaunchShape>(module, "LaunchShape")
      .def_readonly("grid", &LaunchShape::grid)
      .def_readonly("block", &LaunchShape::block)
      .def_readonly("cluster", &LaunchShape::cluster)
      .def_readonly("shared_bytes", &LaunchShape::shared_bytes)
      .def_readonly("cooperative", &LaunchShape::cooperative);
  py::class_<debug::Launch>(module, "Launch")
      .def_readonly("kernel", &debug::Launch::kernel)
      .def_readonly("shape", &debug::Launch::shape);
  module.def("start_recording", debug::start_recording);
  module.def("stop_recording", debug::stop_recording);
  module.def("exchange_capability_limit", [](int limit) { return debug::capability_limit.exchange(limit); });
  module.def("exchange_plan_rank", [](int rank) { return debug::plan_rank.exchange(rank); });
  bind_plans(module.def_submodule("plans"));
}

}  // namespace paddle_ops
