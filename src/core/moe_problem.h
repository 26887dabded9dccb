// A validated expert layer. No back end sees it: src/api/moe.cpp runs it as a few smaller problems.
#pragma once

#include "core/gemm_problem.h"
#include "core/routing_problem.h"

namespace tilewright {

/// The steps, with all that the caller gave. What passes between them has no memory yet.
struct MoeProblem {
  GatherProblem gather;
  GemmProblem up, down;
  CombineProblem combine;
};

}  // namespace tilewright
