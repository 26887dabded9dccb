// The whole public API.
#pragma once

// IWYU pragma: begin_exports
#include "tilewright/context.h"
#include "tilewright/error.h"
#include "tilewright/info.h"
#include "tilewright/operators.h"  // And with it every operation.
#include "tilewright/packed_weights.h"
#include "tilewright/selftest.h"
#include "tilewright/tensor.h"
#include "tilewright/tuning.h"
// IWYU pragma: end_exports
