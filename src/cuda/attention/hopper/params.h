// Everything that the host tells a Hopper attention kernel.
#pragma once

#include <cuda.h>

#include "core/attention_problem.h"
#include "cuda/attention/hopper/plan.h"
#include "cuda/attention/hopper/work.h"

namespace tilewright::cuda {
struct Denominator;
}

namespace tilewright::cuda::hopper {

/// Results over a share of a row's keys, each normalised by itself.
struct Partials {
  float* values = nullptr;              ///< [rows, value_dim]
  Denominator* denominators = nullptr;  ///< [rows]
  int rows = 0;                         ///< The room that there is. With none, nothing is split.
};

/// What the planner, the main kernel and the merge of shares all go by.
struct Job {
  AttentionProblem problem;
  Tiling tiling;
  int workers = 0;  ///< Clusters in the main kernel.
  /// If there is one, workers claim items from its counter. If not, tiles are dealt in advance.
  Plan* plan = nullptr;
  Partials partials;
};

struct Params : Job {
  CUtensorMap q, out;  ///< (column, head, query, request)
  CUtensorMap k, v;    ///< (column, key, head, request or page)
  float scale = 1.0F;       ///< problem.scale
  float scale_log2 = 1.0F;  ///< The same, for exp2.

  /// Tiles come from the plan or, if all requests are alike and none is split, from `order`.
  bool planned = false;
  TileOrder order;

  Divisor page_size;
  int box_keys = 0;  ///< Keys in a TMA box under Transport::kRows; 0 if pages are too small.
};

}  // namespace tilewright::cuda::hopper
