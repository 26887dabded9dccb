// The mainloop, by tcgen05. One thread issues a tile's MMAs into one of two accumulators in tensor
// memory, and the consumers fetch the result. So a tile's epilogue runs beside the next tile's
// MMAs.
//
// As on Hopper it computes the tile's transpose: M is the CTA's 128 columns of b, and N is the
// tile's rows of a. The height, the type and the layouts are operands of the instruction here, so
// one loop serves them all.
#pragma once

#include "cuda/tile/tensor_memory.cuh"
#include "ops/gemm/hopper/stages.cuh"

namespace tilewright::cuda::blackwell_gemm {

using hopper_gemm::Accumulators;
using hopper_gemm::barriers;
using hopper_gemm::Config;
using hopper_gemm::kSubtile;
using hopper_gemm::Params;
using hopper_gemm::Tile;

inline constexpr Config kConfig{.subtiles = 4, .tcgen05 = true};
inline constexpr int kAccumulators = 2;
inline constexpr int kConsumerWarps = 8;

/// What lies in shared memory before the stages.
struct Header {
  hopper_gemm::Barriers common;
  StageBarriers<kAccumulators> of_accumulators;
  tcgen05::Allocation<tcgen05::kColumns> allocation;

  [[nodiscard]] TW_DEVICE tcgen05::Address accumulator(int slot) const {
    return allocation.first().at(0, slot * kConfig.subtiles * kSubtile);
  }
};
static_assert(sizeof(Header) <= hopper_gemm::SharedLayout::kBarrierBytes);

TW_DEVICE Header& header() { return *reinterpret_cast<Header*>(hopper_gemm::shared_memory()); }

/// The thread that issues MMAs.
class Issuer : hopper_gemm::Stages {
 public:
  using Stages::Stages;

  /// Returns when the consumers have done with tensor memory.
  TW_DEVICE void run() {
    for (unsigned n = 0;; ++n) {
      const Tile tile = barriers().wait_for_tile(n);
      if (tile.rows == 0) break;
      barriers().release_tile(params_, n, true);
      if (tile.k_blocks > 0) multiply(tile);
    }
    TW_UNROLL for (int i = 0; i < kAccumulators; ++i, accumulator_.advance())
        wait_for_accumulator();
  }

 private:
  TW_DEVICE void wait_for_accumulator() const {
    tcgen05::wait(header().of_accumulators.empty[accumulator_.slot], accumulator_.parity ^ 1);
  }

  TW_DEVICE void multiply(const Tile& tile) {
    const int step = params_.tiling.row_step;
    wait_for_accumulator();
    TW_NO_UNROLL for (int k_block = 0; k_block < tile.k_blocks; ++k_block, advance()) {
      tcgen05::wait(full(), parity_);
      tcgen05::multiply<kConfig.block_k()>(
          {.result = header().accumulator(accumulator_.slot),
           .a = operand(hopper_gemm::kB, params_.shared.a_bytes),
           .b = operand(hopper_gemm::kA, 0),
           .columns = (tile.rows + step - 1) & -step,
           .is_half = params_.problem.a.dtype == DType::kFloat16,
           .add = k_block > 0,
           .depth = params_.problem.k - (k_block * kConfig.block_k())});
      tcgen05::commit(all().empty[slot_], params_.shape.cluster);
    }
    tcgen05::commit(header().of_accumulators.full[accumulator_.slot]);
    accumulator_.advance();
  }

  [[nodiscard]] TW_DEVICE tcgen05::SharedOperand operand(hopper_gemm::Side side, int offset) const {
    return {.address = address() + offset,
            .panel_bytes = hopper_gemm::kSubtileBytes,
            .mn_major = params_.sources[side].mn_major};
  }

  RingCursor<kAccumulators> accumulator_;
};

/// A consumer warp's part: it takes its 16 lanes of an accumulator into the registers where wgmma
/// would have left them, and frees the accumulator at once.
class Mainloop {
 public:
  using WarpTile = hopper_gemm::WarpTile<kConfig>;

  /// The epilogue wants consumer c's warp w to hold lanes from 64 c + 16 w. A warp can reach only
  /// its own quarter of the lanes, so the warps are renumbered: a consumer is no warpgroup here.
  static TW_DEVICE WarpTile warp_tile(int warpgroup) {
    const int lane = uniform(tcgen05::fragment_lane(warpgroup));
    return {.consumer = lane / kSubtile, .warp = lane / 16 % 4};
  }

  TW_DEVICE Mainloop(const Params& /*params*/, WarpTile warp_tile)
      : lane_(warp_tile.column(0) + (16 * warp_tile.warp)) {}

  TW_DEVICE void run(const Tile& tile, Accumulators<kConfig>& acc) {
    const int rows = uniform(tile.rows);
    StageBarriers<kAccumulators>& guards = header().of_accumulators;
    tcgen05::wait(guards.full[accumulator_.slot], accumulator_.parity);
    const tcgen05::Address first = header().accumulator(accumulator_.slot).at(lane_, 0);
    TW_UNROLL for (int row = 0; row < kConfig.subtiles * kSubtile; row += 16) {
      Accumulator<16> part{};
      if (row < rows) tcgen05::load(part, first.at(0, row));
      TW_UNROLL for (int i = 0; i < 8; ++i) acc.values[(row / 2) + i] = part.values[i];
    }
    tcgen05::hand_over(guards.empty[accumulator_.slot]);
    accumulator_.advance();
  }

 private:
  int lane_;
  RingCursor<kAccumulators> accumulator_;
};

}  // namespace tilewright::cuda::blackwell_gemm
