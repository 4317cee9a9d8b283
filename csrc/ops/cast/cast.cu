#include "ops/cast/plan.h"

namespace paddle_ops::cast {

void run(Context& context, const Params& params, const Layout& layout) {
  layout.is_flat() ? run_flat(context, params) : run_strided(context, params, layout);
}

}  // namespace paddle_ops::cast
