#include "binding/common/operators.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/autograd.h>

namespace paddle_ops::binding {

c10::OperatorHandle find_operator(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(("paddle_ops::" + name).c_str(), "");
}

variable_list differentiate(const variable_list& inputs, const variable_list& grad_outputs,
                            const std::function<variable_list(const variable_list&)>& formula) {
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode enable(true);
  const auto is_variable = [](const Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); };

  // Aliases keep each gradient partial, even where one input was computed from another.
  variable_list aliases = inputs, variables;
  for (Tensor& alias : aliases) {
    if (is_variable(alias)) variables.push_back(alias = alias.alias());
  }
  const variable_list outputs = formula(aliases);
  variable_list roots, seeds;
  for (size_t i = 0; i < std::min(outputs.size(), grad_outputs.size()); ++i) {
    if (!is_variable(outputs[i]) || !grad_outputs[i].defined()) continue;
    roots.push_back(outputs[i]);
    seeds.push_back(grad_outputs[i]);
  }

  variable_list grads(inputs.size());
  if (roots.empty()) return grads;
  variable_list found;
  try {
    found = torch::autograd::grad(roots, variables, seeds, create_graph, create_graph, /*allow_unused=*/true);
  } catch (python_error& error) {
    // The inner pass leaves its error set on autograd's thread too, where it would fail the next hook.
    error.persist();
    const pybind11::gil_scoped_acquire gil;
    PyErr_Clear();
    throw;
  }
  for (size_t i = 0, next = 0; i < inputs.size(); ++i) {
    if (is_variable(inputs[i])) grads[i] = found[next++];
  }
  return grads;
}

}  // namespace paddle_ops::binding
