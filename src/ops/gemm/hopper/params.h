// Everything that the host tells the Hopper GEMM kernel.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

#include "cuda/tile/tile_counter.h"
#include "ops/gemm/hopper/boxes.h"
#include "ops/gemm/hopper/config.h"
#include "ops/gemm/hopper/narrow_source.h"
#include "ops/gemm/problem.h"
#include "ops/gemm/schedule/tiling.h"

namespace tilewright::cuda::hopper_gemm {

using gemm_schedule::PersistentOrder;
using gemm_schedule::Split;
using gemm_schedule::Tile;
using gemm_schedule::Tiling;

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
  bool once = false;        ///< No other tile needs it, so L2 may evict it first.
  int fetched_bytes = 128;  ///< Of a row, by a miss in L2.
  int early_k_blocks = 0;   ///< Prefetched into L2 while the previous kernel still runs (PDL).
};

/// All that one loader needs.
struct Source : Reading {
  int mn_shift = 0;       ///< 1 if half a box's columns are gates, and half their ups.
  bool mn_major = false;  ///< M or N is contiguous, and not K.
  bool batched = false;
  int row_bytes = 128;  ///< In a stage. MN-major gates and ups lie apart, in rows of half that.
  CUtensorMap map, last_map;  ///< `last_map` has the shorter box of Boxing.
};

enum Side : std::uint8_t { kA, kB };

TW_HOST_DEVICE bool has_block_scales(const GemmProblem& problem) {
  return problem.a_scale.varies_with_k() || problem.b_scale.varies_with_k();
}

/// Whether the epilogue applies the scale. The mainloop applies only those that vary with K.
TW_HOST_DEVICE bool is_for_epilogue(const OperandScale& scale) {
  return scale.data != nullptr && !scale.varies_with_k();
}

/// Whether int32 sums get a bias, c or ReLU, which must not pass through floats.
TW_HOST_DEVICE bool has_exact_terms(const GemmProblem& problem) {
  return problem.is_exact() && (problem.bias.data != nullptr || problem.c.data != nullptr ||
                                problem.activation == Activation::kRelu);
}

/// The part of a launch that can be settled without a GPU, and that the cost model reads.
struct Plan {
  Shape shape;
  Tiling tiling;
  PersistentOrder order;
  SharedLayout shared;
  narrow_gemm::Layout weights;  ///< b's part of a stage, if it is narrow.
  int workers = 0;
  int opening_k_blocks = 0;  ///< Loaders ask for no more until the first stage is full.
  Reading of_a, of_b;
  bool spreads = false;  ///< CTAs go to the GPCs in turn, for the L2 bandwidth of them all.
  bool out_is_aligned = false;
  bool tma_store = false;         ///< Tiles leave by TmaStore,
  bool gate_store = false;        ///< or by GateStore,
  bool word_store = false;        ///< or by store_words(), or else by DirectStore.
  bool stages_c = false;          ///< TmaStore adds c.
  bool has_tensor_scale = false;  ///< alpha or scales, and each is one number for a whole GEMM.
  /// Scales, weights or a bias by row or column, and alpha with them.
  bool has_broadcasts = false;
  bool has_line_scales = false;    ///< Those are only fp32 scales, and b's are aligned pairs.
  bool has_elementwise = false;    ///< Any other c, or an activation.
  bool has_narrow_scales = false;  ///< In bf16 or e8m0.
  int partial_vectors = 0;  ///< The 16-byte vectors that a thread stores of a split's partial.

  /// Each warp of each split but the last has a flag, and room for its partial accumulators.
  [[nodiscard]] TW_HOST_DEVICE int split_k_flags() const {
    return order.partials() * shape.cluster * shape.consumers() * 4;
  }
};

struct Params : Plan {
  GemmProblem problem;
  Source sources[2];
  CUtensorMap out_map;
  narrow_gemm::TableMaps tables;
  std::uint64_t token = 0;                   ///< What a raised flag holds.
  TileCounterWords* tile_counter = nullptr;  ///< Only for grouped GEMMs.
  std::uint64_t* flags = nullptr;            ///< Only for split-K, as are the partials.
  std::byte* partials = nullptr;

  [[nodiscard]] TW_HOST_DEVICE bool gathers() const { return problem.a_rows != nullptr; }
};

using Kernel = void (*)(Params);

}  // namespace tilewright::cuda::hopper_gemm
