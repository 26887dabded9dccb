// Everything that the host tells the skinny GEMM kernel.
#pragma once

#include <cuda.h>

#include "core/divisor.h"
#include "cuda/tile/shared_tile.cuh"
#include "ops/gemm/problem.h"

namespace tilewright::cuda::skinny_gemm {

inline constexpr int kMaxRows = 64;
inline constexpr int kSubtile = 64;  ///< Columns of b in one wgmma.
inline constexpr int kMaxStages = 16;
inline constexpr int kBarrierBytes = 1024;
inline constexpr int kConsumerThreads = 128;
inline constexpr int kThreads = kConsumerThreads + (3 * 32);

/// How one operator cuts up a GEMM.
struct Shape {
  int subtiles = 1;  ///< A tile has at most so many: 1 or 2.
  int splits = 1;    ///< Split-K: the CTAs of a cluster, which share a tile.

  /// A stage holds so many panels, each 64 values of K: up to 16 KB of b in either case.
  [[nodiscard]] TW_HOST_DEVICE constexpr int panels() const { return 2 / subtiles; }
  [[nodiscard]] TW_HOST_DEVICE constexpr int block_k() const { return panels() * kPanelColumns; }
};

/// Shared memory holds the barriers, the stages, and then the sums on their way to the epilogue.
struct SharedLayout {
  int stages = 0;
  int b_bytes = 0;      ///< A panel holds the tile's columns of b,
  int panel_bytes = 0;  ///< then the rows of a, then the norm's weights as one more row.
  int stage_bytes = 0;
  int sums_pitch = 0;  ///< Floats in a row of sums: the tile's, and then the sum of a's squares.
  int sums_rows = 0;   ///< From each split.
  int sums_start = 0, bytes = 0;
};

/// The part of a launch that can be settled without a GPU.
struct Plan {
  Shape shape;
  int width = 0;         ///< Of a tile, in columns of b.
  Divisor column_tiles;  ///< In each GEMM of the batch.
  int tiles = 0, workers = 0;

  /// A tile sums over `segments` products, each with a matrix of its own.
  int segments = 1;
  Divisor segment_k_blocks;
  int split_k_blocks = 0;  ///< The most that one split takes.

  SharedLayout shared;
  int early_k_blocks = 0;   ///< Of b, prefetched while the previous kernel still runs,
  int cycles_apart = 0;     ///< at this interval.
  int handoff_k_blocks = 0;  ///< The next kernel may start when so many are left.
  int k_early = 0, k_policy = 0;
};

struct Params : Plan {
  GemmProblem problem;
  CUtensorMap a;     ///< (k, row, segment, batch)
  CUtensorMap b;     ///< (k, column, gate or up, matrix)
  CUtensorMap norm;  ///< (k)
};

}  // namespace tilewright::cuda::skinny_gemm
