// a's loader, where narrow weights meet a norm. Widening leaves the consumers no time for the
// norm's weights, so this warp brings a through its registers, multiplies it by them, and sums its
// squares. As for 16-bit weights, the division waits for the epilogue.
#pragma once

#include <cstdint>

#include "cuda/ptx/dsmem.cuh"
#include "cuda/ptx/grid.cuh"
#include "ops/gemm/hopper/skinny/sums.cuh"
#include "ops/gemm/narrow/codes.cuh"

namespace tilewright::cuda::skinny_gemm {

/// For a whole warp. A lane takes one chunk of each row of a k-block.
class NormLoader {
 public:
  TW_DEVICE NormLoader(const Params& params, const Tile& tile, int matrix)
      : params_(params),
        tile_(tile),
        own_k_(kChunkSize * lane_index()),
        a_(static_cast<const BFloat16*>(params.problem.a.data) +
           (matrix * params.problem.a.batch)) {}

  TW_DEVICE void run() {
    float squares[kMaxNarrowNormRows] = {};
    Stage stage;
    ptx::pdl_wait();
    fetch(tile_.k_blocks.begin);
    TW_NO_UNROLL for (int number = tile_.k_blocks.begin; number < tile_.k_blocks.end; ++number) {
      barriers().empty[stage.slot].wait(stage.parity ^ 1);
      std::byte* panel = stage.a_panel(params_, own_k_ / kPanelColumns);
      TW_UNROLL for (int row = 0; row < kMaxNarrowNormRows; ++row) {
        if (row >= params_.rows || own_k_ >= params_.block_k) break;
        *reinterpret_cast<Values*>(panel + Panel::offset(row, own_k_ % kPanelColumns)) =
            weighed(rows_[row]);
        squares[row] += sum_of_squares(rows_[row]);
      }
      ptx::fence_async_proxy();
      __syncwarp();
      barriers().full[stage.slot].arrive(lane_index() == 0);
      stage.advance(params_);
      if (number + 1 < tile_.k_blocks.end) fetch(number + 1);
    }
    send(squares);
  }

 private:
  using Values = Chunk<BFloat16>;
  using Panel = SharedTile<8, kPanelColumns>;

  TW_DEVICE void fetch(int k_block) {
    const GemmProblem& problem = params_.problem;
    const int k = (k_block * params_.block_k) + own_k_;
    const auto load = [&](const BFloat16* row, bool exists) {
      return exists && k < problem.k ? *reinterpret_cast<const Values*>(row + k) : Values{};
    };
    weights_ = load(static_cast<const BFloat16*>(problem.norm.weight.data), true);
    TW_UNROLL for (int row = 0; row < kMaxNarrowNormRows; ++row) {
      rows_[row] = load(a_ + (row * problem.a.row), row < params_.rows);
    }
  }

  /// a * (weight + offset), with one rounding: the offset is 0 or 1.
  [[nodiscard]] TW_DEVICE Values weighed(Values values) const {
    using Pair = narrow_gemm::Pair<BFloat16>;
    const Pair offset =
        Pair::of(params_.problem.norm.weight_offset, params_.problem.norm.weight_offset);
    TW_UNROLL for (int i = 0; i < kChunkSize / 2; ++i) {
      const Pair two{values.words[i]};
      values.words[i] = two.fma({weights_.words[i]}, two * offset).bits;
    }
    return values;
  }

  /// To each CTA that owns some of the tile's columns, where its Reduction waits for them.
  TW_DEVICE void send(float (&squares)[kMaxNarrowNormRows]) const {
    TW_UNROLL for (int apart = 1; apart < 32; apart *= 2) {
      TW_UNROLL for (float& sum : squares) sum += __shfl_xor_sync(kAllLanes, sum, apart);
    }
    if (lane_index() >= min(params_.splits, 4 * params_.consumers)) return;
    static_assert(kMaxNarrowNormRows == 4);
    const float4 four{squares[0], squares[1], squares[2], squares[3]};
    if (params_.splits == 1) {  // Outside a cluster, a remote store is an illegal instruction.
      *reinterpret_cast<float4*>(gathered_sums(params_)) = four;
      barriers().sums.arrive();
    } else {
      ptx::RemoteBuffer(gathered_sums(params_), barriers().sums, lane_index())
          .store(split_index() * padded_rows(kMaxNarrowNormRows, /*narrow=*/true), four);
    }
  }

  const Params& params_;
  const Tile& tile_;
  int own_k_;
  const BFloat16* a_;
  Values weights_, rows_[kMaxNarrowNormRows];
};

}  // namespace tilewright::cuda::skinny_gemm
