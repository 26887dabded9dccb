// Asking every operator about a problem takes a microsecond, and the layers of a model pose the
// same few problems over and over. So each thread remembers its last few choices.
#pragma once

#include "ops/attention/problem.h"
#include "ops/gemm/problem.h"
#include "core/operator.h"

namespace tilewright {

/// Where this thread keeps its choice for the problem, until its next call: null if there is none
/// yet. Problems count as the same if they differ only in addresses, and these agree in all that an
/// operator may ask of them: which are null, their alignment, and whether V starts where K does, or
/// c where out does.
const Operator<AttentionProblem>*& recent_choice(const AttentionProblem& problem,
                                                 const Target& target);
const Operator<GemmProblem>*& recent_choice(const GemmProblem& problem, const Target& target);

}  // namespace tilewright
