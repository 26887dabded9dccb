// Brings a key of codes into a shared tile of 16-bit values. Eight threads share it, and each moves
// one chunk of every panel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/tile/float8.cuh"
#include "cuda/tile/shared_tile.cuh"
#include "ops/sparse_attention/listed_key.cuh"

namespace tilewright::cuda::sparse {

TW_DEVICE int own_column() { return static_cast<int>(threadIdx.x % 8) * kChunkSize; }

/// A coded key waits in registers while the KV block before it is multiplied, and is widened on its
/// way to shared memory.
template <class Element, CacheLayout Layout>
class KeyLoader {
 public:
  TW_DEVICE void start(const KeyAddress<Layout>& key) {
    const auto read = [&](auto& words, const std::byte* start, int step) {
      const auto* from = reinterpret_cast<const uint2*>(start);
      TW_UNROLL for (uint2& word : words) {
        word = key.exists() ? __ldca(from) : uint2{};
        from += step;
      }
    };
    read(codes_, key.start() + own_column(), kPanelColumns / sizeof(uint2));
    read(tail_, key.tail() + (2 * own_column()), 1);
    read(scales_, key.scales(), 1);
  }

  template <class Tile>
  TW_DEVICE void finish(Tile& tile, int row) const {
    const auto chunk_in = [&](int panel) -> uint4& {
      return tile.chunk(row, (panel * kPanelColumns) + own_column());
    };
    TW_UNROLL for (int panel = 0; panel < kCodedPanels; ++panel) {
      const auto [low, high] = codes_[panel];
      const float scale = scale_of(panel);
      chunk_in(panel) = {dequantize(low, false, scale), dequantize(low, true, scale),
                         dequantize(high, false, scale), dequantize(high, true, scale)};
    }
    chunk_in(kCodedPanels) = {from_bf16<Element>(tail_[0].x), from_bf16<Element>(tail_[0].y),
                              from_bf16<Element>(tail_[1].x), from_bf16<Element>(tail_[1].y)};
  }

 private:
  static constexpr int kCodedPanels = format_of(Layout).coded / kPanelColumns;
  static_assert(format_of(Layout).tail_bytes() == kPanelRowBytes);

  [[nodiscard]] TW_DEVICE float scale_of(int panel) const {
    constexpr KeyFormat kFormat = format_of(Layout);
    const int at = panel * kPanelColumns / kFormat.group * kFormat.scale_size;
    const std::uint32_t word = at % 8 < 4 ? scales_[at / 8].x : scales_[at / 8].y;
    return kFormat.scale_size == 4 ? __uint_as_float(word)
                                   : e8m0_to_float((word >> (at % 4 * 8)) & 0xFF);
  }

  static TW_DEVICE std::uint32_t dequantize(std::uint32_t word, bool high, float scale) {
    const std::uint32_t halves = widen_pair<Half, /*IsE4M3=*/true>(word, high);
    const float2 pair = __half22float2(reinterpret_cast<const __half2&>(halves));
    return pack<Element>(pair.x * scale, pair.y * scale);
  }

  uint2 codes_[kCodedPanels];
  uint2 tail_[2];
  uint2 scales_[format_of(Layout).scale_bytes() / sizeof(uint2)];
};

}  // namespace tilewright::cuda::sparse
