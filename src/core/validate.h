// Turns a caller's arguments into a problem that back ends can trust, or throws InvalidArgument.
// No tensor's memory is read: core/check_indices.h looks at the values of index tensors.
#pragma once

#include "core/attention_problem.h"
#include "core/cache_write_problem.h"
#include "core/merge_problem.h"
#include "tilewright/attention.h"

namespace tilewright {

AttentionProblem validate(const AttentionArguments& arguments);
AttentionProblem validate(const VarlenAttentionArguments& arguments);
AttentionProblem validate(const PagedAttentionArguments& arguments);
CacheWriteProblem validate(const WriteKvCacheArguments& arguments);
MergeProblem validate(const MergeAttentionArguments& arguments);

}  // namespace tilewright
