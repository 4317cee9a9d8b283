// paddle_ops._C: the operators' entry from eager Python, which is faster than torch.ops, and the debug state.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "binding/common/context.h"
#include "binding/common/debug.h"
#include "binding/common/operators.h"
#include "binding/override/override.h"

// Lets an operator take a list of tensors, as torch's own caster lets it take a list of sizes.
template <>
struct pybind11::detail::type_caster<at::TensorList> {
  PYBIND11_TYPE_CASTER(at::TensorList, const_name("list[torch.Tensor]"));

  bool load(handle source, bool) {
    if (!PyList_Check(source.ptr())) return false;
    for (const handle item : reinterpret_borrow<list>(source)) {
      if (!THPVariable_Check(item.ptr())) return false;
      tensors.push_back(THPVariable_Unpack(item.ptr()));
    }
    value = tensors;
    return true;
  }

  c10::SmallVector<at::Tensor, 8> tensors;
};

namespace paddle_ops {

void bind_plans(py::module_ plans);

namespace {

[[noreturn]] void refuse_argument(const char* op, size_t index, PyObject* given) {
  const c10::Argument& argument = binding::find_operator(op).schema().arguments()[index];
  C10_THROW_ERROR(TypeError,
                  c10::str(op, ": ", argument.name(), " must be of type ", argument.real_type()->str(),
                           ", but is of type ", Py_TYPE(given)->tp_name));
}

// An operator as a plain Python function, with pybind11's conversions. pybind11's own dispatch would add half
// a microsecond, and would not say which argument has the wrong type.
template <auto kFunction>
struct Entry;

template <class Result, class... Parameters, Result (*kFunction)(Parameters...)>
struct Entry<kFunction> {
  static PyMethodDef named(const char* given) {
    name = given;
    return {name, reinterpret_cast<PyCFunction>(call), METH_FASTCALL};
  }

  static PyObject* call(PyObject*, PyObject* const* given, Py_ssize_t count) {
    HANDLE_TH_ERRORS
    TORCH_CHECK_TYPE(count == sizeof...(Parameters), name, " takes ", sizeof...(Parameters), " arguments");
    const py::detail::loader_life_support temporaries;
    const auto convert_and_call = [&](auto&&... casters) {
      size_t index = 0;
      ((casters.load(given[index], /*convert=*/true) ? void(++index)
                                                     : refuse_argument(name, index, given[index])),
       ...);
      const py::gil_scoped_release no_gil;
      return kFunction(py::detail::cast_op<Parameters>(std::move(casters))...);
    };
    return py::cast(convert_and_call(py::detail::make_caster<Parameters>()...)).release().ptr();
    END_HANDLE_TH_ERRORS
  }

  static inline const char* name;
};

// The routing rule, for modules that have code of their own to fall back on. Whatever is not a tensor is left
// to the operator's checks.
PyObject* suits_kernels(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  return PyBool_FromLong(std::all_of(arguments, arguments + count, [](PyObject* argument) {
    return !THPVariable_Check(argument) || binding::suits_float_kernels(THPVariable_Unpack(argument));
  }));
  END_HANDLE_TH_ERRORS
}

PyMethodDef plain_functions[] = {
    Entry<binding::cast>::named("cast"),
    Entry<binding::softmax>::named("softmax"),
    Entry<binding::log_softmax>::named("log_softmax"),
    Entry<binding::cross_entropy>::named("cross_entropy"),
    Entry<binding::float32_cross_entropy>::named("float32_cross_entropy"),
    Entry<binding::linear_cross_entropy>::named("linear_cross_entropy"),
    Entry<binding::group_norm>::named("group_norm"),
    Entry<binding::converted_sample_norm>::named("converted_sample_norm"),
    Entry<binding::in_torchs_group_layout>::named("in_torchs_group_layout"),
    Entry<binding::layer_norm>::named("layer_norm"),
    Entry<binding::rms_norm>::named("rms_norm"),
    Entry<binding::add_layer_norm>::named("add_layer_norm"),
    Entry<binding::add_rms_norm>::named("add_rms_norm"),
    Entry<binding::converted_norm>::named("converted_norm"),
    Entry<binding::layer_norm_forward>::named("layer_norm_forward"),
    Entry<binding::layer_norm_grad>::named("layer_norm_grad"),
    Entry<binding::linear>::named("linear"),
    Entry<binding::gated_linear>::named("gated_linear"),
    Entry<binding::fc>::named("fc"),
    Entry<binding::gru>::named("gru"),
    Entry<binding::dynamic_gru>::named("dynamic_gru"),
    Entry<binding::lstm>::named("lstm"),
    Entry<binding::rnn_layers>::named("_rnn_layers"),
    Entry<binding::rnn_cell>::named("_rnn_cell"),
    {"suits_kernels", reinterpret_cast<PyCFunction>(suits_kernels), METH_FASTCALL},
    {}};

// Hands the binding what only Python has. It keeps these objects for as long as the process lives.
void connect(py::object formulas, py::object stands_for_plain_tensor, py::dict process_groups) {
  binding::formulas = formulas.release();
  binding::stands_for_plain_tensor = [test = stands_for_plain_tensor.release()](const at::Tensor& tensor) {
    const py::gil_scoped_acquire gil;
    return test(tensor).cast<bool>();
  };
  // Each launch asks, without the GIL. A dict's size is one word, which is safe to read at any time.
  binding::has_process_group = [groups = process_groups.release()] {
    return PyDict_GET_SIZE(groups.ptr()) > 0;
  };
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  if (PyModule_AddFunctions(module.ptr(), plain_functions) < 0) throw py::error_already_set();
  module.def("load_core", binding::load_core);
  module.def("connect", connect);
  module.attr("activations") = binding::kActivationNames;
  module.attr("reductions") = binding::kReductionNames;
  module.attr("max_gates") = rnn::kMaxGates;
  module.attr("max_reduced_units") = rnn::kMaxReducedUnits;
  module.def("size_multiple", py::overload_cast<int>(rnn::size_multiple));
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
  bind_setting("exchange_has_cpu_kernels", debug::has_cpu_kernels);
  bind_setting("exchange_poisons", debug::poisons);
  bind_setting("exchange_skips_gemms", debug::skips_gemms);
  bind_setting("exchange_spreads_large_clusters", debug::spreads_large_clusters);
  bind_plans(module.def_submodule("plans"));
}

}  // namespace paddle_ops
