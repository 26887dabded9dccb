// The mainloop for narrow weights. It is that of 16-bit ones, but that wgmma's A comes through
// registers: one half of a k-block is widened while the MMAs of the other run.
#pragma once

#include <type_traits>

#include "cuda/tile/warpgroup.cuh"
#include "ops/gemm/hopper/stages.cuh"
#include "ops/gemm/hopper/warp_tile.cuh"
#include "ops/gemm/narrow/widener.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class NarrowMainloop {
 public:
  TW_DEVICE NarrowMainloop(const Params& params, WarpTile<C> warp_tile)
      : params_(params), warp_tile_(warp_tile), stages_(params, warp_tile) {}

  TW_DEVICE void run(const Tile& tile, Accumulators<C>& acc) {
    ptx::discard(acc.values);
    narrow_gemm::with_format(params_.weights.format, [&]<narrow_gemm::Format kFormat>() {
      if constexpr (narrow_gemm::can_round<Element>(kFormat)) {
        Widener<kFormat> widener(params_.problem, params_.weights, place(tile));
        widener.look_ahead(tile.batch, tile.first_k_block * C.block_k());
        fit<kFormat>(widener, tile, uniform(tile.rows), acc);
      }
    });
  }

 private:
  using Element = std::conditional_t<C.input == Input::kFloat16, Half, BFloat16>;
  template <narrow_gemm::Format kFormat>
  using Widener = narrow_gemm::Widener<Element, kFormat, C.block_k()>;

  /// Under a gate in halves, a table has the CTA's gates and then its ups.
  [[nodiscard]] TW_DEVICE narrow_gemm::Place place(const Tile& tile) const {
    const int shift = params_.sources[kB].mn_shift;
    const int first = first_column(params_, tile) >> shift;
    narrow_gemm::Place place{.first_line = warp_tile_.column(0) + (16 * warp_tile_.warp)};
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      const int line = (16 * warp_tile_.warp) + fragment_row(ptx::fresh_lane_index(), half);
      const int in_order = params_.gate_store ? without_gate_runs(line) : line;
      const int side = shift * in_order / (kSubtile / 2);
      const int along = (warp_tile_.column(0) >> shift) + in_order - (side * kSubtile / 2);
      place.in_table[half] = (side * params_.shape.columns / 2) + along;
      place.in_b[half] =
          min(first + along + (side * params_.problem.columns / 2), params_.problem.columns - 1);
    }
    return place;
  }

  /// Runs the loop of the least height that holds the rows.
  template <narrow_gemm::Format kFormat, int Rows = kSubtile>
  TW_DEVICE void fit(Widener<kFormat>& widener, const Tile& tile, int rows, Accumulators<C>& acc) {
    if constexpr (Rows < C.subtiles * kSubtile) {
      if (rows > Rows) return fit<kFormat, Rows + C.row_step()>(widener, tile, rows, acc);
    }
    loop<kFormat, Rows>(widener, tile, acc);
  }

  template <narrow_gemm::Format kFormat, int Rows>
  TW_DEVICE void loop(Widener<kFormat>& widener, const Tile& tile, Accumulators<C>& acc) {
    // MMAs that run on into the next k-block gain some 4%. But if too many loops have those, ptxas
    // fails to place their registers, and serialises every wgmma. So only the commonest do.
    constexpr bool kRunsOn = narrow_gemm::is_int4(kFormat) && Rows % 128 == 0;
    const int k_blocks = uniform(tile.k_blocks);
    const int matrix = tile.batch;
    const int first_k = tile.first_k_block * C.block_k();
    int previous = 0;
    int k_block = 0;
    TW_NO_UNROLL do {
      const Descriptor a = stages_.a();
      stages_.wait_until_full();
      widener.read(shared_memory() + params_.shared.stage(stages_.slot()) + params_.shared.a_bytes);
      widener.look_ahead(matrix, first_k + ((k_block + 1) * C.block_k()));
      TW_UNROLL for (int chunk = 0; chunk < widener.kChunks; ++chunk) {
        FragmentA<kChunkCodes> b = widener.rounded(chunk);
        ptx::pin(b.pairs);
        ptx::wgmma_fence();
        TW_UNROLL for (int i = 0; i < 2; ++i) {
          const int step = (2 * chunk) + i;
          ptx::Wgmma<Rows>::template issue<kIsHalf<Element>, false>(
              acc.values, b.step(i), a.at(32 * step), step > 0 || k_block > 0);
        }
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();
        if (kRunsOn && chunk == 0) stages_.release(previous, k_block > 0);
      }
      previous = stages_.slot();
      if constexpr (!kRunsOn) {
        ptx::wgmma_wait<0>();
        stages_.release(previous);
      }
      stages_.advance();
    }
    while (++k_block < k_blocks);
    ptx::wgmma_wait<0>();
    ptx::pin(reinterpret_cast<float (&)[Rows / 2]>(acc.values));
    if constexpr (kRunsOn) stages_.release(previous);
  }

  const Params& params_;
  WarpTile<C> warp_tile_;
  ConsumerStages stages_;
};

}  // namespace tilewright::cuda::hopper_gemm
