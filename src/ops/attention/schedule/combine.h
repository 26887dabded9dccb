// The combine kernel, which follows an attention kernel that may have used split-KV.
#pragma once

#include "core/operator.h"
#include "ops/attention/schedule/job.h"

namespace tilewright::cuda::schedule {

/// Combines the KV splits of every split row into the output and the LSE.
void combine_splits(const Job& job, const Launch& launch);

}  // namespace tilewright::cuda::schedule
