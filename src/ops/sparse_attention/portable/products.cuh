// One warp's part of both products, for `Tiles` x 16 heads. Codes go to the tensor cores as fp16,
// which is exact and takes one instruction a pair, and their scales are applied to sums and
// weights.
#pragma once

#include <cstdint>

#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/mma_sync.cuh"
#include "cuda/tile/float8.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/attention/softmax.cuh"
#include "ops/sparse_attention/portable/key_stage.cuh"

namespace tilewright::cuda::sparse {

inline constexpr int kDimParts = 4;

/// Q K over a quarter of the dims: two panels, and 16 dims of any ninth. A dot product may take its
/// dims in any order, so a lane's part of a head or a key is what it can load in whole vectors.
template <class Element, int Tiles, CacheLayout Layout>
class KeyProduct {
 public:
  /// `row_of(row)` gives a head of Q, or null if there is none.
  template <class RowOf>
  TW_DEVICE KeyProduct(int part, int dim, RowOf row_of) : part_(part) {
    TW_UNROLL for (int row = 0; row < 2 * Tiles; ++row) {
      const Element* head = row_of(fragment_row(lane_index(), row));
      const auto load = [&]<class Vector>(Vector /*type*/, int first) {
        return head != nullptr && first < dim ? *reinterpret_cast<const Vector*>(head + first)
                                              : Vector{};
      };
      TW_UNROLL for (int i = 0; i < 4; ++i) {
        const int in_panel =
            is_coded(i / 2) ? (16 * quad()) + (i % 2 * 8) : (8 * quad()) + (i % 2 * 32);
        const uint4 loaded = load(uint4{}, (kPanelColumns * panel(i / 2)) + in_panel);
        TW_UNROLL for (int j = 0; j < 4; ++j) {
          queries_[row / 2][i / 2].at(row % 2, (i % 2 * 8) + (2 * j)) = (&loaded.x)[j];
        }
      }
      if constexpr (kHasNinth) {
        const uint2 loaded = load(uint2{}, kMaxValueDim + in_ninth());
        ninth_[row / 2].at(row % 2, 0) = loaded.x;
        ninth_[row / 2].at(row % 2, 2) = loaded.y;
      }
    }
  }

  /// Before the first product. Each row's part of a panel of bf16 is scaled by a power of two to
  /// the top of fp16's range.
  TW_DEVICE void convert_queries() {
    TW_UNROLL for (int i = 0; i < 2; ++i) {
      if (!is_coded(i)) continue;
      TW_UNROLL for (int row = 0; row < 2 * Tiles; ++row) {
        const auto pair = [&](int j) -> std::uint32_t& {
          return queries_[row / 2][i].at(row % 2, 2 * j);
        };
        const auto low = [&](int j) { return __uint_as_float(pair(j) << 16); };
        const auto high = [&](int j) { return __uint_as_float(pair(j) & 0xFFFF0000U); };
        float largest = 0x1p-100F;
        TW_UNROLL for (int j = 0; j < 8; ++j) largest =
            fmaxf(largest, fmaxf(fabsf(low(j)), fabsf(high(j))));
        const int exponent = (__float_as_int(max_across_row(largest)) >> 23) - 14;
        const float factor = __int_as_float((254 - exponent) << 23);
        TW_UNROLL for (int j = 0; j < 8; ++j) pair(j) =
            pack<Half>(low(j) * factor, high(j) * factor);
        factors_[i][row] = __int_as_float(exponent << 23);
      }
    }
  }

  /// Adds to the scores of 16 keys.
  TW_DEVICE void run(const KeyStage<Layout>& stage, int first_key,
                     Accumulator<16> (&scores)[Tiles]) {
    is_coded(1) ? run</*EndsInCodes=*/true>(stage, first_key, scores)
                : run</*EndsInCodes=*/false>(stage, first_key, scores);
  }

 private:
  using Parts = Panels<Layout>;
  static constexpr bool kHasNinth = Parts::kAll > Parts::kOfValues;

  /// It has no branch, so that its chains of MMAs interleave.
  template <bool EndsInCodes>
  TW_DEVICE void run(const KeyStage<Layout>& stage, int first_key,
                     Accumulator<16> (&scores)[Tiles]) {
    TW_UNROLL for (int n = 0; n < 2; ++n) {
      const int key = first_key + (8 * n) + (lane_index() / 4);
      TW_UNROLL for (int i = 0; i < 2; ++i) {
        const auto* chunks = reinterpret_cast<const uint4*>(stage.panel(key, panel(i))) + quad();
        if (i == 0 ? !Parts::kIsPlain : EndsInCodes) {
          const float* scales = stage.scales[Parts::group_of(panel(i))] + first_key + (8 * n);
          add_codes(i, chunks[0], reinterpret_cast<const float2*>(scales)[quad()], scores, n);
        } else {
          TW_UNROLL for (int step = 0; step < 4; step += 2) {
            const uint4 values = chunks[2 * step];
            TW_UNROLL for (int tile = 0; tile < Tiles; ++tile) {
              add_values(queries_[tile][i].step(step), {values.x, values.y}, scores[tile], n);
              add_values(queries_[tile][i].step(step + 1), {values.z, values.w}, scores[tile], n);
            }
          }
        }
      }
      if constexpr (kHasNinth) {
        const uint2 values =
            *reinterpret_cast<const uint2*>(stage.panel(key, Parts::kOfValues) + (2 * in_ninth()));
        TW_UNROLL for (int tile = 0; tile < Tiles; ++tile)
            add_values(ninth_[tile].pairs, values, scores[tile], n);
      }
    }
  }

  static TW_DEVICE int quad() { return lane_index() % 4; }
  [[nodiscard]] TW_DEVICE int panel(int i) const { return (2 * part_) + i; }
  [[nodiscard]] TW_DEVICE int in_ninth() const { return (16 * part_) + (4 * quad()); }
  [[nodiscard]] TW_DEVICE bool is_coded(int i) const {
    return (2 * (kDimParts - 1)) + i < Parts::kCoded ||
           (!Parts::kIsPlain && panel(i) < Parts::kCoded);
  }

  TW_DEVICE void add_codes(int i, uint4 codes, float2 scales, Accumulator<16> (&scores)[Tiles],
                           int n) {
    float sums[Tiles][4] = {};
    TW_UNROLL for (int step = 0; step < 4; ++step) {
      const std::uint32_t keys[2] = {widen_pair<Half, true>((&codes.x)[step], false),
                                     widen_pair<Half, true>((&codes.x)[step], true)};
      TW_UNROLL for (int tile = 0; tile < Tiles; ++tile)
          ptx::mma_sync<Half>(sums[tile], queries_[tile][i].step(step), keys);
    }
    TW_UNROLL for (int j = 0; j < 4 * Tiles; ++j) {
      const float sum = sums[j / 4][j % 4] * (kIsHalf<Element> ? 1.0F : factors_[i][j / 2]);
      scores[j / 4].values[(4 * n) + (j % 4)] += sum * (j % 2 == 0 ? scales.x : scales.y);
    }
  }

  static TW_DEVICE void add_values(const std::uint32_t* queries, uint2 values,
                                   Accumulator<16>& scores, int n) {
    const std::uint32_t keys[2] = {Parts::kIsPlain ? values.x : from_bf16<Element>(values.x),
                                   Parts::kIsPlain ? values.y : from_bf16<Element>(values.y)};
    ptx::mma_sync<Element>(scores.values + (4 * n), queries, keys);
  }

  int part_;
  FragmentA<kPanelColumns> queries_[Tiles][2];
  FragmentA<16> ninth_[Tiles];
  float factors_[2][2 * Tiles];  ///< They undo convert_queries().
};

/// P V over one panel.
template <class Element, int Tiles, CacheLayout Layout>
class ValueProduct {
 public:
  explicit TW_DEVICE ValueProduct(int panel) : panel_(panel) {}

  TW_DEVICE void rescale(const float* factors) {
    TW_UNROLL for (int tile = 0; tile < Tiles; ++tile) {
      const Rescaling rescaling{{factors[fragment_row(lane_index(), 2 * tile)],
                                 factors[fragment_row(lane_index(), (2 * tile) + 1)]}};
      if (__any_sync(kAllLanes, rescaling.factor[0] != 1.0F || rescaling.factor[1] != 1.0F)) {
        rescaling.apply(sums_[tile]);
      }
    }
  }

  /// `weights` are pairs of keys, by head: in fp16 for codes, and otherwise of Element.
  template <int Pitch>
  TW_DEVICE void run(const KeyStage<Layout>& stage,
                     const std::uint32_t (&weights)[16 * Tiles][Pitch]) {
    const int lane = lane_index();
    const auto for_each_step = [&](auto add) {
      TW_UNROLL for (int first_key = 0; first_key < kBlockKeys; first_key += 16) {
        FragmentA<16> left[Tiles];
        TW_UNROLL for (int tile = 0; tile < Tiles; ++tile) {
          const auto& row = weights[(16 * tile) + (lane % 16)];
          ptx::load_matrices(left[tile].pairs,
                             ptx::shared_address(&row[(first_key / 2) + (lane / 16 * 4)]));
        }
        add(left, ptx::shared_address(stage.panel(first_key + (lane % 16), panel_)) + (lane & 16));
      }
    };
    is_coded()
        ? for_each_step([&](auto& left, std::uint32_t address) { add_codes(left, address); })
        : for_each_step([&](auto& left, std::uint32_t address) { add_values(left, address); });
  }

  template <int Pitch>
  TW_DEVICE void store(float (&to)[16 * Tiles][Pitch]) const {
    TW_UNROLL for (int row = 0; row < 2 * Tiles; ++row) {
      float* start = to[fragment_row(lane_index(), row)] + (kPanelColumns * panel_);
      TW_UNROLL for (int i = 0; i < Accumulator<kPanelColumns>::kPerRow; ++i) {
        const int among_codes = (i / 4 * 16) + (lane_index() % 4 * 4) + (i % 2 * 2) + (i / 2 % 2);
        start[is_coded() ? among_codes : fragment_column(lane_index(), i)] =
            sums_[row / 2].at(row % 2, i);
      }
    }
  }

 private:
  using Parts = Panels<Layout>;

  [[nodiscard]] TW_DEVICE bool is_coded() const {
    return Parts::kCoded >= Parts::kOfValues || (!Parts::kIsPlain && panel_ < Parts::kCoded);
  }

  /// ldmatrix transposes codes in pairs, so one MMA takes a chunk's even dims, and the next its
  /// odd.
  TW_DEVICE void add_codes(FragmentA<16> (&left)[Tiles], std::uint32_t address) {
    TW_UNROLL for (int column = 0; column < kPanelColumns; column += 32) {
      std::uint32_t codes[4];
      ptx::load_matrices_transposed(codes, address + column);
      TW_UNROLL for (std::uint32_t& word : codes) word = __byte_perm(word, 0, 0x3120);
      TW_UNROLL for (int n = 0; n < 4; ++n) {
        const std::uint32_t right[2] = {widen_pair<Half, true>(codes[n & 2], n % 2 == 1),
                                        widen_pair<Half, true>(codes[n | 1], n % 2 == 1)};
        TW_UNROLL for (int tile = 0; tile < Tiles; ++tile) {
          ptx::mma_sync<Half>(sums_[tile].values + (column / 2) + (4 * n), left[tile].pairs, right);
        }
      }
    }
  }

  TW_DEVICE void add_values(FragmentA<16> (&left)[Tiles], std::uint32_t address) {
    TW_UNROLL for (int column = 0; column < kPanelColumns; column += 16) {
      std::uint32_t right[4];
      ptx::load_matrices_transposed(right, address + (2 * column));
      if constexpr (!Parts::kIsPlain) {
        TW_UNROLL for (std::uint32_t& pair : right) pair = from_bf16<Element>(pair);
      }
      TW_UNROLL for (int i = 0; i < 2 * Tiles; ++i) {
        ptx::mma_sync<Element>(sums_[i / 2].values + (column / 2) + (i % 2 * 4), left[i / 2].pairs,
                               right + (i % 2 * 2));
      }
    }
  }

  int panel_;
  Accumulator<kPanelColumns> sums_[Tiles] = {};
};

}  // namespace tilewright::cuda::sparse
