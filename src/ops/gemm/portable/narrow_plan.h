// The stages of the portable GEMM for narrow weights.
#pragma once

#include "ops/gemm/narrow/layout.h"
#include "ops/gemm/portable/plan.h"

namespace tilewright::cuda::portable_gemm {

inline constexpr int kWarpK = 128;            ///< Of a k-block, for each warp.
inline constexpr int kConsumerThreads = 256;  ///< A warp for each 16 lines of codes.
inline constexpr int kLoaderThreads = 128;
inline constexpr int kNarrowThreads = kConsumerThreads + kLoaderThreads;

TW_HOST_DEVICE constexpr int narrow_stages(int rows, bool packed) {
  return rows <= 16 && packed ? 4 : 3;
}

/// A stage holds the weights, and then a panel of a for each 64 values of K. Whatever the tile's
/// width it has 128 lines of codes: its columns, for each part of K in turn.
struct NarrowPlan : Plan {
  narrow_gemm::Layout weights;
  bool copies_tables = false;  ///< By cp.async. Otherwise threads read and convert each entry.
  int block_k = 0, stage_bytes = 0;
  std::int64_t table_step = 0;  ///< Entries, from one k-block's first to the next one's.
};

/// The byte at which a 16-byte vector of a row of a lies.
template <int Rows>
TW_HOST_DEVICE constexpr int narrow_a_place(int row, int vector) {
  return (vector / 8 * Rows * kPanelBytes) +
         narrow_gemm::swizzled(row, vector % 8 * kVectorBytes, kPanelBytes);
}

}  // namespace tilewright::cuda::portable_gemm
