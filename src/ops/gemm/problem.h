// One validated description of dense, batched and grouped GEMMs, shared by every back end. It is
// plain data, so kernels take it by value.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "core/boundaries.h"
#include "core/host_device.h"
#include "core/indices.h"
#include "core/operator.h"
#include "core/strided.h"
#include "ops/gemm/packed/layout.h"
#include "ops/rms_norm/problem.h"
#include "tilewright/gemm.h"
#include "tilewright/tensor.h"

namespace tilewright {

/// A scale from its stored bits. bf16 is an fp32's upper half, and e8m0 its exponent.
TW_HOST_DEVICE float decode_scale(std::uint32_t bits, int bytes) {
  if (bytes == 2) bits <<= 16;
  if (bytes == 1) {
    const bool is_special = bits == 0 || bits == 255;  // They stand for 2^-127 and NaN.
    bits = (bits << 23) | (is_special ? 1U << 22 : 0U);
  }
  return std::bit_cast<float>(bits);
}

/// An operand's scales, by (batch, mn, scale block along K). `mn` is a row of a or a column of b.
struct OperandScale {
  const void* data = nullptr;  ///< Null if there are none, or if a number went into alpha.
  std::int64_t batch = 0, mn = 0, k = 0;  ///< Strides; 0 where the scale does not vary.
  int mn_shift = 0;                       ///< 7 if 128 rows or columns share a scale, and 5 if 32.
  int bytes = 4;                          ///< Of each value: fp32, bf16 or e8m0.

  /// Such block scales apply in the mainloop. All others wait for the epilogue.
  [[nodiscard]] TW_HOST_DEVICE bool varies_with_k() const { return k != 0; }

  [[nodiscard]] TW_HOST_DEVICE const std::byte* address(int b, int index, int k_block) const {
    const std::int64_t offset = (b * batch) + ((index >> mn_shift) * mn) + (k_block * k);
    return static_cast<const std::byte*>(data) + (offset * bytes);
  }
  [[nodiscard]] TW_HOST_DEVICE float at(int b, int index, int k_block = 0) const {
    if (data == nullptr) return 1.0F;
    const void* stored = address(b, index, k_block);
    if (bytes == 4) return *static_cast<const float*>(stored);
    return decode_scale(bytes == 2 ? *static_cast<const std::uint16_t*>(stored)
                                   : *static_cast<const std::uint8_t*>(stored),
                        bytes);
  }
};

/// Makes one column of the output from two of the GEMM's, a gate and an up. See MoeOptions.
struct Gate {
  enum class Layout : std::uint8_t { kNone, kHalves, kInterleaved };

  Layout layout = Layout::kNone;
  bool bfloat16_steps = false;  ///< Gate, up and the activation are each rounded to bf16.
  float limit = std::numeric_limits<float>::infinity();
  float silu_alpha = 1.0F;
  float up_offset = 0.0F;
};

/// Rounds an output of type `from` to e4m3, as a QuantizeProblem does in blocks of 1 x `block`.
struct Rounding {
  Matrix scale;  ///< Null if there is no rounding.
  DType from = DType::kBFloat16;
  int block = kScaleBlock;

  [[nodiscard]] TW_HOST_DEVICE bool exists() const { return scale.data != nullptr; }
};

/// out = activation(alpha * scales * a b + bias + beta * c), or that through a gate.
///
/// a and b are both fp16, both bf16, both fp32, each e4m3 or e5m2, or both int8. out is fp16, bf16,
/// fp32 or (saturating) fp8; bias and c are fp16, bf16 or fp32. Only int8 has an int32 out, and
/// then no scales, alpha is 1, beta is 0 or 1, bias and c are int32, and the activation is none or
/// ReLU: that arithmetic is exact and wraps. Only fp8 has scales that vary with K.
///
/// So much holds for every operator. `features_of` names what else a problem may hold.
struct GemmProblem {
  int batch = 1;    ///< The number of GEMMs, or of groups.
  int rows = 0;     ///< M: of each GEMM, or of all groups together.
  int columns = 0;  ///< N: of b. Under a gate, out has half as many.
  int k = 0;

  Matrix a;     ///< By (batch, row, k). Groups share it: their batch stride is 0, as is out's.
  Matrix b;     ///< By (batch, k, column).
  Matrix out;   ///< It overlaps no input, except that it may be exactly c.
  Matrix bias;  ///< By (batch, row, column of b), with the row's or the column's stride 0.
  Matrix c;     ///< Null if beta is 0, and in grouped GEMMs.
  OperandScale a_scale, b_scale;

  bool grouped = false;
  Indices offsets;
  bool trusts_offsets = false;  ///< The library made them itself, so kernels skip the check.
  /// If not null, a factor for each row, bias included. Only in grouped GEMMs with no gate.
  const float* row_weights = nullptr;
  /// If not null, where each row lies in a. Its scales stay in the GEMM's order. Only for grouped
  /// GEMMs, and only Hopper's operators may be asked whether they take it.
  const std::int32_t* a_rows = nullptr;

  float alpha = 1.0F, beta = 0.0F;
  Activation activation = Activation::kNone;
  Gate gate;          ///< Never with c.
  RowNorm norm;       ///< Only in dense GEMMs of fp16, bf16 or fp32.
  Rounding rounding;  ///< Never in a batch, and in groups only if their offsets are trusted.

  Packing packing;  ///< If b is packed. b then holds the codes, and its rows are bytes.
  std::uint8_t a_block = kScaleBlock, b_block = kScaleBlock;  ///< The sides of the scale blocks.

  [[nodiscard]] TW_HOST_DEVICE bool packed() const { return b.dtype == DType::kUInt8; }
  [[nodiscard]] TW_HOST_DEVICE bool is_exact() const { return out.dtype == DType::kInt32; }
  [[nodiscard]] TW_HOST_DEVICE bool gated() const { return gate.layout != Gate::Layout::kNone; }
  [[nodiscard]] TW_HOST_DEVICE int out_columns() const { return gated() ? columns / 2 : columns; }

  /// The columns of b behind a column of a gated output.
  [[nodiscard]] TW_HOST_DEVICE int gate_column(int column) const {
    return gate.layout == Gate::Layout::kHalves ? column : 2 * column;
  }
  [[nodiscard]] TW_HOST_DEVICE int up_column(int column) const {
    return gate.layout == Gate::Layout::kHalves ? column + (columns / 2) : (2 * column) + 1;
  }

  [[nodiscard]] TW_HOST_DEVICE bool checks_offsets() const { return grouped && !trusts_offsets; }

  /// Group g is segment g. The rows past the last offset are one more.
  [[nodiscard]] TW_HOST_DEVICE Boundaries groups() const { return {offsets, batch, rows}; }
};

/// Under kPackedWeights, a is fp16, bf16 or fp32, and no other scale varies with K. Under
/// kWideningWeights, a is fp16 or bf16, and b is fp8 or int8, with scales that may vary with K.
inline Features features_of(const GemmProblem& p) {
  if (p.packed()) return kPackedWeights;
  const bool widens = size_of(p.b.dtype) < size_of(p.a.dtype);
  const bool small_blocks = p.a_block != kScaleBlock || p.b_block != kScaleBlock;
  return (widens ? kWideningWeights : 0) | (small_blocks ? kSmallScaleBlocks : 0);
}

}  // namespace tilewright
