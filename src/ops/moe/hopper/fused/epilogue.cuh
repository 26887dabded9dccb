// Finishes a tile, 64 rows at a time. The sums are rounded and transposed into the tile's last
// stage, whose weights are spent. Half a warp then holds a row of a slab, which is one scale block.
#pragma once

#include <cstdint>

#include "ops/gemm/activation.cuh"
#include "ops/moe/hopper/fused/mainloop.cuh"
#include "ops/moe/hopper/fused/rounding.cuh"

namespace tilewright::cuda::fused_moe {

template <class C>
class Epilogue {
 public:
  TW_DEVICE Epilogue(const Params& params, const Tile& tile, std::byte* stage, int warp)
      : product_(params.products[tile.product]),
        tile_(tile),
        staged_(*reinterpret_cast<Staged*>(stage)),
        warp_(warp) {}

  TW_DEVICE void run(Sums<C>& sums) const {
    if (product_.bias.data != nullptr) add_bias(sums);
    TW_NO_UNROLL for (int first = 0; first < tile_.rows; first += kRows) {
      Front front[kSlabs];
      take_front(sums, front);
      if (tile_.product == kUp) apply_gate(product_, front[0].values, front[1].values);
      if (kIsHalf<Value> && product_.row_weights != nullptr) weigh(first, front);
      sync_consumers();
      stage(0, front[0]);
      if (tile_.product == kDown) stage(1, front[1]);
      sync_consumers();
      store(first, 0);
      if (tile_.product == kDown) store(first, 1);
    }
    ptx::fence_async_proxy();
  }

 private:
  static constexpr int kRows = 64;
  using Value = C::Value;
  using Front = Accumulator<kRows>;
  using Staged = SharedTile<kRows, kSlabs * kSlabColumns>;

  TW_DEVICE void add_bias(Sums<C>& sums) const {
    TW_UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      float terms[2];
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        const int column = min(tile_.column + (tile_.product == kUp ? 0 : slab * kSlabColumns) +
                                   (16 * warp_) + fragment_row(ptx::fresh_lane_index(), half),
                               product_.out_columns() - 1);
        const int of_b = tile_.product == kDown ? column
                         : slab == 0            ? product_.gate_column(column)
                                                : product_.up_column(column);
        terms[half] = load_float(product_.bias, product_.bias.offset(tile_.expert, 0, of_b));
      }
      sums[slab].for_each([&](float& sum, int half, int /*i*/) { sum += terms[half]; });
    }
  }

  /// A loop cannot index registers, so the other rows move up.
  static TW_DEVICE void take_front(Sums<C>& sums, Front (&front)[kSlabs]) {
    TW_UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      TW_UNROLL for (int i = 0; i < C::kMostRows / 2; ++i) {
        (i < kRows / 2 ? front[slab].values[i] : sums[slab].values[i - (kRows / 2)]) =
            sums[slab].values[i];
      }
    }
  }

  TW_DEVICE void weigh(int first, Front (&front)[kSlabs]) const {
    const int lane = ptx::fresh_lane_index();
    TW_UNROLL for (int i = 0; i < Front::kPerRow; ++i) {
      const float weight =
          product_.row_weights[tile_.row + min(first + fragment_column(lane, i), tile_.rows - 1)];
      TW_UNROLL for (int nth = 0; nth < 2 * kSlabs; ++nth) front[nth / 2].at(nth % 2, i) *= weight;
    }
  }

  TW_DEVICE void stage(int slab, const Front& front) const {
    const int lane = ptx::fresh_lane_index();
    const std::uint32_t address =
        staged_.address() + Staged::offset((lane & 7) + (lane >> 4 << 3),
                                           (slab * kSlabColumns) + (16 * warp_) + (lane & 8));
    TW_UNROLL for (int row = 0; row < kRows; row += 16) {
      std::uint32_t pairs[4];
      TW_UNROLL for (int i = 0; i < 4; ++i) {
        const float* values = front.values + (row / 2) + (2 * i);
        pairs[i] = pack<Value>(values[0], values[1]);
      }
      ptx::store_matrices_transposed(address + (row * kPanelRowBytes), pairs);
    }
  }

  TW_DEVICE void store(int first, int slab) const {
    const int lane = ptx::fresh_lane_index();
    const int in_tile = (slab * kSlabColumns) + (lane % 16 * kChunkSize);
    const int column = tile_.column + in_tile;
    const Matrix& out = product_.out;
    TW_UNROLL for (int step = 0; step < kRows; step += 2 * kConsumerWarps) {
      if (first + step + (2 * warp_) >= tile_.rows) break;
      const int own = step + (2 * warp_) + (lane / 16);
      const int row = tile_.row + first + own;
      const bool exists = first + own < tile_.rows && column < product_.out_columns();
      const auto chunk = std::bit_cast<Chunk<Value>>(staged_.chunk(own, in_tile));
      if (C::kFloat8 && tile_.product == kUp) {
        store_rounded(chunk, out, product_.rounding.scale, row, column, product_.out_columns(),
                      exists);
      } else if (exists) {
        chunk_at<Value>(out, row, column) = chunk;
      }
    }
  }

  const GemmProblem& product_;
  const Tile& tile_;
  Staged& staged_;
  int warp_;  ///< Among all the consumers'.
};

}  // namespace tilewright::cuda::fused_moe
