// Everything that the host tells a Hopper product.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

#include "cuda/tile/tile_counter.h"
#include "ops/gemm/hopper/boxes.h"
#include "ops/gemm/hopper/config.h"
#include "ops/gemm/problem.h"
#include "ops/gemm/schedule/tiling.h"

namespace tilewright::cuda::hopper_gemm {

/// Shared memory holds the barriers, then the stages, then each consumer's staging area.
struct SharedLayout {
  static constexpr int kBarrierBytes = 1024;

  int stages = 0;
  int a_bytes = 0, stage_bytes = 0;  ///< A stage holds a's tile, then b's.
  int staging_bytes = 0;
  int consumers = 0;

  [[nodiscard]] TW_HOST_DEVICE int stage(int slot) const {
    return kBarrierBytes + (slot * stage_bytes);
  }
  [[nodiscard]] TW_HOST_DEVICE int staging(int consumer) const {
    return stage(stages) + (consumer * staging_bytes);
  }
  [[nodiscard]] TW_HOST_DEVICE int bytes() const { return staging(consumers); }
};

/// How an operand travels to the stages.
struct Reading : Boxing {
  bool once = false;     ///< No other tile needs it, so L2 may drop it.
  int early_blocks = 0;  ///< Prefetched before the previous kernel has ended.
};

/// All that one loader needs.
struct Source : Reading {
  int line_shift = 0;       ///< 1 if a box takes 32 columns from the gates, and 32 from the ups.
  bool transposed = false;  ///< Lines are contiguous, and not K.
  bool batched = false;
  CUtensorMap map, last_map;
};

enum Side : std::uint8_t { kA, kB };

TW_HOST_DEVICE bool has_block_scales(const GemmProblem& problem) {
  return problem.a_scale.varies_with_depth() || problem.b_scale.varies_with_depth();
}

/// The main loop applies only the scales of blocks.
TW_HOST_DEVICE bool is_left_over(const OperandScale& scale) {
  return scale.data != nullptr && !scale.varies_with_depth();
}

/// What can be settled without a GPU.
struct Plan {
  Shape shape;
  Tiling tiling;
  DenseOrder order;
  SharedLayout shared;
  int workers = 0;
  int opening_blocks = 0;  ///< A launch asks for no more until its first has come.
  Reading of_a, of_b;
  bool spreads = false;  ///< Over the GPCs.
  bool out_is_aligned = false;
  bool plain = false;            ///< It ends in the plain epilogue.
  bool has_factor = false;       ///< alpha or scales, which are the same for a whole product.
  bool has_line_terms = false;   ///< Scales, weights or a bias, by row or column. With the factor.
  bool has_value_terms = false;  ///< c, or an activation.
  bool has_narrow_scales = false;  ///< In bf16 or e8m0.
  int part_vectors = 0;  ///< The 16-byte vectors that a thread hands over in a split tile.

  /// Each warp of each part but the last has a flag, and room for its sums.
  [[nodiscard]] TW_HOST_DEVICE int handovers() const {
    return order.split * (order.parts - 1) * shape.cluster * shape.consumers() * 4;
  }
};

struct Params : Plan {
  GemmProblem problem;
  Source sources[2];
  CUtensorMap out_map;
  std::uint64_t token = 0;  ///< What a raised flag holds.
  TileCounterWords* claims = nullptr;
  std::uint64_t* flags = nullptr;
  std::byte* sums = nullptr;
};

}  // namespace tilewright::cuda::hopper_gemm
