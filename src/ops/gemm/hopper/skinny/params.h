// Everything that the host tells the skinny GEMM kernel.
#pragma once

#include <cuda.h>

#include "core/divisor.h"
#include "cuda/tile/shared_tile.cuh"
#include "ops/gemm/hopper/narrow_source.h"
#include "ops/gemm/problem.h"
#include "ops/gemm/schedule/tiling.h"

namespace tilewright::cuda::skinny_gemm {

inline constexpr int kMaxRows = 64;
inline constexpr int kConsumerColumns = 64;  ///< Of b, for each consumer warpgroup: wgmma's M.
inline constexpr int kMaxConsumers = 4;
inline constexpr int kBlockK = 128;  ///< But see packed_block_k().
inline constexpr int kBPanelBytes = kConsumerColumns * kPanelRowBytes;
inline constexpr int kMaxPromotedRows = 16;   ///< With more, narrow weights go to wgmma.
inline constexpr int kMaxNarrowNormRows = 4;  ///< With more, a norm is quicker as its own launch.
inline constexpr int kMaxStages = 8;
inline constexpr int kMaxSplits = 8;
inline constexpr int kBarrierBytes = 1024;

/// A kernel is compiled for each of these heights.
constexpr int padded_rows(int rows, bool narrow) {
  if (narrow && rows <= 8) return 8;
  return rows <= 16 ? 16 : rows <= 32 ? 32 : kMaxRows;
}

/// Where a takes little room in a stage, that holds whole cache lines of 4-bit codes.
constexpr int packed_block_k(int rows) { return rows <= 16 ? 256 : kBlockK; }

/// Of each thread. Two to four CTAs of one consumer then fit on an SM.
constexpr int registers_for(int rows, bool narrow) {
  if (narrow) return rows <= 16 ? 80 : 96;
  return rows <= 16 ? 72 : rows <= 32 ? 96 : 128;
}

/// Narrow weights need the registers of a third, so there a's loader is also the prefetcher.
constexpr int producer_warps(bool narrow) { return narrow ? 2 : 3; }

/// How one operator cuts up a GEMM.
struct Shape {
  /// Warpgroups side by side. Only narrow weights have more than one: there, the rows of a that
  /// they share would otherwise be most of what L2 has to deliver.
  int consumers = 1;
  int splits = 1;  ///< Split-K: the CTAs of a cluster, which share a tile.

  [[nodiscard]] TW_HOST_DEVICE int columns() const { return consumers * kConsumerColumns; }
};

/// Shared memory holds the barriers, the stages, and then the sums that a Reduction gathers.
///
/// A stage has a panel of a for each 64 values of K. Narrow weights come before all those. With
/// 16-bit weights, a panel of b comes before each, and a row of the norm's weights after it.
struct SharedLayout {
  int stages = 0, stage_bytes = 0;
  int a_start = 0, panel_bytes = 0;  ///< From one panel to the next.
  int sums_start = 0, bytes = 0;
};

/// The part of a launch that can be settled without a GPU.
struct Plan : Shape {
  int rows = 0;          ///< The most that a tile has.
  Divisor column_tiles;  ///< In each GEMM of the batch.
  int tiles = 0;         ///< Of a grouped GEMM: the most that its offsets could make.

  int block_k = kBlockK;
  int segments = 1;  ///< A tile sums so many products, each with a matrix of its own.
  Divisor segment_k_blocks;
  int rounding_block = 0;  ///< If not 0, a is rounded to e4m3 in blocks so wide.

  SharedLayout shared;
  narrow_gemm::Layout weights;  ///< If they are narrow.
  int early_k_blocks = 0;       ///< Of b, prefetched while the previous kernel still runs,
  int cycles_apart = 0;         ///< at this interval.
  int handoff_k_blocks = 0;     ///< The next kernel may start when each CTA has so many left.

  gemm_schedule::Tiling tiling;  ///< Of a grouped GEMM, as is the next.
  int scatter = 1;               ///< See groups.cuh.

  [[nodiscard]] TW_HOST_DEVICE int k_blocks() const { return segments * segment_k_blocks.value(); }
};

struct Params : Plan {
  GemmProblem problem;
  float inverse_k = 0.0F;
  CUtensorMap a;     ///< (k, row, segment, matrix)
  CUtensorMap b;     ///< (k, column in a run of eight, gate or up, run, matrix)
  CUtensorMap norm;  ///< (k)
  narrow_gemm::TableMaps tables;
};

}  // namespace tilewright::cuda::skinny_gemm
