#pragma once

#include <stdexcept>

#include "tilewright/export.h"

namespace tilewright {

/// A wrong shape, type, device or option. The call wrote nothing.
class TILEWRIGHT_API InvalidArgument : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// CUDA reported a failure, or this build has no CUDA back end.
class TILEWRIGHT_API DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace tilewright
