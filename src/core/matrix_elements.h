// One element of a Matrix of any type, as the fp64 definitions read and write it.
#pragma once

#include <cstdint>

#include "core/floats.h"
#include "core/strided.h"

namespace tilewright::reference {

/// A matrix that was not given holds zeros.
inline double load(const Matrix& matrix, int batch, int row, int column) {
  if (matrix.data == nullptr) return 0;
  const std::int64_t offset = matrix.offset(batch, row, column);
  if (matrix.dtype == DType::kInt8) return static_cast<const std::int8_t*>(matrix.data)[offset];
  if (matrix.dtype == DType::kInt32) return static_cast<const std::int32_t*>(matrix.data)[offset];
  return host::load(matrix, offset);
}

inline void store(const Matrix& matrix, int batch, int row, int column, double value) {
  const std::int64_t offset = matrix.offset(batch, row, column);
  if (matrix.dtype == DType::kInt32) {
    static_cast<std::int32_t*>(matrix.data)[offset] = static_cast<std::int32_t>(value);
  } else {
    host::store(matrix, offset, value);
  }
}

}  // namespace tilewright::reference
