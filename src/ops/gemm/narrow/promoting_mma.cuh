// A warp multiplies its 16 columns of narrow weights by mma.sync. They are its A, and the rows of a
// are its B, eight at a time. The codes go in unscaled, and each group's sums are promoted with
// their scales in fp32, so no weight is ever rounded.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/mma_sync.cuh"
#include "ops/gemm/narrow/widener.cuh"

namespace tilewright::cuda::narrow_gemm {

/// a lies in panels of 64 values of K, in swizzled lines. `Span` values of K share a promotion.
template <class Element, Format kFormat, int Rows, int BlockK, int Span>
class PromotingMma {
 public:
  TW_DEVICE PromotingMma(const GemmProblem& problem, const Layout& layout, const Place& place)
      : widener_(problem, layout, place),
        a_place_(kept(layout.bytes + (place.first_k / 64 * kPanelBytes) +
                      swizzled(lane_index() % 8, lane_index() / 8 * 16, kLineBytes))) {}

  TW_DEVICE void look_ahead(int matrix, int first_k) { widener_.look_ahead(matrix, first_k); }

  /// Calls `after_reading` early on, when look_ahead() may be called for the next k-block. What
  /// lies past `rows` or `depth` may be skipped. Those branches also keep ptxas from starting on
  /// all of a k-block at once, for which it would spill registers.
  template <class AfterReading>
  TW_DEVICE void add(const std::byte* stage, int rows, int depth, Accumulator<Rows>& totals,
                     AfterReading after_reading) {
    widener_.read(stage);
    after_reading();
    const std::uint32_t address = ptx::shared_address(stage);
    if constexpr (Rows == kBand) {
      add_band(address, depth, totals.values, [&](int chunk) { return widen(chunk); });
    } else {
      Widened all[kChunks];
      TW_UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) all[chunk] = widen(chunk);
      TW_UNROLL for (int row = 0; row < Rows; row += kBand) {
        if (row >= rows) break;
        add_band(address + (row * kLineBytes), depth, totals.values + (row / 2),
                 [&](int chunk) { return all[chunk]; });
      }
    }
  }

 private:
  static constexpr int kLineBytes = 128;
  static constexpr int kPanelBytes = Rows * kLineBytes;
  static constexpr int kChunks = BlockK / kChunkCodes;
  static constexpr int kSpanChunks = Span / kChunkCodes;
  static constexpr int kBand = min(Rows, 16);  ///< The rows that are summed at a time.

  struct Widened {
    FragmentA<kChunkCodes> codes;
    float factors[2];
  };

  [[nodiscard]] TW_DEVICE Widened widen(int chunk) {
    return {widener_.template exact<Span>(chunk),
            {widener_.template factor<Span>(chunk, 0), widener_.template factor<Span>(chunk, 1)}};
  }

  template <class Weights>
  TW_DEVICE void add_band(std::uint32_t band, int depth, float* totals, Weights weights) const {
    Accumulator<kBand> sums;
    TW_UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (kBand > 8 && chunk == 4 && depth <= 4 * kChunkCodes) break;
      if (chunk % kSpanChunks == 0) sums = {};
      Widened b = weights(chunk);
      const std::uint32_t a = band + (chunk / 2 * kPanelBytes) + (a_place_ ^ (chunk % 2 * 64));
      TW_UNROLL for (int row = 0; row < kBand; row += 8) {
        std::uint32_t eight[4];
        ptx::load_matrices(eight, a + (row * kLineBytes));
        TW_UNROLL for (int step = 0; step < 2; ++step) {
          ptx::mma_sync<Element>(sums.values + (row / 2), b.codes.step(step), eight + (2 * step));
        }
      }
      if ((chunk + 1) % kSpanChunks != 0) continue;
      TW_UNROLL for (int i = 0; i < kBand / 2; ++i) {
        totals[i] = fmaf(sums.values[i], b.factors[i / 2 % 2], totals[i]);
      }
    }
  }

  Widener<Element, kFormat, BlockK> widener_;
  int a_place_;
};

/// Calls use.operator()<format, span>(). int4's usual groups have loops of their own.
template <class Use>
TW_DEVICE void with_format_and_span(const GemmProblem& problem, Format format, Use use) {
  with_format(format, [&]<Format kFormat>() {
    if constexpr (is_int4(kFormat)) {
      if (problem.packing.group_shift >= 7) return use.template operator()<kFormat, 128>();
    }
    use.template operator()<kFormat, kFormat == Format::kNvfp4 ? 128 : kChunkCodes>();
  });
}

}  // namespace tilewright::cuda::narrow_gemm
