// Everything that the host tells the decode kernel.
#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "ops/attention/problem.h"

namespace tilewright::cuda::decode {

inline constexpr int kBlockKeys = 16;   ///< A warp takes so many at once: the M of an MMA.
inline constexpr int kPackedHeads = 8;  ///< Query heads that share those keys: its N.
inline constexpr int kMaxWarps = 8;
inline constexpr int kMaxSplits = 8;
inline constexpr int kMaxTokens = 256;

/// Where a key's row starts in either cache, in chunks of 16 bytes.
using Slot = std::uint32_t;
inline constexpr Slot kNoSlot = ~Slot{0};  ///< Its page is outside the pool.

/// Floats from one head's partial result to the next. The padding spreads them over the banks.
constexpr int partial_pitch(int dim) { return dim + 4; }

// With few requests, the kernel takes as long as one warp's instructions do. So it addresses its
// tensors through these, whose offsets have 32 bits.

/// A tensor of aligned rows. Strides count chunks of 16 bytes.
struct Rows {
  void* data = nullptr;
  std::uint32_t page = 0, head = 0, row = 0;
};

/// An index tensor. Strides count words of 32 bits.
struct Words {
  const std::int32_t* data = nullptr;
  std::uint32_t row = 0, column = 0;
  bool wide = false;

  /// A value that does not fit comes out negative, and so is as wrong as it was.
  [[nodiscard]] TW_HOST_DEVICE int at(int r, int c = 0) const {
    const std::int32_t* words = data + ((r * row) + (c * column));
    const std::int32_t low = words[0];
    return wide && words[1] != 0 ? -1 : low;
  }
};

struct Params {
  AttentionProblem attention;
  Rows q, out;
  Rows cache;  ///< The keys'. The values' has the same strides.
  Words cu_seqlens_q, kv_lens, block_table;
  int group_size = 1;
  Divisor packs;  ///< Of query heads, in a token.
  Divisor packs_per_kv_head;
  Divisor page_size;
  int split_shift = 0;  ///< log2 of the CTAs in a cluster, which split the keys.
  int warp_shift = 0;   ///< log2 of a CTA's warps, which split them again.
  float scale = 1.0F;
  int early_blocks = 0;    ///< Each warp prefetches so many while the previous kernel still runs.
  int handoff_blocks = 0;  ///< The next kernel may start when each warp has so many left.

  [[nodiscard]] TW_HOST_DEVICE int splits() const { return 1 << split_shift; }
  [[nodiscard]] TW_HOST_DEVICE int warps() const { return 1 << warp_shift; }
  /// The cluster's warps, which each have a partial result.
  [[nodiscard]] TW_HOST_DEVICE int partials() const { return splits() << warp_shift; }
};

}  // namespace tilewright::cuda::decode
