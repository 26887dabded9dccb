// Everything that the host tells the skinny GEMM kernel.
#pragma once

#include <cuda.h>

#include "core/divisor.h"
#include "cuda/tile/shared_tile.cuh"
#include "ops/gemm/problem.h"

namespace tilewright::cuda::skinny_gemm {

inline constexpr int kMaxRows = 64;
inline constexpr int kTileColumns = 64;  ///< Of b: wgmma's M.
inline constexpr int kPanels = 2;        ///< In a stage. Each has 64 values of K.
inline constexpr int kBlockK = kPanels * kPanelColumns;
inline constexpr int kBPanelBytes = kTileColumns * kPanelRowBytes;
inline constexpr int kMaxStages = 8;
inline constexpr int kMaxSplits = 8;
inline constexpr int kBarrierBytes = 1024;
inline constexpr int kConsumerThreads = 128;
inline constexpr int kThreads = kConsumerThreads + (3 * 32);

/// A kernel is compiled for each of these heights.
constexpr int padded_rows(int rows) { return rows <= 16 ? 16 : rows <= 32 ? 32 : kMaxRows; }

/// Of each thread. Four, three or two CTAs then fit on an SM.
constexpr int registers_for(int rows) { return rows <= 16 ? 72 : rows <= 32 ? 96 : 128; }

/// Shared memory holds the barriers, the stages, and then the sums that a Reduction gathers.
struct SharedLayout {
  int stages = 0;
  int panel_bytes =
      0;  ///< The tile's columns of b, the rows of a, and a row of the norm's weights.
  int sums_start = 0, bytes = 0;
};

/// The part of a launch that can be settled without a GPU.
struct Plan {
  int splits = 1;        ///< Split-K: the CTAs of a cluster, which share a tile.
  Divisor column_tiles;  ///< In each GEMM of the batch.
  int tiles = 0;

  int segments = 1;  ///< A tile sums so many products, each with a matrix of its own.
  Divisor segment_k_blocks;

  SharedLayout shared;
  int early_k_blocks = 0;    ///< Of b, prefetched while the previous kernel still runs,
  int cycles_apart = 0;      ///< at this interval.
  int handoff_k_blocks = 0;  ///< The next kernel may start when each CTA has so many left.

  [[nodiscard]] TW_HOST_DEVICE int k_blocks() const { return segments * segment_k_blocks.value(); }
};

struct Params : Plan {
  GemmProblem problem;
  float inverse_k = 0.0F;
  CUtensorMap a;     ///< (k, row, segment, matrix)
  CUtensorMap b;     ///< (k, column in a run of eight, gate or up, run, matrix)
  CUtensorMap norm;  ///< (k)
};

}  // namespace tilewright::cuda::skinny_gemm
