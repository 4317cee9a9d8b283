// `override()`: our kernels in place of torch's own, in the dispatcher.
//
// The dispatcher has no lock against calls. So the first block registers our kernels for good, and after that
// a counter says whether they act or pass a call on. They are plain functions with no state, so a thread that
// is in the dispatcher at that one moment finds a valid kernel either way.
#pragma once

#include <torch/library.h>

#include <atomic>

#include "binding/common/routing.h"

namespace paddle_ops::binding {

void override_row_operators(torch::Library& library);
void override_recurrent_operators(torch::Library& library);

inline std::atomic<int> open_override_blocks = 0;
inline bool is_overriding() { return open_override_blocks > 0; }

inline void begin_override() {
  // torch warns of every replaced kernel, which here is what the user asked for.
  struct IgnoreWarnings : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  };
  [[maybe_unused]] static const torch::Library* const registered = [] {
    IgnoreWarnings ignore;
    const c10::WarningUtils::WarningHandlerGuard guard(&ignore);
    auto* library = new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
    override_row_operators(*library);
    override_recurrent_operators(*library);
    return library;
  }();
  ++open_override_blocks;
}

inline void end_override() { --open_override_blocks; }

// Stands in for an operator that torch composes of others, and so must act above autograd. `kOurs` returns
// nothing for a call that it leaves to torch.
template <auto kOurs>
class CompositeOverride;

template <class Result, class... Others, std::optional<Result> (*kOurs)(const Tensor&, Others...)>
class CompositeOverride<kOurs> {
 public:
  static void install(torch::Library& library, const std::string& name) {
    const c10::OperatorName parts = torch::jit::parseName("aten::" + name);
    handle_ = c10::Dispatcher::singleton().findOp(parts)->typed<Result(const Tensor&, Others...)>();
    for (auto key :
         {c10::DispatchKey::AutogradCUDA, c10::DispatchKey::CUDA})  // the second for inference mode
      library.impl(name.c_str(), torch::dispatch(key, TORCH_FN(run)));
  }

 private:
  static Result run(const Tensor& input, Others... others) {
    // Ours saves other tensors than torch's, and a checkpoint may repeat its pass outside the block.
    if (is_overriding() && internals::is_real(input) && !may_be_recomputed()) {
      if (std::optional<Result> result = kOurs(input, others...)) return *std::move(result);
    }
    return handle_->redispatch(internals::keys_of_composite(), input, others...);
  }

  static inline std::optional<c10::TypedOperatorHandle<Result(const Tensor&, Others...)>> handle_;
};

}  // namespace paddle_ops::binding
