#pragma once

#include "python/object.h"

namespace tilewright::python {

/// A dict of the functions that python/tilewright/tune calls.
Object tuning();

}  // namespace tilewright::python
