#include "ops/sparse_cache/host_key.h"

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cpu/rows.h"

namespace tilewright {
namespace {

/// Calls move(the cache's bytes, the key's, how many) for runs that are contiguous in both.
template <class Key, class Move>
void for_each_run(const KeyCache& cache, Place place, Key& key, Move move) {
  const auto part = [&](std::int64_t at, auto& own, int count) {
    const int run = cache.has_flat_pages() ? count : 1;
    for (int done = 0; done < count; done += run) {
      using Byte = std::conditional_t<std::is_const_v<Key>, const std::byte, std::byte>;
      move(&cache.byte_at(place.page, at + done), reinterpret_cast<Byte*>(own.data()) + done, run);
    }
  };
  const KeyFormat format = format_of(cache.layout);
  part(format.codes_at(place.row), key.codes, format.coded);
  part(format.tail_at(place.row), key.tail, format.tail_bytes());
  part(format.scales_at(place.row, cache.page_size.value()), key.scales, format.scale_bytes());
}

}  // namespace

CodedKey CodedKey::load(const KeyCache& cache, Place place) {
  CodedKey key;
  for_each_run(cache, place, key, [](const std::byte* stored, std::byte* own, int count) {
    std::memcpy(own, stored, count);
  });
  return key;
}

void CodedKey::store(const KeyCache& cache, Place place) const {
  for_each_run(cache, place, *this, [](std::byte* stored, const std::byte* own, int count) {
    std::memcpy(stored, own, count);
  });
}

float CodedKey::scale(const KeyFormat& format, int group) const {
  if (format.scale_size == 1) {
    return static_cast<float>(host::Float8E8M0{static_cast<std::uint8_t>(scales[group])});
  }
  float value = 0;
  std::memcpy(&value, &scales[group * sizeof value], sizeof value);
  return value;
}

void CodedKey::set_scale(const KeyFormat& format, int group, int exponent) {
  if (format.scale_size == 1) {
    scales[group] = static_cast<std::byte>(exponent);
  } else {
    const std::int32_t bits = exponent << host::kFloatMantissa;
    std::memcpy(&scales[group * sizeof bits], &bits, sizeof bits);
  }
}

std::vector<double> reference::load_key(const KeyCache& cache, Place place) {
  std::vector<double> values(cache.dim);
  if (cache.is_plain()) {
    for (int d = 0; d < cache.dim; ++d)
      values[d] = host::load(cache.tensor, cache.offset(place, d));
    return values;
  }
  const KeyFormat format = format_of(cache.layout);
  const CodedKey key = CodedKey::load(cache, place);
  for (int d = 0; d < format.coded; ++d) {
    values[d] = double{key.scale(format, d / format.group)} * static_cast<float>(key.codes[d]);
  }
  for (int d = format.coded; d < format.dim; ++d) {
    values[d] = static_cast<float>(key.tail[d - format.coded]);
  }
  return values;
}

void cpu::read_key(const KeyCache& cache, Place place, const Kernels& kernels, float* to) {
  if (cache.is_plain()) {
    kernels.read(row_of(cache.tensor, cache.offset(place), cache.dim), to);
    return;
  }
  const KeyFormat format = format_of(cache.layout);
  CodedKey key = CodedKey::load(cache, place);
  kernels.read({key.codes.data(), DType::kFloat8E4M3, 1, format.coded}, to);
  kernels.read({key.tail.data(), DType::kBFloat16, 1, format.dim - format.coded},
               to + format.coded);
  for (int group = 0; group < format.groups(); ++group) {
    scale_by(key.scale(format, group), to + (group * format.group), format.group);
  }
}

}  // namespace tilewright
