// The private operators under `scan`, which run the recurrent kernels on a generated cell, and their autograd
// function. paddle_ops/_scan/program.py makes their operands.
#include <ATen/ops/arange.h>

#include "binding/common/operators.h"
#include "binding/common/snapshot.h"
#include "binding/rnn/held_arrays.h"

namespace paddle_ops::binding {
namespace {

// The first state of every step, the final states, the other outputs, and the slots for the backward pass.
using ScanResults = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// What both operators begin with.
struct ScanCall final : rnn::CellCompiler {
  std::string_view source;
  at::IntArrayRef counts;  // the arguments of `own_shape`
  Tensor inputs;           // [T, B, inputs, H]
  Tensor weight, bias;     // [G H, H], and [G H] or undefined
  Tensor states;           // [states, B, H]
  Tensor lengths;
  bool reverse, rounds_products;

  ScanCall(std::string_view source, at::IntArrayRef counts, const Tensor& inputs, const Tensor& weight,
           const MaybeTensor& bias, const Tensor& states, const MaybeTensor& lengths, bool reverse,
           bool rounds_products)
      : source(source),
        counts(counts),
        inputs(inputs),
        weight(weight),
        bias(bias.value_or(Tensor())),
        states(states),
        lengths(lengths.value_or(Tensor())),
        reverse(reverse),
        rounds_products(rounds_products) {
    TORCH_CHECK(counts.size() == 8 && inputs.dim() == 4, "scan: the operands do not describe a cell");
  }

  rnn::CellShape cell() const {
    return rnn::own_shape(counts[0], counts[1], counts[2], counts[3], counts[4], counts[5], counts[6],
                          counts[7]);
  }

  const void* kernel(const char* header, const char* instance, bool for_sm90a) const override {
    return reinterpret_cast<const void*>(
        call_formula<uintptr_t>("scan_kernel", source, header, instance, inputs.get_device(), for_sm90a));
  }

  c10::SymDimVector slots_sizes() const {
    const int multiple = rnn::size_multiple(inputs.element_size());
    return {inputs.sym_size(0), inputs.sym_size(1), cell().slots,
            (inputs.sym_size(3) + (multiple - 1)) / multiple * multiple};
  }

  // The slots of the other outputs, as [outputs, T, B, H].
  Tensor outputs_in(const Tensor& slots) const {
    return slots.narrow(2, cell().slots - cell().outputs, cell().outputs)
        .narrow(3, 0, inputs.size(3))
        .permute({2, 0, 1, 3});
  }
};

// Describes a call to the kernels.
class ScanOperands : HeldArrays {
 public:
  explicit ScanOperands(const ScanCall& call) : HeldArrays({"scan"}, call.inputs) {
    const rnn::CellShape cell = call.cell();
    const int64_t steps = call.inputs.size(0), batch = call.inputs.size(1), hidden = call.inputs.size(3);
    layer = {.dtype = dtype_of(call.inputs),
             .allow_split = call.rounds_products || matmul_allows_tf32(),
             .cell = rnn::CellOptions::torchs(rnn::CellKind::Own),
             .cell_shape = cell,
             .sequences = {c10::checked_convert<int>(steps, "the number of steps"), batch, steps * batch,
                           batch, 1},
             .input_size = cell.inputs() * hidden,
             .hidden = c10::checked_convert<int>(hidden, "the hidden size"),
             .directions = 1,
             .reverse = call.reverse,
             .takes_projection = true,
             .compiler = &call};
    // cuBLAS would multiply one sequence, or a small or unaligned state, in true float32 whatever the flag.
    constexpr int kFewestRoundedUnits = 16;
    const bool loop_is_exact =
        batch == 1 || hidden < kFewestRoundedUnits || hidden % rnn::size_multiple(DType::Float32) != 0;
    layer.allow_tf32 = call.rounds_products || (layer.allow_split && !loop_is_exact);
    layer.input = rows("the inputs", call.inputs, layer.input_size);
    layer.parameters[0] = {.weight_hh = hold("the weight", call.weight, cell.gates * hidden * hidden),
                           .bias_ih = hold("the bias", call.bias, cell.gates * hidden)};
    layer.initial_states = states("the states", call.states);
    layer.initial_operand = layer.initial_states[0];
    layer.sequences.lengths = static_cast<const int64_t*>(hold("lengths", call.lengths, at::kLong, batch));
  }

  const void* rows(const char* name, const MaybeTensor& tensor, int64_t width) {
    return hold(name, tensor, layer.sequences.rows * width);
  }

  rnn::StateArrays<const void*> states(const char* name, const MaybeTensor& tensor) {
    return apart(hold(name, tensor, layer.cell_shape.states * layer.sequences.batch * layer.hidden));
  }

  // From one array of all states. The others miss a pack's boundary only where the core pads them anyway.
  template <class Void>
  rnn::StateArrays<Void*> apart(Void* all) const {
    const bool has_others = all && layer.cell_shape.states > 1;
    return {all, has_others ? advance(all, layer.dtype, layer.sequences.batch * layer.hidden) : nullptr};
  }

  rnn::Layer layer;
};

ScanResults scan_forward_kernel(std::string_view source, at::IntArrayRef counts, const Tensor& inputs,
                                const Tensor& weight, const MaybeTensor& bias, const Tensor& states,
                                const MaybeTensor& lengths, bool reverse, bool rounds_products, bool saves) {
  const ScanCall call(source, counts, inputs, weight, bias, states, lengths, reverse, rounds_products);
  const at::ScalarType dtype = inputs.scalar_type();
  const int outputs = call.cell().outputs;
  const c10::SymInt steps = inputs.sym_size(0), batch = inputs.sym_size(1), hidden = inputs.sym_size(3);
  Tensor first = allocate(inputs, {steps, batch, hidden}, dtype),
         finals = allocate(inputs, states.sym_sizes(), dtype),
         others = allocate(inputs, {outputs, steps, batch, hidden}, dtype),
         slots = allocate_if(saves || outputs > 0, inputs, call.slots_sizes(), dtype);
  on_gpu(inputs, [&](Context& context) {
    const ScanOperands operands(call);
    kernels().rnn_forward(
        context,
        {operands.layer, mutable_data(first), operands.apart(mutable_data(finals)), mutable_data(slots)}, {});
    if (outputs == 0) return;
    others.copy_(call.outputs_in(slots));
    if (present(lengths))
      others.masked_fill_(
          at::arange(inputs.size(0), lengths->options()).unsqueeze(1).ge(*lengths).unsqueeze(2), 0);
  });
  return {std::move(first), std::move(finals), std::move(others), std::move(slots)};
}

// The gradients of the inputs, the weight, the bias and the states. `grads` are those of the first three
// results.
variable_list scan_backward(const ScanCall& call, std::array<MaybeTensor, 3> grads, const Tensor& first,
                            Tensor slots, std::array<bool, 4> wanted, bool overwrites_slots) {
  variable_list results;
  for (const Tensor& like : {call.inputs, call.weight, call.bias, call.states}) {
    const bool is_wanted = wanted[results.size()];
    results.push_back(allocate_if(is_wanted, call.inputs,
                                  is_wanted ? like.sym_sizes() : c10::SymIntArrayRef(),
                                  call.inputs.scalar_type()));
  }
  on_gpu(first, [&](Context& context) {
    ScanOperands operands(call);
    // If memory runs out halfway, a second try must be refused: it would take gradients for slots.
    if (overwrites_slots) internals::mark_overwritten(slots);
    if (call.cell().outputs > 0) {
      if (!std::exchange(overwrites_slots, true)) slots = slots.clone(at::MemoryFormat::Contiguous);
      present(grads[2]) ? call.outputs_in(slots).copy_(*grads[2]) : call.outputs_in(slots).zero_();
    }
    const int64_t hidden = operands.layer.hidden;
    rnn::BackwardParams params{
        operands.layer,
        operands.rows("the output", first, hidden),
        operands.rows("the saved slots", slots, call.cell().slots * call.slots_sizes().back().expect_int()),
        operands.rows("the output's gradient", grads[0], hidden),
        operands.states("the final states' gradient", grads[1]),
        mutable_data(results[0]),
        operands.apart(mutable_data(results[3])),
        {{.weight_hh = mutable_data(results[1]), .bias_ih = mutable_data(results[2])}},
        overwrites_slots};
    kernels().rnn_backward(context, params, {});
  });
  return results;
}

variable_list scan_backward_kernel(std::string_view source, at::IntArrayRef counts, const Tensor& inputs,
                                   const Tensor& weight, const MaybeTensor& bias, const Tensor& states,
                                   const MaybeTensor& lengths, bool reverse, bool rounds_products,
                                   const MaybeTensor& grad_first, const MaybeTensor& grad_finals,
                                   const MaybeTensor& grad_others, const Tensor& first, const Tensor& slots,
                                   std::array<bool, 4> wanted) {
  return scan_backward({source, counts, inputs, weight, bias, states, lengths, reverse, rounds_products},
                       {grad_first, grad_finals, grad_others}, first, slots, wanted, false);
}

using ScanForward = PrivateOperator<scan_forward_kernel>;
using ScanBackward = PrivateOperator<scan_backward_kernel>;

struct ScanPasses {
  enum Saved { kInputs, kWeight, kBias, kStates, kLengths, kFirst, kSlots };

  static variable_list forward(AutogradContext* context, const Tensor& inputs, const Tensor& weight,
                               const MaybeTensor& bias, const Tensor& states, const ScanCall* call,
                               Tensor* slots) {
    const auto [first, finals, others, saved] =
        ScanForward::call_below_autograd(call->source, call->counts, inputs, weight, bias, states,
                                         maybe(call->lengths), call->reverse, call->rounds_products, true);
    // The loop saves neither its inputs, its biases nor the stacked output.
    context->save_for_backward({snapshot(inputs), weight, present(bias) ? snapshot(*bias) : Tensor(), states,
                                call->lengths, snapshot_of_result(first), *slots = saved});
    context->set_materialize_grads(false);
    context->saved_data["cell"] =
        std::tuple(std::string(call->source), call->counts.vec(), call->reverse, call->rounds_products);
    return {first, finals, others};
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const variable_list saved = context->get_saved_variables();
    const auto [source, counts, reverse, rounds_products] =
        context->saved_data["cell"].to<std::tuple<std::string, std::vector<int64_t>, bool, bool>>();
    const MaybeTensor bias = maybe(saved[kBias]), lengths = maybe(saved[kLengths]);
    variable_list results;
    if (backward_suits_kernels(at::TensorList(grads))) {
      const auto wanted = needed_gradients<4>(context, {true, true, present(bias), true});
      const std::array given{maybe(grads[0]), maybe(grads[1]), maybe(grads[2])};
      results =
          can_overwrite(saved[kSlots], grads)
              ? scan_backward({source, counts, saved[kInputs], saved[kWeight], bias, saved[kStates], lengths,
                               reverse, rounds_products},
                              given, saved[kFirst], saved[kSlots], wanted, true)
              : ScanBackward::call_below_autograd(source, counts, saved[kInputs], saved[kWeight], bias,
                                                  saved[kStates], lengths, reverse, rounds_products, given[0],
                                                  given[1], given[2], saved[kFirst], saved[kSlots], wanted);
      for (size_t i = 0; i < wanted.size(); ++i) results[i] = wanted[i] ? results[i] : Tensor();
    } else {
      results =
          differentiate({saved.begin(), saved.begin() + kLengths}, grads, [&](const variable_list& own) {
            const auto guard = internals::without_autocast();
            return call_formula<variable_list>("_scan_forward", source, own[kInputs], own[kWeight],
                                               maybe(own[kBias]), own[kStates], lengths, reverse);
          });
    }
    results.resize(results.size() + 2);  // for `call` and `slots`
    return results;
  }
};

ScanResults scan_autograd(std::string_view source, at::IntArrayRef counts, const Tensor& inputs,
                          const Tensor& weight, const MaybeTensor& bias, const Tensor& states,
                          const MaybeTensor& lengths, bool reverse, bool rounds_products, bool saves) {
  if (!needs_autograd(inputs, weight, bias, states))
    return ScanForward::call_below_autograd(source, counts, inputs, weight, bias, states, lengths, reverse,
                                            rounds_products, saves);
  const ScanCall call(source, counts, inputs, weight, bias, states, lengths, reverse, rounds_products);
  Tensor slots;
  const variable_list results =
      Differentiable<ScanPasses>::record(inputs, weight, bias, states, &call, &slots);
  return {results[0], results[1], results[2], slots};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(paddle_ops, library) {
  const std::string call =
      "(str source, int[] counts, Tensor inputs, Tensor weight, Tensor? bias, Tensor states, "
      "Tensor? lengths, bool reverse, bool rounds_products, ";
  ScanForward::define(library, "_scan_forward", call + "bool saves) -> (Tensor, Tensor, Tensor, Tensor)",
                      scan_autograd);
  ScanBackward::define(library, "_scan_backward",
                       call +
                           "Tensor? grad_first, Tensor? grad_finals, Tensor? grad_others, Tensor first, "
                           "Tensor slots, bool[4] wanted) -> Tensor[]");
}

}  // namespace paddle_ops::binding
