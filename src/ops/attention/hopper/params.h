// Everything that the host tells a Hopper attention kernel.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "ops/attention/schedule/job.h"
#include "ops/attention/schedule/mask_rows.h"

namespace tilewright::cuda::hopper {

using schedule::kWarpgroupTileRows;
using schedule::Masking;
using schedule::Shaping;
using schedule::Tile;

/// How TMA clips a packed request. It clips only at the ends of an axis, so the row axis is given
/// this length, and each request is addressed as its last rows. The request axis has a stride of
/// one row as well, and its coordinate, the request's end, moves those rows to where the request
/// lies. The address is then kPackedRowAxis rows too high, which the wrap axis takes off again: its
/// stride is kWrapBytes less a row, and kPackedRowAxis x kWrapBytes overflows 64 bits to zero.
inline constexpr int kPackedRowAxis = 1 << 30;
inline constexpr std::int64_t kWrapBytes = std::int64_t{1} << 34;

/// For Transport::kGathered, where a request is one query, and its keys are the entries of its
/// lists.
struct Lists {
  Indices last_lengths;  ///< Of the last list, if it has any. Its entries start at `last_start`.
  int last_start = 0;
  Strided max_logits;  ///< As the LSE. Only for a launch that is not split.
};

struct Params : schedule::Job {
  CUtensorMap q, out;       ///< (column, head, query, request, wrap)
  CUtensorMap k, v;         ///< (column, key, head, request or page, wrap)
  float scale = 1.0F;       ///< problem.scale
  float scale_log2 = 1.0F;  ///< The same, for exp2.
  bool biased = false;      ///< ALiBi or a float tree adds to the logits.
  schedule::MaskRows mask_rows;
  Lists lists;

  /// Tiles come from the plan or, if all requests are alike and none is split, from `order`.
  bool planned = false;
  schedule::TileOrder order;
  bool dynamic = false;   ///< Workers take items from the tile counter, or else by order.dealt().
  bool is_short = false;  ///< Planned items are dealt, and looked up 32 at a time.

  bool boxed_queries = false;  ///< A warpgroup tile of Q is a box: whole queries, or part of one.
  bool boxed_output = false;   ///< The same for a warp's 16 rows of the output.
  Divisor page_size;
  int box_keys = 0;  ///< Keys in a TMA box of PagedLoader; 0 if pages are too small.
};

}  // namespace tilewright::cuda::hopper
