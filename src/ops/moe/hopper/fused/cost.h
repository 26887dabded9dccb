#pragma once

#include "ops/moe/hopper/fused/plan.h"

namespace tilewright::cuda::fused_moe {

/// Estimated microseconds.
double cost(const Plan& plan, const MoeProblem& problem);

}  // namespace tilewright::cuda::fused_moe
