// Rules of gemm's that other calls share.
#pragma once

#include "core/argument.h"

namespace tilewright {

/// Weights have the input's type, or 8 bits under an input of 16. Either fp8 goes with the other.
void require_weight_type(const Argument& weights, const Argument& input);

/// What is added to an output may be that very output, element for element, but no other part of
/// it.
void require_same_or_apart(const Argument& out, const Argument& addend);

}  // namespace tilewright
