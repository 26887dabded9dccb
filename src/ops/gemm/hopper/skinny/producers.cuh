// Lone threads feed the consumers: a loader for a, a loader for b, and a prefetcher.
#pragma once

#include <cstdint>

#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/tma.cuh"
#include "ops/gemm/hopper/skinny/storage.cuh"

namespace tilewright::cuda::skinny_gemm {

/// Fills one operand's part of every stage. load(stage, k-block, full) copies so many bytes.
template <class Load>
TW_DEVICE void fill_stages(const Plan& plan, const Tile& tile, int bytes, Load load) {
  Stage stage;
  TW_NO_UNROLL for (int number = tile.k_blocks.begin; number < tile.k_blocks.end; ++number) {
    const KBlock block(plan, number);
    ptx::Mbarrier& full = barriers().full[stage.slot];
    barriers().empty[stage.slot].wait(stage.parity ^ 1);
    full.arrive_expecting(bytes);
    ptx::pdl_wait();  // As late as can be. After the first time it costs nothing.
    load(ptx::shared_address(stage.start(plan)), block, full);
    stage.advance(plan);
  }
}

/// Calls visit(bytes into the stage, map, corner) on each box of a k-block of b. Under a gate, a
/// box of weights takes eight gates and their eight ups in turn.
template <Config C, class Visit>
TW_DEVICE void for_each_box(const Params& params, const Tile& tile, int k, int matrix,
                            Visit visit) {
  const auto corner = [&](int along) {
    return ptx::Corner{.column = along, .fourth = tile.first_column / 8, .fifth = matrix};
  };
  if constexpr (C.narrow) {
    const GemmProblem& problem = params.problem;
    visit(0, params.b, corner(narrow_gemm::code_bytes(params.weights.format, k)));
    const bool interleaved = problem.gate.layout == Gate::Layout::kInterleaved;
    const ptx::Corner in_table{.column = interleaved ? 2 * tile.first_column : tile.first_column,
                               .third = k >> problem.packing.group_shift,
                               .fourth = matrix};
    if (problem.packed()) visit(params.weights.scales_start, params.tables.scales, in_table);
    if (problem.packing.zeros != nullptr) {
      visit(params.weights.zeros_start, params.tables.zeros, in_table);
    }
  } else {
    TW_UNROLL for (int panel = 0; panel < kBlockK / kPanelColumns; ++panel) {
      visit(panel * params.shared.panel_bytes, params.b, corner(k + (panel * kPanelColumns)));
    }
  }
}

template <Config C, class Policy>
TW_DEVICE void load_b(const Params& params, const Tile& tile, const Policy& policy) {
  const int bytes = C.narrow ? params.weights.scales_start + params.weights.loaded_table_bytes
                             : kBlockK / kPanelColumns * kBPanelBytes;
  int k_blocks = 0;
  fill_stages(params, tile, bytes, [&](std::uint32_t stage, KBlock block, ptx::Mbarrier& full) {
    for_each_box<C>(params, tile, block.first_k, policy.matrix_of_b(block.segment),
                    [&](int offset, const CUtensorMap& map, ptx::Corner corner) {
                      ptx::tma_load(stage + offset, map, corner, full,
                                    ptx::CachePolicy::kEvictFirst);
                    });
    barriers().requested = ++k_blocks;
  });
}

template <Config C, class Policy>
TW_DEVICE void load_a(const Params& params, const Tile& tile, const Policy& policy) {
  constexpr auto kNormal = ptx::CachePolicy::kNormal;
  const bool normalises = !C.narrow && params.problem.norm.exists();
  const int block_k = C.narrow ? params.block_k : kBlockK;
  const int bytes = 2 * block_k * (normalises ? params.rows + 1 : params.rows);
  fill_stages(params, tile, bytes, [&](std::uint32_t stage, KBlock block, ptx::Mbarrier& full) {
    std::uint32_t to = stage + params.shared.a_start;
    _Pragma("unroll 2") for (int k = 0; k < block_k; k += kPanelColumns) {
      const ptx::Corner corner{.column = block.first_k + k,
                               .second = tile.first_row,
                               .third = block.segment,
                               .fourth = policy.matrix_of_a()};
      ptx::tma_load(to, params.a, corner, full, kNormal);
      if (normalises) {
        ptx::tma_load(to + (params.rows * kPanelRowBytes), params.norm, {.column = corner.column},
                      full, kNormal);
      }
      to += params.shared.panel_bytes;
    }
  });
}

/// Keeps memory busy while the previous kernel ends. The weights go to L2 only, where they cannot
/// go stale, so this is right even if that kernel is writing them. They are asked for at a steady
/// pace: a burst would hold up that kernel's last, urgent reads.
template <Config C, class Policy>
TW_DEVICE void prefetch_b(const Params& params, const Tile& tile, const Policy& policy) {
  const auto now = [] { return static_cast<std::uint32_t>(clock()); };
  std::uint32_t due = now();
  TW_NO_UNROLL for (int n = 0; n < min(params.early_k_blocks, tile.k_blocks.size()); ++n) {
    const KBlock block(params, tile.k_blocks.begin + n);
    const int matrix = policy.guess_matrix_of_b(block.segment);
    do {
      if (C.narrow && barriers().requested > 0) return;  // The wait is over, and a is needed.
    } while (static_cast<int>(now() - due) < 0);
    // What the loader has had may be evicted already, and would be read a second time.
    if (n < barriers().requested) continue;
    for_each_box<C>(params, tile, block.first_k, matrix,
                    [](int /*offset*/, const CUtensorMap& map, ptx::Corner corner) {
                      ptx::tma_prefetch(map, corner);
                    });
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
