// routed_moe for any problem: a norm, a routing, and then the steps of moe.
#pragma once

#include "core/operator.h"
#include "ops/moe/problem.h"

namespace tilewright {

/// Lists the operator "BACKEND.steps", whose two GEMMs are that back end's, if it has any. It
/// counts as never run if they all do, and otherwise takes none that does.
void add_steps_operator(OperatorList<RoutedMoeProblem>& list, Backend backend);

}  // namespace tilewright
