#include "gru/launch_persistent.cuh"

namespace paddle_ops::gru {

template void run_persistent<DType::BFloat16>(Context&, const BackwardRecurrence&, const Plan&);

}  // namespace paddle_ops::gru
