// Builds error messages. A check that passes must cost almost nothing, so callers hand over plain
// values, and text is made only on the way to a throw.
#pragma once

#include <cstdint>
#include <ostream>
#include <span>
#include <sstream>

#include "tilewright/error.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// Sizes or strides, printed as [2, 8, 64].
struct Extents {
  std::span<const std::int64_t> values;
};

inline Extents shape_of(const TensorView& view) { return {std::span(view.shape).first(view.rank)}; }

inline Extents strides_of(const TensorView& view) {
  return {std::span(view.strides).first(view.rank)};
}

inline std::ostream& operator<<(std::ostream& stream, Extents extents) {
  const char* separator = "";
  stream << '[';
  for (const std::int64_t value : extents.values) {
    stream << separator << value;
    separator = ", ";
  }
  return stream << ']';
}

inline std::ostream& operator<<(std::ostream& stream, DType dtype) {
  return stream << name_of(dtype);
}

inline std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.kind == Device::Kind::kCpu ? stream << "cpu" : stream << "cuda:" << device.index;
}

/// Throws InvalidArgument with the parts, end to end, as its message.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void reject(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw InvalidArgument(message.str());
}

}  // namespace tilewright
