// Matrix products, and the expert layer built from them. docs/api.md states the shared rules.
#pragma once

#include <cstdint>
#include <optional>

#include "tilewright/context.h"
#include "tilewright/export.h"
#include "tilewright/packed_weights.h"
#include "tilewright/tensor.h"

namespace tilewright {

enum class Activation : std::uint8_t { kNone, kRelu, kGelu, kGeluTanh, kSilu };

/// out = activation(alpha * a b + bias + beta * c). Sums are fp32, or int32 for int8.
/// b has a's type, or both are fp8, or a is fp16 or bf16 and b is fp8 or int8.
/// Scales by block of K are for fp8 operands, and for an int8 b under a 16-bit a. They are fp32,
/// bf16 or e8m0, and their blocks are 128 wide or 32, as their shape tells. Other scales are fp32.
struct GemmArguments {
  TensorView a;                    ///< [M,K] or [L,M,K]
  TensorView b;                    ///< [K,N] or [L,K,N]
  TensorView out;                  ///< [M,N] or [L,M,N]
  std::optional<TensorView> bias;  ///< [N] or [M,1]
  std::optional<TensorView> c;     ///< Broadcasts to out, and may be out. Not read if beta is 0.
  double alpha = 1.0;
  std::optional<double> beta;  ///< By default, 1 if c is given and 0 if not.
  Activation activation = Activation::kNone;
  Scale a_scale = 1.0F;  ///< One value, [M,1] or [M,ceil(K/128)].
  Scale b_scale = 1.0F;  ///< One value, [1,N] or [ceil(K/128),ceil(N/128)].
  /// b has N = 2I columns, gates first, and out has I: activation(gate) * up. alpha, the scales and
  /// the bias apply before that. There is no c.
  bool gated = false;
  /// [K]. a's rows first go through `rms_norm`. a is then fp16, bf16 or fp32, and has no scale.
  std::optional<TensorView> norm_weight;
  double norm_eps = 1e-6;
  double norm_offset = 0.0;  ///< Added to norm_weight.
  /// [N,K] or [L,N,K], in place of b, which is then left out. a is fp16, bf16 or fp32.
  std::optional<PackedWeights> packed_b;
};

/// Each run of a's rows is multiplied by its own matrix. Rows past the last run are zeros.
struct GroupedGemmArguments {
  TensorView a;                           ///< [T,K]
  TensorView b;                           ///< [G,K,N]
  TensorView offsets;                     ///< [G]: where each group's rows end.
  TensorView out;                         ///< [T,N]
  std::optional<TensorView> bias;         ///< [G,N]
  Scale a_scale = 1.0F;                   ///< As in GemmArguments.
  Scale b_scale = 1.0F;                   ///< As in GemmArguments, after a leading G.
  std::optional<PackedWeights> packed_b;  ///< [G,N,K], in place of b.
};

/// An expert's hidden value is activation(min(gate, limit)) * (clamp(up, +-limit) + up_offset).
struct MoeOptions {
  Activation activation = Activation::kSilu;
  bool interleaved = false;  ///< The rows of w_gate_up go gate, up, gate, up.
  std::optional<double> limit;
  double silu_alpha = 1.0;  ///< SiLU becomes x * sigmoid(silu_alpha * x).
  double up_offset = 0.0;
  bool weight_only = false;  ///< Under fp8 weights, the products' inputs stay in x's 16 bits.
};

/// Each token goes through its experts, and their results are summed by weight.
struct MoeArguments {
  TensorView x;                            ///< [T,H]
  TensorView w_gate_up;                    ///< [E,2I,H], gate rows first.
  TensorView w_down;                       ///< [E,H,I]
  TensorView expert_ids;                   ///< [T,top_k]. An id outside [0,E) adds nothing.
  TensorView expert_weights;               ///< [T,top_k]
  TensorView out;                          ///< [T,H]
  std::optional<TensorView> gate_up_bias;  ///< [E,2I]
  std::optional<TensorView> down_bias;     ///< [E,H]
  /// For fp8 weights: an fp32, bf16 or e8m0 value for each block of 128 x 128, or of 32 x 32. The
  /// input of each product is then rounded to e4m3, in blocks as wide as its weight's. Under a bf16
  /// x, gate, up and the activation are rounded to bf16 on the way, as in an unfused layer.
  /// With int8 weights or `weight_only`, none of that rounding happens, and a scale may also be
  /// [E,1,1], or [E,rows,1].
  std::optional<TensorView> gate_up_scale, down_scale;
  MoeOptions options;
  std::optional<PackedWeights> packed_gate_up, packed_down;  ///< In place of both weights.
};

/// Rounds to fp8, so that x is about out * scale. Each block of x gets the scale that takes its
/// largest magnitude to the type's largest value.
struct QuantizeArguments {
  static constexpr std::int64_t kWhole = -1;

  TensorView x;                      ///< [R,C] or [L,R,C]
  TensorView out;                    ///< x's shape, e4m3 or e5m2.
  TensorView scale;                  ///< fp32, with a value for each block, after any L.
  std::int64_t block_rows = 1;       ///< 1, 32, 128 or kWhole.
  std::int64_t block_columns = 128;  ///< 1, 32, 128 or kWhole.

  /// [C]. x's rows first go through `rms_norm`, which rounds them to x's type.
  std::optional<TensorView> norm_weight;
  double norm_eps = 1e-6;
  double norm_offset = 0.0;  ///< Added to norm_weight.
};

TILEWRIGHT_API void gemm(const GemmArguments& arguments, const Context& context = {});

TILEWRIGHT_API void grouped_gemm(const GroupedGemmArguments& arguments,
                                 const Context& context = {});

TILEWRIGHT_API void moe(const MoeArguments& arguments, const Context& context = {});

TILEWRIGHT_API void quantize(const QuantizeArguments& arguments, const Context& context = {});

}  // namespace tilewright
