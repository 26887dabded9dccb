// Gathers a KV block into a shared tile of 16-bit values. Eight threads share a key, and each moves
// one chunk of every panel. A key that does not exist becomes zeros, and its slot is never read.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "cuda/ptx/cp_async.cuh"
#include "cuda/tile/float8.cuh"
#include "cuda/tile/shared_tile.cuh"
#include "ops/sparse_attention/listed_key.cuh"

namespace tilewright::cuda::sparse {

TW_DEVICE int own_column() { return static_cast<int>(threadIdx.x % 8) * kChunkSize; }

/// Starts to copy the thread's part of a row of 16-bit values. Columns from `width` on are zeros.
template <class Tile>
TW_DEVICE void copy_own_row(Tile& tile, int row, const Strided& tensor, std::int64_t offset,
                            int width) {
  ptx::copy_async_strided<Tile::kPanels, Tile::kPanelBytes, kPanelRowBytes>(
      tile.address() + Tile::offset(row, own_column()),
      static_cast<const std::uint16_t*>(tensor.data) + offset + own_column(),
      (width - own_column() + kPanelColumns - 1) / kPanelColumns);
}

/// A coded key waits in registers while the KV block before it is multiplied, and is widened on its
/// way to shared memory.
template <class Element, CacheLayout Layout>
class KeyLoader {
 public:
  template <class Tile>
  TW_DEVICE void start(const ListedKey& key, Tile& /*tile*/, int /*row*/) {
    constexpr KeyFormat kFormat = format_of(Layout);
    const std::byte* page = key.cache.page_start(key.place.page);
    const auto read = [&](auto& words, std::int64_t at, int step) {
      const auto* from = reinterpret_cast<const uint2*>(page + at);
      TW_UNROLL for (uint2& word : words) {
        word = key.exists() ? *from : uint2{};
        from += step;
      }
    };
    const int row = key.place.row;
    read(codes_, kFormat.codes_at(row) + own_column(), kPanelColumns / sizeof(uint2));
    read(tail_, kFormat.tail_at(row) + (2 * own_column()), 1);
    read(scales_, kFormat.scales_at(row, key.cache.page_size.value()), 1);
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

template <class Element>
class KeyLoader<Element, CacheLayout::kPlain> {
 public:
  template <class Tile>
  TW_DEVICE void start(const ListedKey& key, Tile& tile, int row) {
    copy_own_row(tile, row, key.cache.tensor, key.cache.offset(key.place),
                 key.exists() ? key.cache.dim : 0);
  }
};

}  // namespace tilewright::cuda::sparse
