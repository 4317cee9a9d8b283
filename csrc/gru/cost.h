#pragma once

#include "gru/plan.h"

namespace paddle_ops::gru {

// The time that a plan takes, if `resident_teams` teams run at once.
float estimate_microseconds(const Plan& plan, int64_t resident_teams, const Problem& problem,
                            const DeviceLimits& device);

}  // namespace paddle_ops::gru
