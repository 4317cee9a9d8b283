// Parsing torch's headers takes longer than compiling any one file, so the binding is two translation units,
// one for each of two cores. Names in anonymous namespaces must not clash within a unit.
#include "binding/cast.cpp"
#include "binding/fc.cpp"
#include "binding/gated_linear.cpp"
#include "binding/norm.cpp"
#include "binding/norm_autograd.cpp"
#include "binding/override.cpp"
#include "binding/rnn.cpp"
#include "binding/rnn_layer.cpp"
#include "binding/softmax.cpp"
