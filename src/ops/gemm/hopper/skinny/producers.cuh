// Three lone threads feed the consumer: a loader for a, a loader for b, and a prefetcher.
#pragma once

#include <cstdint>

#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/tma.cuh"
#include "ops/gemm/hopper/skinny/storage.cuh"

namespace tilewright::cuda::skinny_gemm {

/// Calls visit(tile, segment, k) on each of this CTA's k-blocks, for as long as it returns true.
template <Shape S, class Visit>
TW_DEVICE void for_each_k_block(const Plan& plan, Visit visit) {
  const Range own = own_k_blocks(plan);
  TW_NO_UNROLL for (int number = worker_index(); number < plan.tiles; number += plan.workers) {
    const Tile tile(plan, number);
    TW_NO_UNROLL for (int k_block = own.begin; k_block < own.end; ++k_block) {
      const int k = k_block % plan.segment_k_blocks * S.block_k();
      if (!visit(tile, k_block / plan.segment_k_blocks, k)) return;
    }
  }
}

/// Fills one operand's part of every stage. load(...) issues the copies for one panel.
template <Shape S, class Load>
TW_DEVICE void fill_stages(const Plan& plan, int panel_rows, Load load) {
  Stage stage;
  for_each_k_block<S>(plan, [&](const Tile& tile, int segment, int k) {
    ptx::Mbarrier& full = barriers().full[stage.slot];
    barriers().empty[stage.slot].wait(stage.parity ^ 1);
    full.arrive_expecting(S.panels() * panel_rows * kPanelRowBytes);
    TW_UNROLL for (int panel = 0; panel < S.panels(); ++panel) {
      load(ptx::shared_address(stage.start(plan)) + (panel * plan.shared.panel_bytes), tile,
           segment, k + (panel * kPanelColumns), full);
    }
    stage.advance(plan);
    return true;
  });
}

/// Under a gate in halves, a box takes half its columns from the gates and half from the ups.
TW_DEVICE ptx::Corner corner_of_b(const Params& params, const Tile& tile, int k, int matrix) {
  const int shift = params.problem.gate.layout == Gate::Layout::kHalves ? 1 : 0;
  return {.column = k, .second = tile.column_tile * (params.width >> shift), .fourth = matrix};
}

template <Shape S, class Policy>
TW_DEVICE void load_b(const Params& params, const Policy& policy) {
  fill_stages<S>(params, params.width,
                 [&](std::uint32_t to, const Tile& tile, int segment, int k, ptx::Mbarrier& full) {
                   const int matrix = policy.matrix_of_b(tile.batch, segment);
                   ptx::tma_load(to, params.b, corner_of_b(params, tile, k, matrix), full,
                                 params.k_policy & 1 ? ptx::CachePolicy::kNormal : ptx::CachePolicy::kEvictFirst);
                 });
}

template <Shape S, class Policy>
TW_DEVICE void load_a(const Params& params, const Policy& policy) {
  const GemmProblem& problem = params.problem;
  const bool normalises = problem.norm.exists();
  fill_stages<S>(
      params, problem.rows + (normalises ? 1 : 0),
      [&](std::uint32_t to, const Tile& tile, int segment, int k, ptx::Mbarrier& full) {
        to += params.shared.b_bytes;
        ptx::tma_load(to, params.a,
                      {.column = k, .third = segment, .fourth = policy.matrix_of_a(tile.batch)},
                      full, ptx::CachePolicy::kNormal);
        if (!normalises) return;
        ptx::tma_load(to + (problem.rows * kPanelRowBytes), params.norm, {.column = k}, full,
                      ptx::CachePolicy::kNormal);
      });
}

/// Keeps memory busy while the previous kernel ends. The weights go to L2 only, where they cannot
/// go stale, so this is right even if that kernel is writing them. They are asked for at the rate
/// at which memory delivers: a burst would hold up that kernel's last, urgent reads.
template <Shape S, class Policy>
TW_DEVICE void prefetch_b(const Params& params, const Policy& policy) {
  int left = params.early_k_blocks;
  auto due = static_cast<std::uint32_t>(clock());
  for_each_k_block<S>(params, [&](const Tile& tile, int segment, int k) {
    if (left-- == 0) return false;
    const int matrix = policy.guess_matrix_of_b(tile.batch, segment);
    while (static_cast<int>(static_cast<std::uint32_t>(clock()) - due) < 0) continue;
    TW_UNROLL for (int panel = 0; panel < S.panels(); ++panel) {
      const ptx::Corner c = corner_of_b(params, tile, k + (panel * kPanelColumns), matrix);
      if (params.k_policy & 2) {
        asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4, %5}], %6;"
               :: "l"(&params.b), "r"(c.column), "r"(c.second), "r"(c.third), "r"(c.fourth), "r"(c.fifth), "l"(static_cast<std::uint64_t>(ptx::CachePolicy::kEvictFirst)) : "memory");
      } else
      ptx::tma_prefetch(params.b, c);
    }
    due += params.cycles_apart;
    return true;
  });
}

/// For a whole warp. Every CTA needs the norm's weights, so each fetches a few of them.
TW_DEVICE void prefetch_norm(const Params& params, int lane) {
  const GemmProblem& problem = params.problem;
  const int k = ((lane * params.workers) + worker_index()) * kPanelColumns;
  if (!problem.norm.exists() || k >= problem.k) return;
  ptx::prefetch(static_cast<const std::uint16_t*>(problem.norm.weight.data) + k);
}

}  // namespace tilewright::cuda::skinny_gemm
