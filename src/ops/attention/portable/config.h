// The tile shapes of the portable attention kernels.
#pragma once

#include "core/host_device.h"
#include "ops/attention/problem.h"

namespace tilewright::cuda::portable {

/// What sm_86, sm_89 and sm_120 give one CTA: the least of any GPU from sm_80 on.
inline constexpr int kSharedMemoryLimit = 99 * 1024;

/// A wider V is cut into slices, and each slice's CTA computes the scores anew.
inline constexpr int kWidestSlice = 256;

/// The narrowest kernel width that holds a problem's Q, K and one slice of V.
constexpr int width_for(int dim, int value_dim) {
  const int columns = max(dim, min(value_dim, kWidestSlice));
  for (int width = 64; width <= kWidestSlice; width *= 2) {
    if (columns <= width) return width;
  }
  return kMaxDim;
}

struct Config {
  int dim = 0;          ///< Columns of Q and K. Narrower ones are filled with zeros.
  int keys = 64;        ///< In a KV block.
  int fragments = 1;    ///< MMA tiles of 16 rows for each warp. Two halve the reads of K and V.
  int ctas_per_sm = 2;  ///< Registers are rationed to fit this many.

  /// Adds pages, fp8, any strides, softcap, ALiBi, masks and split-KV, all behind run-time
  /// branches.
  bool general = false;

  static constexpr int kWarps = 4;
  static constexpr int kThreads = 32 * kWarps;

  [[nodiscard]] TW_HOST_DEVICE constexpr int warp_rows() const { return 16 * fragments; }
  [[nodiscard]] TW_HOST_DEVICE constexpr int rows() const { return kWarps * warp_rows(); }
  [[nodiscard]] TW_HOST_DEVICE constexpr int value_dim() const { return min(dim, kWidestSlice); }
};

// Kernels of one width must agree on `keys`. They then give the same bits, so that without
// split-KV neither strides nor the rest of a batch change a result.
inline constexpr Config kPlain64{.dim = 64, .keys = 128, .fragments = 2};
inline constexpr Config kPlain128{.dim = 128, .fragments = 2};
inline constexpr Config kPlain256{.dim = 256};
inline constexpr Config kGeneral64{.dim = 64, .keys = 128, .general = true};
inline constexpr Config kGeneral128{.dim = 128, .ctas_per_sm = 3, .general = true};
inline constexpr Config kGeneral256{.dim = 256, .general = true};
inline constexpr Config kGeneral576{.dim = 576, .keys = 16, .general = true};

}  // namespace tilewright::cuda::portable
