// Attention's inner loops, and the data that they work on. simd.cpp builds them.
#pragma once

#include <array>
#include <cstdint>

#include "cpu/simd/kernels.h"

namespace tilewright::cpu {

/// A KV block's keys or values in fp32, one a row. Rows are padded with zeros to whole vectors.
struct KvBlock {
  const float* data;
  int stride, keys, dim;
};

/// A few query rows and their online softmax. Scores are stored as [key][width], with a lane for
/// each query, so that softmax never reduces across a vector.
struct Panel {
  using ByRow = std::array<float, kMaxPanelRows>;

  int rows;
  int width;  ///< `rows`, rounded up to whole vectors.

  /// Normally `queries` and `sums` are [dim][width] too. A narrow panel would leave most lanes
  /// idle, so it stores them as [row][the KV block's stride], and its GEMMs run along the head dim.
  bool narrow;
  int chunk = 128;  ///< Otherwise a score is summed in chunks of this many terms, each from zero.
  float* queries;
  float* sums;  ///< Of exp(logit - maximum) * value.

  ByRow maximum;
  ByRow total;    ///< Of exp(logit - maximum).
  ByRow rescale;  ///< What the last change of `maximum` has yet to do to `sums`.

  // Relative to the current KV block's first key.
  ByRow position, first_key, end_key;
  ByRow slope;
};

/// How a KV block's scores become logits.
struct Logits {
  float scale;
  float softcap;      ///< 0 if there is none.
  bool alibi;         ///< Whether the panel's `position` and `slope` apply.
  bool banded;        ///< Whether its `first_key` and `end_key` do.
  const float* bias;  ///< Laid out like the scores; -inf hides a key. Null if there is none.
};

enum class MaskEffect : std::uint8_t { kNone, kHidesAll, kMixed };

struct AttentionLoops {
  /// Judges a mask's [row][key] biases and, if they are mixed, lays them out like the scores.
  MaskEffect (*arrange_mask)(const Panel& panel, const float* rows, int keys, float* bias);
  /// scores = keys . queries
  void (*score)(const Panel& panel, const KvBlock& keys, float* scores);
  /// Turns scores into exp(logit - maximum), and updates `maximum`, `total` and `rescale`.
  void (*softmax)(Panel& panel, const Logits& logits, int keys, float* scores);
  /// sums = sums * rescale + weights . values
  void (*accumulate)(const Panel& panel, const KvBlock& values, const float* weights);
};

using AttentionKernels = KernelsWith<AttentionLoops>;

}  // namespace tilewright::cpu
