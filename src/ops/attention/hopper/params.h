// Everything that the host tells a Hopper attention kernel.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "ops/attention/problem.h"
#include "ops/attention/schedule/split_kv.h"
#include "ops/attention/schedule/tiling.h"

namespace tilewright::cuda {
struct Denominator;
}

namespace tilewright::cuda::hopper {

/// TMA clips a box only at the ends of an axis, so a packed request is placed where the row axis
/// ends, which is here. The request axis steps by one row as well, and moves the request's end to
/// its true address. That leaves this many rows too many. The wrap axis takes them off again: its
/// stride is 2^34 bytes less a row, and this many of those overflow 64 bits to just the right sum.
inline constexpr int kPackedRowAxis = 1 << 30;
inline constexpr std::int64_t kWrapBytes = std::int64_t{1} << 34;

/// Results over a share of a row's keys, each normalised by itself.
struct Partials : PartialRoom {
  float* values = nullptr;              ///< [rows, value_dim]
  Denominator* denominators = nullptr;  ///< [rows]
};

/// What the planner, the main kernel and the merge of shares all go by.
struct Job {
  AttentionProblem problem;
  Tiling tiling;
  int workers = 0;  ///< Clusters in the main kernel.
  Plan* plan = nullptr;
  Partials partials;
  std::uint64_t token = 0;  ///< For the flag of the plan's claims.
};

struct Params : Job {
  CUtensorMap q, out;       ///< (column, head, query, request, wrap)
  CUtensorMap k, v;         ///< (column, key, head, request or page, wrap)
  float scale = 1.0F;       ///< problem.scale
  float scale_log2 = 1.0F;  ///< The same, for exp2.
  bool shaped = false;      ///< needs_shaping(problem)

  /// Tiles come from the plan or, if all requests are alike and none is split, from `order`.
  bool planned = false;
  TileOrder order;
  bool claims = false;  ///< Workers take items from the plan's counter, or are dealt them.

  bool boxed_queries = false;  ///< A strip is a box of Q: whole queries, or part of one.
  bool boxed_output = false;   ///< So are a warp's 16 rows of the output.
  Divisor page_size;
  int box_keys = 0;  ///< Keys in a TMA box under Transport::kRows; 0 if pages are too small.
};

}  // namespace tilewright::cuda::hopper
