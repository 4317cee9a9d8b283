#include "gru/launch_persistent.cuh"

namespace paddle_ops::gru {

template void run_persistent<DType::Float16>(Context&, const ForwardRecurrence&, const Plan&);

}  // namespace paddle_ops::gru
