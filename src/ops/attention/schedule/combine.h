// The small kernel that follows a Hopper attention kernel whose keys may have been split.
#pragma once

#include "core/operator.h"
#include "ops/attention/hopper/params.h"

namespace tilewright::cuda {

/// Merges the shares of every split row into the output.
void merge_shares(const hopper::Job& job, const Launch& launch);

}  // namespace tilewright::cuda
