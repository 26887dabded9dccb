// A CTA's tiles of Q, K and V in shared memory, and a warp's two GEMMs with them.
#pragma once

#include <cstdint>

#include "cuda/ptx/mma_sync.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/attention/portable/config.h"
#include "ops/attention/portable/shared_tile.cuh"

namespace tilewright::cuda::portable {

template <class Element, Config kConfig>
class Tiles {
  static constexpr int kKeys = kConfig.keys;
  static constexpr int kFragments = kConfig.fragments;
  static constexpr int kValueDim = kConfig.value_dim();

 public:
  using Scores = Accumulator<kKeys>[kFragments];
  using Probabilities = FragmentA<kKeys>[kFragments];
  using Output = Accumulator<kValueDim>[kFragments];

  /// Adds Q K to the scores, for the warp whose rows start at `first_row`.
  TW_DEVICE void multiply_q_k(int first_row, Scores& scores) const {
    TW_UNROLL for (int step = 0; step < kConfig.dim / 16; ++step) {
      std::uint32_t left[kFragments][4];
      TW_UNROLL for (int f = 0; f < kFragments; ++f) q.read_left(left[f], first_row, f, step);
      TW_UNROLL for (int square = 0; square < kKeys / 16; ++square) {
        std::uint32_t right[4];
        k.read_right_transposed(right, square, step);
        TW_UNROLL for (int f = 0; f < kFragments; ++f) multiply(scores[f], square, left[f], right);
      }
    }
  }

  /// Adds P V to the output.
  TW_DEVICE void multiply_p_v(Probabilities& probabilities, Output& output) const {
    TW_UNROLL for (int step = 0; step < kKeys / 16; ++step) {
      TW_UNROLL for (int square = 0; square < kValueDim / 16; ++square) {
        std::uint32_t right[4];
        v.read_right(right, step, square);
        TW_UNROLL for (int f = 0; f < kFragments; ++f) {
          multiply(output[f], square, probabilities[f].step(step), right);
        }
      }
    }
  }

  SharedTile<Element, kConfig.rows(), kConfig.dim> q;
  SharedTile<Element, kKeys, kConfig.dim> k;
  SharedTile<Element, kKeys, kValueDim> v;

 private:
  /// Adds the MMA of two 16 x 16 squares to 16 columns of an accumulator.
  template <int Columns>
  static TW_DEVICE void multiply(Accumulator<Columns>& sum, int square, const std::uint32_t* left,
                                 const std::uint32_t* right) {
    ptx::mma_sync<Element>(sum.values + (8 * square), left, right);
    ptx::mma_sync<Element>(sum.values + (8 * square) + 4, left, right + 2);
  }
};

}  // namespace tilewright::cuda::portable
