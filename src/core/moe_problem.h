// A validated expert layer. No back end sees it: src/ops/moe/plan.cpp runs it as a few smaller problems.
#pragma once

#include "ops/gemm/problem.h"
#include "ops/moe/problem.h"

namespace tilewright {

/// The steps, with all that the caller gave. What passes between them has no memory yet.
struct MoeProblem {
  GatherProblem gather;
  GemmProblem up, down;
  CombineProblem combine;
};

}  // namespace tilewright
