// One KV block's step of the online softmax, with a lane for each query.
//
// Logits are rounded and stored before their maximum is subtracted, and they stay in natural units.
// Folding the scale into the subtraction would leave a residue at huge logits, and folding log2(e)
// into the scale would overflow at a mask of the lowest finite float.
#pragma once

#include <array>
#include <cstddef>

#include "core/host_device.h"
#include "cpu/simd/vector.h"
#include "ops/attention/cpu/loops.h"

namespace tilewright::cpu {

static MaskEffect arrange_mask(const Panel& panel, const float* rows, int keys, float* bias) {
  const int count = panel.rows * keys;
  int zeros = 0;
  int hidden = 0;
  for (int i = 0; i < count; ++i) {
    zeros += rows[i] == 0 ? 1 : 0;
    hidden += rows[i] == -kInfinity ? 1 : 0;
  }
  if (zeros == count) return MaskEffect::kNone;
  if (hidden == count) return MaskEffect::kHidesAll;

  const std::ptrdiff_t width = panel.width;
  for (int lane = 0; lane < width; lane += kLanes) {
    // Idle lanes repeat the last row.
    std::array<const float*, kLanes> starts;
    for (int i = 0; i < kLanes; ++i)
      starts[i] = rows + (std::ptrdiff_t{keys} * min(lane + i, panel.rows - 1));
    for (int key = 0; key < keys; ++key) {
      store(Vector([&](auto i) { return starts[i][key]; }), bias + (key * width) + lane);
    }
  }
  return MaskEffect::kMixed;
}

/// Turns one vector's column of scores into logits, and returns the largest.
template <bool kPlain>
static Vector make_logits(const Panel& panel, const Logits logits, int lane, int keys,
                          float* scores) {
  const Vector position = load(&panel.position[lane]);
  const Vector slope = load(&panel.slope[lane]);
  const Vector first_key = load(&panel.first_key[lane]);
  const Vector end_key = load(&panel.end_key[lane]);
  const std::ptrdiff_t width = panel.width;
  Vector maximum = -kInfinity;
  for (int key = 0; key < keys; ++key) {
    const std::ptrdiff_t offset = (key * width) + lane;
    Vector x = load(scores + offset) * logits.scale;
    if constexpr (!kPlain) {
      const Vector column = static_cast<float>(key);
      if (logits.softcap != 0) x = logits.softcap * vector_tanh(x / logits.softcap);
      if (logits.alibi) x -= slope * larger(position - column, column - position);
      if (logits.bias != nullptr) {
        const Vector bias = load(logits.bias + offset);
        x = select(bias == -kInfinity, bias, x + bias);
      }
      if (logits.banded) x = select(column < first_key || column >= end_key, -kInfinity, x);
    }
    store(x, scores + offset);
    maximum = larger(maximum, x);
  }
  return maximum;
}

static void softmax(Panel& panel, const Logits& logits, int keys, float* scores) {
  const bool plain =
      logits.softcap == 0 && !logits.alibi && logits.bias == nullptr && !logits.banded;
  const std::ptrdiff_t width = panel.width;
  for (int lane = 0; lane < width; lane += kLanes) {
    const Vector previous = load(&panel.maximum[lane]);
    const Vector maximum =
        larger(previous, plain ? make_logits<true>(panel, logits, lane, keys, scores)
                               : make_logits<false>(panel, logits, lane, keys, scores));

    // A row that has seen no key yet must not compute -inf - -inf.
    const Vector origin = select(maximum == -kInfinity, 0.0F, maximum);
    Vector total = 0.0F;
    for (int key = 0; key < keys; ++key) {
      float* logit = scores + (key * width) + lane;
      const Vector weight = vector_exp(load(logit) - origin);
      store(weight, logit);
      total += weight;
    }

    const Vector rescale = vector_exp(previous - origin);
    store(maximum, &panel.maximum[lane]);
    store(rescale, &panel.rescale[lane]);
    store((load(&panel.total[lane]) * rescale) + total, &panel.total[lane]);
  }
}

}  // namespace tilewright::cpu
