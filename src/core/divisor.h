#pragma once

#include <bit>
#include <cstdint>

#include "core/host_device.h"

namespace tilewright {

/// Within 2 ulp, and a tenth of the instructions of an exact quotient on a GPU.
TW_HOST_DEVICE float quick_quotient(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fdividef(a, b);
#else
  return a / b;
#endif
}

/// Divides by a number that is fixed at launch, with a multiplication and a shift. A GPU has no
/// integer division, and takes some 25 instructions for one.
class Divisor {
 public:
  Divisor() = default;
  explicit constexpr Divisor(int value)
      : value_(value),
        shift_(31 + static_cast<int>(std::bit_width(static_cast<unsigned>(value - 1)))),
        multiplier_(static_cast<std::uint32_t>(
            ceil_div<std::uint64_t>(std::uint64_t{1} << shift_, static_cast<unsigned>(value)))) {}

  [[nodiscard]] TW_HOST_DEVICE constexpr int value() const { return value_; }

  /// Exact for every int that is not negative.
  friend TW_HOST_DEVICE constexpr int operator/(int n, const Divisor& divisor) {
    return static_cast<int>((std::uint64_t{divisor.multiplier_} * static_cast<unsigned>(n)) >>
                            divisor.shift_);
  }
  friend TW_HOST_DEVICE constexpr int operator%(int n, const Divisor& divisor) {
    return n - (n / divisor * divisor.value_);
  }

 private:
  int value_ = 1;
  int shift_ = 0;
  std::uint32_t multiplier_ = 1;
};

}  // namespace tilewright
