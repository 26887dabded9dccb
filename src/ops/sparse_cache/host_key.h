// One key of a cache, on the host.
#pragma once

#include <array>
#include <vector>

#include "core/floats.h"
#include "cpu/simd/kernels.h"
#include "ops/sparse_cache/key_cache.h"

namespace tilewright {

/// An aligned copy of a key's parts, from a cache that is not plain.
struct CodedKey {
  std::array<host::Float8E4M3, 512> codes;
  std::array<host::BFloat16, 64> tail;
  std::array<std::byte, 16> scales{};

  static CodedKey load(const KeyCache& cache, Place place);
  void store(const KeyCache& cache, Place place) const;

  [[nodiscard]] float scale(const KeyFormat& format, int group) const;
  /// To 2^(exponent - 127).
  void set_scale(const KeyFormat& format, int group, int exponent);
};

namespace reference {
/// Its true values.
std::vector<double> load_key(const KeyCache& cache, Place place);
}  // namespace reference

namespace cpu {
/// Its true values, in fp32.
void read_key(const KeyCache& cache, Place place, const Kernels& kernels, float* to);
}  // namespace cpu

}  // namespace tilewright
