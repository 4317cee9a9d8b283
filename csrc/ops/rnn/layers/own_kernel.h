// The kernels of an own cell, which are named in text and compiled at run time.
#pragma once

#include <sstream>

#include "api/context.h"
#include "ops/rnn/common/recurrence.h"

namespace paddle_ops::rnn {

inline const char* name_of(const ForwardRecurrence&) { return "ForwardRecurrence"; }
inline const char* name_of(const BackwardRecurrence&) { return "BackwardRecurrence"; }

inline const char* element_name(DType dtype) {
  return dtype == DType::Float16    ? "half"
         : dtype == DType::BFloat16 ? "bfloat16"
         : dtype == DType::Float32  ? "float"
                                    : "double";
}

// A template with its arguments, as in C++.
std::string instance(const char* name, const auto& first, const auto&... others) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << std::boolalpha << name << '<' << first;
  ((text << ", " << others), ...);
  return text.str() + '>';
}

// Converts to the pointer that `launch` takes.
struct OwnKernel {
  const void* handle;

  template <class... Parameters>
  using Pointer = void (*)(Parameters...);

  template <class... Parameters>
  operator Pointer<Parameters...>() const {
    return reinterpret_cast<Pointer<Parameters...>>(const_cast<void*>(handle));
  }
};

// The header's path starts in ops/rnn.
inline OwnKernel own_kernel(const Context& context, const Layer& layer, const char* header,
                            const std::string& instance) {
  return {layer.compiler->kernel(header, instance.c_str(), context.device.built_for_sm90a)};
}

}  // namespace paddle_ops::rnn
