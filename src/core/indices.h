// Positions along a tensor, and the tensors that hold them.
#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace tilewright {

/// The most rows, columns or keys that a call may have. Sums of two positions then fit an int.
inline constexpr int kMaxLength = (1 << 30) - (1 << 16);

/// An int32 or int64 vector or table, whose values nobody has checked.
struct Indices {
  const void* data = nullptr;
  std::int64_t row = 0, column = 0;
  bool wide = false;

  [[nodiscard]] TW_HOST_DEVICE std::int64_t at(std::int64_t r, std::int64_t c = 0) const {
    const std::int64_t offset = (r * row) + (c * column);
    return wide ? static_cast<const std::int64_t*>(data)[offset]
                : static_cast<const std::int32_t*>(data)[offset];
  }
  [[nodiscard]] TW_HOST_DEVICE int clamped(std::int64_t r, int lowest, int highest) const {
    return static_cast<int>(clamp<std::int64_t>(at(r), lowest, highest));
  }
};

/// The half-open range [begin, end). It is empty if end <= begin.
struct Range {
  int begin = 0, end = 0;

  [[nodiscard]] TW_HOST_DEVICE constexpr int size() const { return end > begin ? end - begin : 0; }
};

}  // namespace tilewright
