// A KV block in shared memory, as the cache stores it. Eight threads copy each key.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/cp_async.cuh"
#include "cuda/tile/shared_tile.cuh"
#include "ops/sparse_attention/listed_key.cuh"
#include "ops/sparse_attention/portable/plan.h"

namespace tilewright::cuda::sparse {

/// A key is cut into panels of 64 dims: first any of e4m3 codes, and then those of 16-bit values.
template <CacheLayout Layout>
struct Panels {
  static constexpr bool kIsPlain = Layout == CacheLayout::kPlain;
  static constexpr int kAll = columns_of(Layout) / kPanelColumns;
  static constexpr int kCoded = kIsPlain ? 0 : format_of(Layout).coded / kPanelColumns;
  static constexpr int kOfValues = kMaxValueDim / kPanelColumns;
  static constexpr int kScales = kIsPlain ? 0 : format_of(Layout).groups();
  /// Runs of the values' panels that share a scale, or have none.
  static constexpr int kGroups = kScales + (kCoded < kOfValues ? 1 : 0);

  static constexpr int group_of(int panel) {
    return panel < kCoded ? panel * kScales / max(kCoded, 1) : kScales;
  }
  /// In bytes.
  static constexpr int start_of(int panel) {
    return kPanelColumns * ((2 * panel) - min(panel, kCoded));
  }
};

template <CacheLayout Layout>
class KeyStage {
 public:
  using Parts = Panels<Layout>;

  /// Neighbours lie four rows apart, which puts the same panel of the two in different banks.
  [[nodiscard]] TW_DEVICE const std::byte* panel(int key, int index) const {
    return rows_[(key & ~7) + (key % 2 * 4) + (key % 8 / 2)] + Parts::start_of(index);
  }

  /// Starts to copy the thread's part of its key. Pages of codes may be aligned to only 8 bytes.
  TW_DEVICE void fetch(const KeyAddress<Layout>& key, float mark, int dim, bool is_aligned) {
    const std::uint32_t to = ptx::shared_address(panel(own_key(), 0)) + (16 * part());
    if (part() == 0) marks[own_key()] = mark;
    if constexpr (Parts::kIsPlain) {
      ptx::copy_async_strided<Parts::kAll, kPanelRowBytes, kPanelRowBytes>(
          to, key.start() + (16 * part()),
          key.exists() ? (dim - (kChunkSize * part()) + kPanelColumns - 1) / kPanelColumns : 0);
    } else {
      is_aligned ? copy<16>(to, key) : copy<8>(to, key);
      if (part() >= Parts::kScales) return;
      ptx::copy_sector_async<4>(ptx::shared_address(&scales[part()][own_key()]),
                                key.scales() + (part() * format_of(Layout).scale_size & ~3),
                                key.exists());
    }
  }

  /// Once the thread's copies have landed. It turns the word that holds an e8m0 scale into a float.
  TW_DEVICE void decode_scales() {
    if constexpr (!Parts::kIsPlain && format_of(Layout).scale_size == 1) {
      if (part() >= Parts::kScales) return;
      float& scale = scales[part()][own_key()];
      scale = e8m0_to_float((__float_as_uint(scale) >> (part() % 4 * 8)) & 0xFF);
    }
  }

  static TW_DEVICE int own_key() { return static_cast<int>(threadIdx.x / 8); }

  alignas(16) float scales[max(Parts::kScales, 1)][kBlockKeys];
  alignas(16) float marks[kBlockKeys];

 private:
  static TW_DEVICE int part() { return static_cast<int>(threadIdx.x % 8); }

  template <int Bytes>
  static TW_DEVICE void copy(std::uint32_t to, const KeyAddress<Layout>& key) {
    constexpr int kCodes = format_of(Layout).coded;
    const auto copy_chunk = [&](int place, const std::byte* from) {
      TW_UNROLL for (int i = 0; i < 16; i += Bytes) {
        ptx::copy_sector_async<Bytes>(to + place + i, from + (16 * part()) + i, key.exists());
      }
    };
    TW_UNROLL for (int first = 0; first < kCodes; first += 128) {
      if (first + (16 * part()) < kCodes) copy_chunk(first, key.start() + first);
    }
    copy_chunk(kCodes, key.tail());
  }

  /// The padding spreads eight rows of a chunk over all the banks.
  alignas(16) std::byte rows_[kBlockKeys][Parts::start_of(Parts::kAll) + 16];
};

}  // namespace tilewright::cuda::sparse
