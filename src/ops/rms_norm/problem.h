// A validated RMS norm, as plain data for every back end.
#pragma once

#include "core/strided.h"

namespace tilewright {

struct RmsNormProblem {
  int batch = 1, rows = 0, columns = 0;  ///< batch x rows fits an int.

  Matrix x, out;
  Matrix residual;  ///< Null if there is none.
  Matrix weight;    ///< By column. Null if there is none.
  float eps = 0.0F;
  float weight_offset = 0.0F;  ///< With no weight it is 1, and the whole factor.
};

}  // namespace tilewright
