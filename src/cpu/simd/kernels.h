// The inner loops of the CPU back end, as a table of functions for each instruction set.
//
// Only these loops are built with wide instructions. Their code all has internal linkage, and calls
// nothing that is not inlined, so the linker can never hand a wide copy of a shared function to
// code that runs on an older processor.
#pragma once

#include <array>
#include <cstdint>

#include "tilewright/gemm.h"
#include "tilewright/tensor.h"

namespace tilewright::cpu {

/// Vectors across a panel. Three by four accumulators and their operands fill 16 registers.
inline constexpr int kPanelVectors = 3;
inline constexpr int kMaxLanes = 16;
inline constexpr int kMaxPanelRows = kPanelVectors * kMaxLanes;

/// Elements of a caller's tensor.
struct Row {
  void* data;
  DType dtype;
  std::int64_t stride;
  int count;
};

/// Keys or values in fp32, one a row. Rows are padded with zeros to whole vectors.
struct Block {
  const float* data;
  int stride, keys, dim;
};

/// Part of a product's operand. Rows are padded with zeros to whole vectors.
template <class T>
struct SliceOf {
  const T* data;
  std::int64_t stride;
  int rows, columns;
};
using Slice = SliceOf<float>;

/// The most rows of b in `add_products`.
inline constexpr int kProductDepth = 128;
/// `add_dots` takes b's rows this many at a time.
inline constexpr int kDotColumns = 4;

/// With no more rows than this, a product is bound by reading b, and nothing is worth packing.
inline constexpr int kFewRows = 8;

/// A few query rows and their running softmax. Scores are stored as [key][width], with a lane for
/// each query, so that softmax never reduces across a vector.
struct Panel {
  using ByRow = std::array<float, kMaxPanelRows>;

  int rows;
  int width;  ///< `rows`, rounded up to whole vectors.

  /// Normally `queries` and `sums` are [dim][width] too. A narrow panel would leave most lanes
  /// idle, so it stores them as [row][the block's stride], and its products run along the head dim.
  bool narrow;
  int chunk = 128;  ///< Otherwise a score is summed in chunks of this many terms, each from zero.
  float* queries;
  float* sums;  ///< Of exp(logit - maximum) * value.

  ByRow maximum;
  ByRow total;    ///< Of exp(logit - maximum).
  ByRow rescale;  ///< What the last change of `maximum` has yet to do to `sums`.

  // Relative to the current block's first key.
  ByRow position, first_key, end_key;
  ByRow slope;
};

/// How a block's dot products become logits.
struct Logits {
  float scale;
  float softcap;      ///< 0 if there is none.
  bool alibi;         ///< Whether the panel's `position` and `slope` apply.
  bool banded;        ///< Whether its `first_key` and `end_key` do.
  const float* bias;  ///< Laid out like the scores; -inf hides a key. Null if there is none.
};

enum class MaskEffect : std::uint8_t { kNone, kHidesAll, kMixed };

struct Kernels {
  int lanes;

  /// Converts to fp32. A finite fp64 value stays finite, and a bool becomes a bias: 0 or -inf.
  void (*read)(const Row& from, float* to);
  void (*write)(const float* from, const Row& to);

  /// Judges a mask's [row][key] biases and, if they are mixed, lays them out like the scores.
  MaskEffect (*arrange_mask)(const Panel& panel, const float* rows, int keys, float* bias);
  /// scores = keys . queries
  void (*score)(const Panel& panel, const Block& keys, float* scores);
  /// Turns scores into exp(logit - maximum), and updates `maximum`, `total` and `rescale`.
  void (*softmax)(Panel& panel, const Logits& logits, int keys, float* scores);
  /// sums = sums * rescale + weights . values
  void (*accumulate)(const Panel& panel, const Block& values, const float* weights);

  /// sums += a b. Each row of `sums` has room for whole vectors.
  void (*add_products)(const Slice& a, const Slice& b, float* sums, int stride);
  /// sums += a b^T
  void (*add_dots)(const Slice& a, const Slice& b, float* sums, int stride);
  /// The same for few rows, with b where the caller keeps it: fp32 or bf16, and not yet in a cache.
  void (*stream_dots)(const Slice& a, const SliceOf<void>& b, DType dtype, float* sums, int stride);
  /// In place. `values` has room for whole vectors.
  void (*activate)(Activation activation, float silu_alpha, float* values, int count);
};

extern const Kernels kBaselineKernels;
#ifdef __x86_64__
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
#endif

}  // namespace tilewright::cpu
