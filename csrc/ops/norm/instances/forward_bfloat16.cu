#include "ops/norm/forward_rows.cuh"

namespace paddle_ops::norm {

template void run_forward<bfloat16>(Context&, const ForwardParams&, const RowPlan&);

}  // namespace paddle_ops::norm
