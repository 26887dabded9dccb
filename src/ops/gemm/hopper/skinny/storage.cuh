// A CTA's shared memory, and its share of the work.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/barrier.cuh"
#include "ops/gemm/hopper/skinny/params.h"

namespace tilewright::cuda::skinny_gemm {

/// A compiled kernel.
struct Config {
  int rows = 16;
  bool narrow = false;  ///< It widens weights of 4 or 8 bits.

  [[nodiscard]] TW_DEVICE int consumer_warps(const Plan& plan) const {
    return narrow ? 4 * plan.consumers : 4;
  }
};

struct Barriers {
  ptx::Mbarrier full[kMaxStages], empty[kMaxStages];
  ptx::Mbarrier sums;      ///< Counts the bytes that the splits send.
  volatile int requested;  ///< The k-blocks of b that its loader has asked for.

  /// For a whole warp.
  TW_DEVICE void init(int lane, int consumer_warps) {
    constexpr int kLoaders = 2;
    if (lane < kMaxStages) {
      full[lane].init(kLoaders);
      empty[lane].init(consumer_warps);
    }
    if (lane == 0) {
      sums.init(1);
      requested = 0;
    }
    ptx::fence_mbarrier_init();
  }
};
static_assert(sizeof(Barriers) <= kBarrierBytes);

TW_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(1024) std::byte memory[];
  return memory;
}

TW_DEVICE Barriers& barriers() { return *reinterpret_cast<Barriers*>(shared_memory()); }

/// One role's place in the ring of stages.
struct Stage {
  int slot = 0;
  std::uint32_t parity = 0;

  [[nodiscard]] TW_DEVICE std::byte* start(const Plan& plan) const {
    return shared_memory() + kBarrierBytes + (slot * plan.shared.stage_bytes);
  }
  /// Of 16-bit weights.
  [[nodiscard]] TW_DEVICE std::byte* b_panel(const Plan& plan, int panel) const {
    return start(plan) + (panel * plan.shared.panel_bytes);
  }
  [[nodiscard]] TW_DEVICE std::byte* a_panel(const Plan& plan, int panel) const {
    return b_panel(plan, panel) + plan.shared.a_start;
  }
  TW_DEVICE void advance(const Plan& plan) {
    if (++slot == plan.shared.stages) {
      slot = 0;
      parity ^= 1;
    }
  }
};

// The grid is (split, tile), and a cluster is one tile's splits.
TW_DEVICE int split_index() { return static_cast<int>(blockIdx.x); }
TW_DEVICE int tile_index() { return static_cast<int>(blockIdx.y); }

struct Tile {
  int batch;  ///< Or the group.
  int first_row = 0, rows;
  int first_column;  ///< Of the output.
  Range k_blocks;    ///< This split's, counted through all the segments.
  int segments;

  explicit TW_DEVICE Tile(const Params& params)
      : batch(tile_index() / params.column_tiles), rows(params.rows) {
    first_column = tile_index() % params.column_tiles * out_columns(params);
    take_segments(params, params.segments);
  }

  /// A Policy may leave out the last ones. A split may then have no k-block.
  TW_DEVICE void take_segments(const Params& params, int count) {
    const int shift = __ffs(params.splits) - 1;
    const int all = count * params.segment_k_blocks.value();
    segments = count;
    k_blocks = {.begin = (split_index() * all) >> shift,
                .end = ((split_index() + 1) * all) >> shift};
  }

  static TW_DEVICE int out_columns(const Params& params) {
    return params.problem.gated() ? params.columns() / 2 : params.columns();
  }

  /// The first column of the output that a consumer's warp computes.
  [[nodiscard]] TW_DEVICE int column_of(const Params& params, int warp) const {
    return first_column + (warp * (params.problem.gated() ? 8 : 16));
  }

  /// The column of b behind either of a thread's rows of wgmma's result. They lie in two runs of
  /// eight: neighbours, or gates and their ups. Past b's edge, they repeat earlier ones.
  [[nodiscard]] TW_DEVICE int column_of_b(const Params& params, int warp, int run) const {
    const GemmProblem& problem = params.problem;
    const int column = column_of(params, warp) + static_cast<int>(threadIdx.x % 32 / 4);
    if (!problem.gated()) return min(column + (8 * run), problem.columns - 1);
    const int inside = min(column, problem.out_columns() - 1);
    return run == 0 ? problem.gate_column(inside) : problem.up_column(inside);
  }
};

struct KBlock {
  int segment, first_k;

  TW_DEVICE KBlock(const Plan& plan, int number)
      : segment(number / plan.segment_k_blocks),
        first_k(number % plan.segment_k_blocks * plan.block_k) {}
};

}  // namespace tilewright::cuda::skinny_gemm
