// Checks a device one stage of attention at a time. docs/selftest.md lists the cases.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tilewright/export.h"
#include "tilewright/tensor.h"

namespace tilewright {

struct SelfTestResult {
  std::string stage;   ///< "QK", "softmax" or "PV".
  std::string inputs;  ///< A description, for people to read.
  double error = 0;    ///< The relative L2 error of the worst row; NaN if any value was.
  double limit = 0;

  [[nodiscard]] bool passed() const { return error <= limit; }
};

/// The forms that a device can run, such as "hopper", "portable" or "cpu.avx2".
TILEWRIGHT_API std::vector<std::string> selftest_forms(Device device);

/// Runs every case of one form, and waits for it. Throws InvalidArgument if the device has no such
/// form, and DeviceError, naming the case, if CUDA fails.
TILEWRIGHT_API std::vector<SelfTestResult> selftest(Device device, std::string_view form);

}  // namespace tilewright
