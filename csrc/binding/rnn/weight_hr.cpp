// An LSTM with `proj_size`, on the kernels of the plain one.
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/stack.h>

#include "binding/common/operators.h"
#include "binding/rnn/call.h"

namespace paddle_ops::binding {

// With h = W_hr m, the recurrent product U h is (U W_hr) m. So a plain LSTM whose output is m runs the
// recurrence, and one GEMM projects all its steps.
//
// An initial h need not be W_hr times anything. It starts in P extra units, which the gates read through U
// and which zero weights clear in the first step.
RnnResults run_lstm_with_weight_hr(const RnnCall& call) {
  const auto guard = internals::without_autocast();  // which has been applied
  const RnnOptions& options = call.options;
  const c10::SymInt hidden = call.units(), extra = present(call.hx) ? call.hidden() : 0;
  const auto with_extra_units = [&](const Tensor& of_gates) {
    if (!present(call.hx)) return of_gates;
    c10::SymDimVector padding(2 * of_gates.dim(), 0);
    padding.back() = extra;
    return at::constant_pad_nd_symint(of_gates.unflatten(0, {options.gates(), -1}), padding).flatten(0, 1);
  };

  // These weights are used more than once. Autograd adds up a parameter's gradients on the stream of its
  // first user, which may be another thread's, and the sum is then freed to that stream while the caller's
  // still reads it. An alias has them added up on this call's stream.
  variable_list parameters, projections;
  for (int d = 0; d < options.directions; ++d) {
    const rnn::Parameters<Tensor> own = options.parameters_of(call.parameters, d);
    const Tensor recurrent = own.weight_hh.view_as(own.weight_hh),
                 &weight_hr = options.weight_hr_of(call.parameters, d);
    Tensor weight_hh = recurrent.matmul(projections.emplace_back(weight_hr.view_as(weight_hr)));
    if (present(call.hx)) weight_hh = at::cat({weight_hh, recurrent}, 1);
    for (const Tensor& parameter : {own.weight_ih, weight_hh, own.bias_ih, own.bias_hh}) {
      if (parameter.defined()) parameters.push_back(with_extra_units(parameter));
    }
  }
  RnnCall plain = call;
  plain.parameters = parameters, plain.options.has_weight_hr = false;
  if (present(call.hx)) {
    plain.hx = at::constant_pad_nd_symint(*call.hx, {hidden, 0});
    plain.cx = at::constant_pad_nd_symint(*call.cx, {0, extra});
  }
  const RnnResults results = run_rnn_kernels(plain);

  variable_list outputs, states;
  for (int d = 0; d < options.directions; ++d) {
    outputs.push_back(
        at::linear(results.output.narrow_symint(-1, (hidden + extra) * d, hidden), projections[d]));
    const Tensor last = results.h_n.select(0, d);
    states.push_back(at::linear(last.narrow_symint(1, 0, hidden), projections[d].type_as(last)));
    // A sequence of no steps still has its initial h in the extra units.
    if (present(call.hx)) states.back() = states.back() + last.narrow_symint(1, hidden, extra);
  }
  return {(outputs.size() == 1 ? outputs[0] : at::cat(outputs, -1)).contiguous(), at::stack(states),
          results.c_n.narrow_symint(2, 0, hidden).clone(at::MemoryFormat::Contiguous)};
}

}  // namespace paddle_ops::binding
