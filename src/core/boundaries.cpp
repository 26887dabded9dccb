#include "core/boundaries.h"

#include <cstdint>

#include "core/reject.h"

namespace tilewright {

void Boundaries::check(const char* name, const char* tensor) const {
  std::int64_t previous = 0;
  for (int index = 0; index < count; ++index) {
    const std::int64_t boundary = values.at(index);
    if (boundary < 0 || boundary > rows) {
      reject(name, '[', index, "] is ", boundary, ", but must be from 0 to the ", rows, " rows of ",
             tensor);
    }
    if (boundary < previous) {
      reject(name, '[', index, "] is ", boundary, ", but must be at least the ", previous,
             " before it");
    }
    previous = boundary;
  }
}

}  // namespace tilewright
