// The rules of routing, for every call that routes.
#pragma once

#include "core/argument.h"
#include "ops/route/problem.h"
#include "tilewright/route.h"

namespace tilewright {

/// Checks all but `ids` and `weights`, which get no memory. The names are those that the call gives
/// to `bias` and `scale`.
RouteProblem describe_routing(const Call& call, const Argument& logits,
                              const RouteArguments& arguments, const char* bias_name,
                              const char* scale_name);

}  // namespace tilewright
