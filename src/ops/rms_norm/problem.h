// A validated RMS norm, as plain data for every back end.
#pragma once

#include "core/host_device.h"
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

/// An RMS norm of an input's rows. See RmsNormArguments.
struct RowNorm {
  Matrix weight;  ///< By column. Null if there is no norm.
  float eps = 0.0F;
  float weight_offset = 0.0F;

  [[nodiscard]] TW_HOST_DEVICE bool exists() const { return weight.data != nullptr; }
};

}  // namespace tilewright
