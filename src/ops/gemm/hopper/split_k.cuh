// Adds up a tile that was split along K, in fp32 and always in the same order. Each warp deals only
// with the same warp of the other parts, so the sums need no layout and the block no barrier.
#pragma once

#include "cuda/tile/flag.cuh"
#include "ops/gemm/hopper/storage.cuh"
#include "ops/gemm/hopper/warp_tile.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class Handover {
 public:
  TW_DEVICE Handover(const Params& params, const Tile& tile, Seat<C> seat)
      : params_(params), rows_(uniform(tile.rows)), part_(uniform(tile.part)), seat_(seat) {}

  TW_DEVICE void give(const Sums<C>& sums) const {
    float4* to = vectors(part_);
    TW_UNROLL for (int i = 0; i < kVectors; ++i) {
      const float* values = sums.values + (4 * i);
      if (exists(i))
        __stcg(to + (32 * i), {values[kOdd], values[1 - kOdd], values[2 + kOdd], values[3 - kOdd]});
    }
    __syncwarp();
    if (lane_index() == 0) flag(part_).raise();
  }

  TW_DEVICE void take(Sums<C>& sums) const {
    const Flag given = flag(min(lane_index(), part_ - 1));
    given.wait(/*pause_ns=*/20);
    if (lane_index() < part_) given.lower();
    __syncwarp();
    TW_NO_UNROLL for (int part = 0; part < part_; ++part) {
      const float4* from = vectors(part);
      TW_UNROLL for (int first = 0; first < kVectors; first += kInFlight) {
        float4 loaded[kInFlight] = {};
        TW_UNROLL for (int i = 0; i < kInFlight; ++i) {
          if (exists(first + i)) loaded[i] = __ldcg(from + (32 * (first + i)));
        }
        TW_UNROLL for (int i = 0; i < kInFlight; ++i) {
          float* values = sums.values + (4 * (first + i));
          values[kOdd] += loaded[i].x;
          values[1 - kOdd] += loaded[i].y;
          values[2 + kOdd] += loaded[i].z;
          values[3 - kOdd] += loaded[i].w;
        }
      }
    }
  }

 private:
  static constexpr int kVectors = C.pieces * kPieceValues / 4;
  static constexpr int kInFlight = min(kVectors, 16);
  /// A vector decides which registers its values get. With pairs swapped, each fp8 sum lies in the
  /// other bank than the product that the main loop adds to it.
  static constexpr int kOdd = C.float8() ? 1 : 0;

  [[nodiscard]] TW_DEVICE bool exists(int vector) const {
    return seat_.strip_row(vector / 8, vector % 8 / 2) < rows_;
  }

  /// The parts of a tile lie `order.split` workers apart.
  [[nodiscard]] TW_DEVICE int index(int part) const {
    const int block = static_cast<int>(blockIdx.x) -
                      ((part_ - part) * params_.order.split * params_.shape.cluster);
    return (((block * params_.shape.consumers()) + seat_.consumer) * 4) + seat_.warp;
  }
  [[nodiscard]] TW_DEVICE Flag flag(int part) const {
    return {params_.flags[index(part)], params_.token};
  }
  [[nodiscard]] TW_DEVICE float4* vectors(int part) const {
    return reinterpret_cast<float4*>(params_.sums) + (index(part) * params_.part_vectors * 32) +
           ptx::fresh_lane_index();
  }

  const Params& params_;
  int rows_, part_;
  Seat<C> seat_;
};

}  // namespace tilewright::cuda::hopper_gemm
