// The cross-entropy of class indices, over the middle axis of a contiguous [outer, classes, inner]. A row is
// the logits of one target. Every pointer is 16-byte aligned.
#pragma once

#include "api/context.h"
#include "api/dtype.h"

namespace paddle_ops::cross_entropy {

// torch's numbers, which exported programs can hold.
enum class Reduction { None, Mean, Sum };

struct Problem {
  int64_t outer, classes, inner;  // none is zero
  DType input_type;               // also of the input's gradient
  bool widens;                    // the loss has the accumulator's type, and not the input's
  Reduction reduction;
  int64_t ignore_index;
  double smoothing;
};

// What both passes read. The weights, and all that goes from one pass to the other, have the accumulator's
// type.
struct Operands {
  Problem problem;
  const void* input;
  const int64_t* target;  // one outside the classes fails an assertion on the device
  const void* weight;     // one for each class, or null
};

struct ForwardParams : Operands {
  void* loss;
  // [rows, 2]: the largest logit, and the logarithm of the sum against it. As one number they would lose the
  // second beside a large first. May be null.
  void* normalizers;
  void* totals;  // [2]: what the loss was divided by; and with smoothing, the sum of the classes' weights
};

struct BackwardParams : Operands {
  const void *grad_loss, *normalizers, *totals;
  void* grad_input;
};

void forward(Context& context, const ForwardParams& params);
void backward(Context& context, const BackwardParams& params);

}  // namespace paddle_ops::cross_entropy
