// Turns a caller's arguments into a problem that back ends can trust, or throws InvalidArgument.
// No tensor's memory is read: core/check_indices.h looks at the values of index tensors.
#pragma once

#include <cstdint>

#include "core/attention_problem.h"
#include "core/cache_write_problem.h"
#include "core/gemm_problem.h"
#include "core/merge_problem.h"
#include "core/moe_problem.h"
#include "core/quantize_problem.h"
#include "tilewright/attention.h"
#include "tilewright/gemm.h"

namespace tilewright {

/// To list operators, tensors need no memory.
enum class Purpose : std::uint8_t { kRun, kDiscovery };

AttentionProblem validate(const AttentionArguments& arguments, Purpose purpose = Purpose::kRun);
AttentionProblem validate(const VarlenAttentionArguments& arguments,
                          Purpose purpose = Purpose::kRun);
AttentionProblem validate(const PagedAttentionArguments& arguments,
                          Purpose purpose = Purpose::kRun);
CacheWriteProblem validate(const WriteKvCacheArguments& arguments, Purpose purpose = Purpose::kRun);
MergeProblem validate(const MergeAttentionArguments& arguments, Purpose purpose = Purpose::kRun);
GemmProblem validate(const GemmArguments& arguments, Purpose purpose = Purpose::kRun);
GemmProblem validate(const GroupedGemmArguments& arguments, Purpose purpose = Purpose::kRun);
MoeProblem validate(const MoeArguments& arguments, Purpose purpose = Purpose::kRun);
QuantizeProblem validate(const QuantizeArguments& arguments, Purpose purpose = Purpose::kRun);

}  // namespace tilewright
