// Attention's two GEMMs, Q K and P V, for one panel of rows and one KV block.
#pragma once

#include <array>
#include <cstddef>

#include "core/host_device.h"
#include "cpu/simd/register_tile.h"
#include "cpu/simd/vector.h"
#include "ops/attention/cpu/loops.h"

namespace tilewright::cpu {

template <int kKeys>
static void score_narrow(const Panel& panel, const KvBlock& keys, int first_key, float* scores) {
  const std::ptrdiff_t stride = keys.stride;
  for (int row = 0; row < panel.rows; ++row) {
    std::array<Vector, kKeys> sums{};
    for (int d = 0; d < keys.dim; d += kLanes) {
      const Vector query = load(panel.queries + (row * stride) + d);
      for (int key = 0; key < kKeys; ++key)
        sums[key] += query * load(keys.data + ((first_key + key) * stride) + d);
    }
    for (int key = 0; key < kKeys; ++key)
      scores[((first_key + key) * kLanes) + row] = stdx::reduce(sums[key]);
  }
}

static void score(const Panel& panel, const KvBlock& keys, float* scores) {
  if (panel.narrow) {
    for (int key = 0; key < keys.keys; ++key) store(0.0F, scores + (key * kLanes));
    int key = 0;
    for (; key + 4 <= keys.keys; key += 4) score_narrow<4>(panel, keys, key, scores);
    for (; key < keys.keys; ++key) score_narrow<1>(panel, keys, key, scores);
    return;
  }
  const auto chunk = [&](int d) {
    return MicroGemm{.scalars = keys.data + d,
                     .scalar_row = keys.stride,
                     .scalar_step = 1,
                     .vectors = panel.queries + (d * panel.width),
                     .result = scores,
                     .vector_step = panel.width,
                     .result_row = panel.width,
                     .rows = keys.keys,
                     .k = min(panel.chunk, keys.dim - d)};
  };
  multiply<Update::kReplace>(chunk(0), panel.width);
  for (int d = panel.chunk; d < keys.dim; d += panel.chunk)
    multiply<Update::kAdd>(chunk(d), panel.width);
}

static void accumulate(const Panel& panel, const KvBlock& values, const float* weights) {
  if (panel.narrow) {
    for (int d = 0; d < values.dim; d += kPanelVectors * kLanes) {
      multiply<Update::kRescaleRows>({.scalars = weights,
                                      .scalar_row = 1,
                                      .scalar_step = kLanes,
                                      .vectors = values.data + d,
                                      .result = panel.sums + d,
                                      .vector_step = values.stride,
                                      .result_row = values.stride,
                                      .rows = panel.rows,
                                      .k = values.keys,
                                      .rescale = panel.rescale.data()},
                                     values.dim - d);
    }
    return;
  }
  multiply<Update::kRescaleColumns>({.scalars = values.data,
                                     .scalar_row = 1,
                                     .scalar_step = values.stride,
                                     .vectors = weights,
                                     .result = panel.sums,
                                     .vector_step = panel.width,
                                     .result_row = panel.width,
                                     .rows = values.dim,
                                     .k = values.keys,
                                     .rescale = panel.rescale.data()},
                                    panel.width);
}

}  // namespace tilewright::cpu
