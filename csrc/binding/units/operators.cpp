// Parsing torch's headers takes longer than compiling any one file, so the binding is two translation units,
// one for each of two cores. Names in anonymous namespaces must not clash within a unit.
#include "binding/ops/cast.cpp"
#include "binding/ops/cross_entropy.cpp"
#include "binding/ops/gated_linear.cpp"
#include "binding/ops/group_norm.cpp"
#include "binding/ops/linear.cpp"
#include "binding/ops/linear_cross_entropy.cpp"
#include "binding/ops/norm.cpp"
#include "binding/ops/norm_autograd.cpp"
#include "binding/ops/softmax.cpp"
#include "binding/rnn/operator.cpp"
#include "binding/rnn/scan.cpp"
