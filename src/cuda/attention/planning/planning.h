// The small kernels that run before and after a Hopper attention kernel.
#pragma once

#include "core/operator.h"
#include "cuda/attention/hopper/params.h"

namespace tilewright::cuda::planning {

void reset_counter(hopper::Plan* plan, const Launch& launch);

/// Merges the shares of every split row into the output.
void merge_shares(const hopper::Job& job, const Launch& launch);

}  // namespace tilewright::cuda::planning
