// The tile shapes of the portable GEMM kernels.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "core/operator.h"
#include "tilewright/tensor.h"

namespace tilewright::cuda::portable_gemm {

inline constexpr int kThreads = 128;
inline constexpr int kTileColumns = 128;
inline constexpr int kPanelBytes = 128;  ///< Of K in one stage, for each row of a and column of b.
inline constexpr int kVectorBytes = 16;  ///< What one cp.async moves.

struct Config {
  DType dtype = DType::kFloat16;  ///< e4m3 stands for any pair of fp8 types.
  int rows = 0;
  int stages = 0;
  bool packed = false;        ///< In fp32: the loader writes the true values of 4-bit weights.
  bool small_blocks = false;  ///< In fp8: scale blocks may have a side of 32.
  /// If not 1, each warp takes a part of every k-block, and the tile is narrower by as much.
  int parts = 1;

  [[nodiscard]] TW_HOST_DEVICE constexpr int block_k() const {
    return parts * kPanelBytes / size_of(dtype);
  }
  [[nodiscard]] TW_HOST_DEVICE constexpr int columns() const { return kTileColumns / parts; }

  /// The four warps lie in a square in the tallest tile, and side by side in the others.
  [[nodiscard]] TW_HOST_DEVICE constexpr int warp_rows() const { return min(rows, 64); }
  [[nodiscard]] TW_HOST_DEVICE constexpr int warp_columns() const { return rows > 64 ? 64 : 32; }

  [[nodiscard]] TW_HOST_DEVICE constexpr bool is_float8() const {
    return dtype == DType::kFloat8E4M3;
  }

  /// Of each row and column, in a stage.
  [[nodiscard]] TW_HOST_DEVICE constexpr int scales() const { return small_blocks ? 4 : 1; }

  /// Whether parts of K are summed apart and then promoted: in fp8 each scale block, and in fp32
  /// each k-block, for accuracy. That takes a second set of accumulators, and so a lower tile.
  [[nodiscard]] TW_HOST_DEVICE constexpr bool promotes() const {
    return is_float8() || dtype == DType::kFloat32;
  }
};

/// A flat tile is for few rows, where the time goes into reading b. A skinny one is also narrow, so
/// that its CTAs fill the SMs without split-K. It is for 16-bit weights with K contiguous.
enum class Shape : std::uint8_t { kTall, kFlat, kSkinny };

TW_HOST_DEVICE constexpr Config config_for(DType dtype, Shape shape, Features features = 0) {
  const int tall_rows = Config{.dtype = dtype}.promotes() ? 64 : 128;
  return {.dtype = dtype,
          .rows = shape == Shape::kTall ? tall_rows : 16,
          .stages = shape == Shape::kTall ? 3 : 4,
          .packed = features == kPackedWeights,
          .small_blocks = features == kSmallScaleBlocks,
          .parts = shape == Shape::kSkinny ? kThreads / 32 : 1};
}

}  // namespace tilewright::cuda::portable_gemm
