// A rule of gemm's that other calls share.
#pragma once

#include "core/argument.h"

namespace tilewright {

/// What is added to an output may be that very output, element for element, but no other part of
/// it.
void require_same_or_apart(const Argument& out, const Argument& addend);

}  // namespace tilewright
