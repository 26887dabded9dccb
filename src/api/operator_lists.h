// Every operator in this build, by operation and by kind of device.
#pragma once

#include "core/operator.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// Built on first use, and never changed.
template <class Problem>
const OperatorList<Problem>& operators_on(Device::Kind kind);

}  // namespace tilewright
