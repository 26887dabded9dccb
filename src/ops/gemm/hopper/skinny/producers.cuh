// Three lone threads feed the consumer: a loader for a, a loader for b, and a prefetcher.
#pragma once

#include <cstdint>

#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/tma.cuh"
#include "ops/gemm/hopper/skinny/storage.cuh"

namespace tilewright::cuda::skinny_gemm {

struct KBlock {
  int segment, first_k;

  TW_DEVICE KBlock(const Plan& plan, int number)
      : segment(number / plan.segment_k_blocks),
        first_k(number % plan.segment_k_blocks * kBlockK) {}
};

/// Fills one operand's rows of every stage. load(to, segment, k, full) copies those of one panel.
template <class Load>
TW_DEVICE void fill_stages(const Plan& plan, const Tile& tile, int rows, Load load) {
  Stage stage;
  TW_NO_UNROLL for (int number = tile.k_blocks.begin; number < tile.k_blocks.end; ++number) {
    const KBlock block(plan, number);
    ptx::Mbarrier& full = barriers().full[stage.slot];
    barriers().empty[stage.slot].wait(stage.parity ^ 1);
    full.arrive_expecting(kPanels * rows * kPanelRowBytes);
    ptx::pdl_wait();  // As late as can be. After the first time it costs nothing.
    TW_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
      load(ptx::shared_address(stage.b_panel(plan, panel)), block.segment,
           block.first_k + (panel * kPanelColumns), full);
    }
    stage.advance(plan);
  }
}

/// Under a gate, a box takes eight gates and their eight ups in turn.
TW_DEVICE ptx::Corner corner_of_b(const Tile& tile, int k, int matrix) {
  return {.column = k, .fourth = tile.first_column / 8, .fifth = matrix};
}

template <class Policy>
TW_DEVICE void load_b(const Params& params, const Tile& tile, const Policy& policy) {
  int panels = 0;
  fill_stages(params, tile, kTileColumns,
              [&](std::uint32_t to, int segment, int k, ptx::Mbarrier& full) {
                ptx::tma_load(to, params.b, corner_of_b(tile, k, policy.matrix_of_b(segment)), full,
                              ptx::CachePolicy::kEvictFirst);
                barriers().requested = ++panels / kPanels;
              });
}

template <class Policy>
TW_DEVICE void load_a(const Params& params, const Tile& tile, const Policy& policy) {
  constexpr auto kNormal = ptx::CachePolicy::kNormal;
  const int rows = params.problem.rows;
  const bool normalises = params.problem.norm.exists();
  fill_stages(params, tile, normalises ? rows + 1 : rows,
              [&](std::uint32_t to, int segment, int k, ptx::Mbarrier& full) {
                const ptx::Corner corner{
                    .column = k, .third = segment, .fourth = policy.matrix_of_a()};
                to += kBPanelBytes;
                ptx::tma_load(to, params.a, corner, full, kNormal);
                to += rows * kPanelRowBytes;
                if (normalises) ptx::tma_load(to, params.norm, {.column = k}, full, kNormal);
              });
}

/// Keeps memory busy while the previous kernel ends. The weights go to L2 only, where they cannot
/// go stale, so this is right even if that kernel is writing them. They are asked for at a steady
/// pace: a burst would hold up that kernel's last, urgent reads.
template <class Policy>
TW_DEVICE void prefetch_b(const Params& params, const Tile& tile, const Policy& policy) {
  const auto now = [] { return static_cast<std::uint32_t>(clock()); };
  std::uint32_t due = now();
  TW_NO_UNROLL for (int n = 0; n < min(params.early_k_blocks, tile.k_blocks.size()); ++n) {
    const KBlock block(params, tile.k_blocks.begin + n);
    const int matrix = policy.guess_matrix_of_b(block.segment);
    while (static_cast<int>(now() - due) < 0) continue;
    // What the loader has had may be evicted already, and would be read a second time.
    if (n < barriers().requested) continue;
    TW_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
      ptx::tma_prefetch(params.b,
                        corner_of_b(tile, block.first_k + (panel * kPanelColumns), matrix));
    }
    due += params.cycles_apart;
  }
}

/// For a whole warp. Every CTA needs the norm's weights, so each fetches a few of them.
TW_DEVICE void prefetch_norm(const Params& params, int lane) {
  const GemmProblem& problem = params.problem;
  const int k = ((lane * params.tiles) + tile_index()) * kPanelColumns;
  if (!problem.norm.exists() || k >= problem.k) return;
  ptx::prefetch(static_cast<const std::uint16_t*>(problem.norm.weight.data) + k);
}

}  // namespace tilewright::cuda::skinny_gemm
