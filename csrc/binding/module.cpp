// paddle_ops._C: the operators' entry from eager Python, which is faster than torch.ops, and the debug state.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "binding/core.h"
#include "binding/debug.h"
#include "binding/dispatch.h"
#include "binding/override.h"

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

namespace {

[[noreturn]] void refuse_argument(const char* op, size_t index, py::handle given) {
  const c10::Argument& argument = binding::find_operator(op).schema().arguments()[index];
  throw py::type_error(c10::str(op, ": ", argument.name(), " must be of type ", argument.real_type()->str(),
                                ", but is of type ", Py_TYPE(given.ptr())->tp_name));
}

// Converts the arguments itself, because pybind11 would not say which one has the wrong type.
template <class Result, class... Parameters>
void bind_operator(py::module_& module, const char* name, Result (*function)(Parameters...)) {
  module.def(name, [name, call = torch::wrap_pybind_function_no_gil(*function)](const py::args& given) {
    const auto convert_and_call = [&](auto&&... casters) {
      size_t index = 0;
      ((casters.load(given[index], /*convert=*/true) ? void(++index)
                                                     : refuse_argument(name, index, given[index])),
       ...);
      return call(py::detail::cast_op<Parameters>(std::move(casters))...);
    };
    return convert_and_call(py::detail::make_caster<Parameters>()...);
  });
}

// For modules, whose alternative is Python. Whatever is not a tensor is left to the operator's checks. It
// comes on top of each call, so it does without pybind11's 0.2 us.
PyObject* suits_kernels(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  return PyBool_FromLong(std::all_of(arguments, arguments + count, [](PyObject* argument) {
    return !THPVariable_Check(argument) || binding::suits_float_kernels(THPVariable_Unpack(argument));
  }));
  END_HANDLE_TH_ERRORS
}

PyMethodDef plain_functions[] = {
    {"suits_kernels", reinterpret_cast<PyCFunction>(suits_kernels), METH_FASTCALL}, {}};

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  const auto bind = [&](const char* name, auto* function) { bind_operator(module, name, function); };
  bind("cast", binding::cast);
  bind("softmax", binding::softmax);
  bind("log_softmax", binding::log_softmax);
  bind("layer_norm", binding::layer_norm);
  bind("layer_norm_forward", binding::layer_norm_forward);
  bind("layer_norm_grad", binding::layer_norm_grad);
  bind("linear", binding::linear);
  bind("fc", binding::fc);
  bind("gru", binding::gru);
  bind("dynamic_gru", binding::dynamic_gru);
  bind("_gru_layer", binding::gru_layer);
  bind("_gru_cell", binding::gru_cell);
  if (PyModule_AddFunctions(module.ptr(), plain_functions) < 0) throw py::error_already_set();
  module.def("load_core", binding::load_core);
  module.def("may_be_recomputed", binding::may_be_recomputed);
  module.def("begin_override", binding::begin_override);
  module.def("end_override", binding::end_override);

  py::class_<LaunchShape>(module, "LaunchShape")
      .def_readonly("grid", &LaunchShape::grid)
      .def_readonly("block", &LaunchShape::block)
      .def_readonly("cluster", &LaunchShape::cluster)
      .def_readonly("shared_bytes", &LaunchShape::shared_bytes)
      .def_readonly("cooperative", &LaunchShape::cooperative);
  py::class_<debug::Launch>(module, "Launch")
      .def_readonly("kernel", &debug::Launch::kernel)
      .def_readonly("shape", &debug::Launch::shape)
      .def_readonly("symbol", &debug::Launch::symbol)
      .def_readonly("static_shared_bytes", &debug::Launch::static_shared_bytes);
  module.def("take_guards", debug::take_guards);
  module.def("start_recording", debug::start_recording);
  module.def("stop_recording", debug::stop_recording);
  const auto bind_setting = [&]<class Value>(const char* name, std::atomic<Value>& setting) {
    module.def(name, [&setting](Value value) { return setting.exchange(value); });
  };
  bind_setting("exchange_capability_limit", debug::capability_limit);
  bind_setting("exchange_sm_limit", debug::sm_limit);
  bind_setting("exchange_shared_limit", debug::shared_limit);
  bind_setting("exchange_bandwidth_per_sm", debug::bandwidth_per_sm);
  bind_setting("exchange_plan_rank", debug::plan_rank);
  bind_setting("exchange_poisons", debug::poisons);
  bind_setting("exchange_skips_gemms", debug::skips_gemms);
  bind_plans(module.def_submodule("plans"));
}

}  // namespace paddle_ops
