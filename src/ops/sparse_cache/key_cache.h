// A paged cache of keys that all heads share, as plain data: floats, or one of DeepSeek's layouts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/divisor.h"
#include "core/host_device.h"
#include "core/strided.h"
#include "tilewright/sparse.h"

namespace tilewright {

inline constexpr int kMaxKeyDim = 576;

/// A key in a layout has three parts: e4m3 codes, their scales, and a tail of bf16 for the rotary
/// dims. Each `_at` counts bytes from the start of a page.
struct KeyFormat {
  int dim;
  int coded;        ///< The leading dims, which are e4m3.
  int group;        ///< Codes that share a scale.
  int scale_size;   ///< 4 for fp32, or 1 for e8m0.
  int token_bytes;  ///< The cache's last dimension.
  /// The scales lie between a key's codes and its tail. Otherwise they follow all the page's keys.
  bool has_inline_scales;

  [[nodiscard]] TW_HOST_DEVICE constexpr int groups() const { return coded / group; }
  [[nodiscard]] TW_HOST_DEVICE constexpr int tail_bytes() const { return 2 * (dim - coded); }
  /// With any padding.
  [[nodiscard]] TW_HOST_DEVICE constexpr int scale_bytes() const {
    return token_bytes - coded - tail_bytes();
  }

  [[nodiscard]] TW_HOST_DEVICE constexpr std::int64_t codes_at(std::int64_t row) const {
    return row * (has_inline_scales ? token_bytes : coded + tail_bytes());
  }
  [[nodiscard]] TW_HOST_DEVICE constexpr std::int64_t tail_at(std::int64_t row) const {
    return codes_at(row) + coded + (has_inline_scales ? scale_bytes() : 0);
  }
  [[nodiscard]] TW_HOST_DEVICE constexpr std::int64_t scales_at(std::int64_t row,
                                                                int page_size) const {
    return has_inline_scales ? codes_at(row) + coded : codes_at(page_size) + (row * scale_bytes());
  }
};

/// For any layout but kPlain.
TW_HOST_DEVICE constexpr KeyFormat format_of(CacheLayout layout) {
  if (layout == CacheLayout::kV32) return {576, 512, 128, 4, 656, true};
  if (layout == CacheLayout::kV4) return {512, 448, 64, 1, 584, false};
  return {128, 128, 128, 4, 132, false};
}

/// The biased exponent of the least power of two that is at least max(amax / 448, 1e-4). A power of
/// two divides exactly, and survives readers that narrow scales to bf16.
TW_HOST_DEVICE int scale_exponent(float amax) {
  constexpr int kLeast = 127 - 13;
  constexpr std::uint32_t kCarryAbove175 = 0x1FFFFF;  // 448 is 1.75 x 2^8.
  std::uint32_t bits = 0;
  std::memcpy(&bits, &amax, sizeof bits);
  return max(static_cast<int>((bits + kCarryAbove175) >> 23) - 8, kLeast);
}

/// Where a key lies.
struct Place {
  int page = 0, row = 0;
};

struct KeyCache {
  Strided tensor;  ///< By (page, row, column).
  CacheLayout layout = CacheLayout::kPlain;
  int dim = 0;
  int pages = 0;
  Divisor page_size;  ///< pages x page_size is at most kMaxLength.

  [[nodiscard]] TW_HOST_DEVICE bool is_plain() const { return layout == CacheLayout::kPlain; }
  [[nodiscard]] TW_HOST_DEVICE int slots() const { return pages * page_size.value(); }
  [[nodiscard]] TW_HOST_DEVICE Place place_of(int slot) const {
    return {.page = slot / page_size, .row = slot % page_size};
  }

  /// In a plain cache, in elements.
  [[nodiscard]] TW_HOST_DEVICE std::int64_t offset(Place place, int column = 0) const {
    return tensor.offset(place.page, 0, place.row, column);
  }

  // The rest is for the other layouts, whose pages are runs of bytes folded into rows.

  /// Whether each page is one run in memory too.
  [[nodiscard]] TW_HOST_DEVICE bool has_flat_pages() const {
    return tensor.column == 1 &&
           (page_size.value() == 1 || tensor.row == format_of(layout).token_bytes);
  }
  [[nodiscard]] TW_HOST_DEVICE std::byte* page_start(int page) const {
    return static_cast<std::byte*>(tensor.data) + (page * tensor.batch);
  }
  [[nodiscard]] TW_HOST_DEVICE std::byte& byte_at(int page, std::int64_t at) const {
    if (has_flat_pages()) return page_start(page)[at];
    const int width = format_of(layout).token_bytes;
    return page_start(page)[tensor.offset(0, 0, at / width, at % width)];
  }

  /// Whether a kernel may read each part of a key in aligned words of so many bytes.
  [[nodiscard]] bool is_aligned_to(int bytes) const {
    const int size = size_of(tensor.dtype);
    const bool rows_fit = is_plain() ? tensor.column == 1 && (tensor.row * size) % bytes == 0 &&
                                           (dim * size) % bytes == 0
                                     : has_flat_pages();
    return rows_fit && (tensor.batch * size) % bytes == 0 &&
           reinterpret_cast<std::uintptr_t>(tensor.data) % bytes == 0;
  }
};

}  // namespace tilewright
