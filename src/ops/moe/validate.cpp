// The rules for the arguments of moe and routed_moe.
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <utility>

#include "core/argument.h"
#include "core/reject.h"
#include "ops/gemm/activation.h"
#include "ops/gemm/norm.h"
#include "ops/gemm/scales.h"
#include "ops/gemm/validate.h"
#include "ops/moe/op.h"
#include "ops/route/validate.h"

namespace tilewright {
namespace {

using enum DType;

/// What one of the two GEMMs takes besides its weights. The text is for messages.
struct Extras {
  const std::optional<TensorView>&bias, &scale;
  const char *bias_name, *bias_layout, *scale_name, *scale_layout;
};

Matrix transposed(Matrix matrix) {
  std::swap(matrix.row, matrix.column);
  return matrix;
}

/// Weights are stored as a linear layer's are: [E,N,K].
GemmProblem describe_gemm(const Call& call, const Argument& weights, const Extras& extras,
                          int rows) {
  GemmProblem problem{.batch = weights.size(0),
                      .rows = rows,
                      .columns = weights.size(1),
                      .k = weights.size(2),
                      .b = transposed(weights.matrix()),
                      .grouped = true,
                      .trusts_offsets = true};
  if (extras.bias) {
    const Argument bias = call.input(extras.bias_name, *extras.bias);
    bias.require_shape({problem.batch, problem.columns}, extras.bias_layout);
    bias.require_type(kComputeTypes);
    problem.bias = bias.matrix();
    std::swap(problem.bias.batch, problem.bias.row);
  }
  if (is_fp8(weights.dtype()) != extras.scale.has_value()) {
    reject(
        weights.name(), " has dtype ", weights.dtype(), ", so ", extras.scale_name,
        extras.scale ? " must be left out: only fp8 weights take " : " must be given, with shape ",
        extras.scale ? "scales" : extras.scale_layout);
  }
  if (extras.scale) {
    const Argument scale = call.input(extras.scale_name, *extras.scale);
    scale.require_shape({problem.batch, scale_blocks(problem.columns), scale_blocks(problem.k)},
                        extras.scale_layout);
    scale.require_type(kScaleTypes);
    if (problem.k > 0) problem.b_scale = block_scales(transposed(scale.matrix()));
  }
  return problem;
}

Gate gate_of(const MoeOptions& options) {
  Gate gate{.layout = options.interleaved ? Gate::Layout::kInterleaved : Gate::Layout::kHalves,
            .silu_alpha = finite_float("silu_alpha", options.silu_alpha),
            .up_offset = finite_float("up_offset", options.up_offset)};
  if (options.silu_alpha != 1 && options.activation != Activation::kSilu) {
    reject("silu_alpha is ", options.silu_alpha, ", but must be 1 unless activation is \"silu\"");
  }
  if (options.limit) {
    if (std::isnan(*options.limit) || *options.limit <= 0) {
      reject("limit is ", *options.limit, ", but must be positive; leave it out for no limit");
    }
    if (*options.limit <= std::numeric_limits<float>::max())
      gate.limit = static_cast<float>(*options.limit);
  }
  return gate;
}

/// All of a layer but its choices and their weights. x is [T,H], and T * top_k fits an int.
MoeProblem describe_layer(const Call& call, const Argument& out, const auto& arguments, int top_k) {
  const Argument& x = call.first();
  const Argument gate_up = call.input("w_gate_up", arguments.w_gate_up);
  const Argument down = call.input("w_down", arguments.w_down);
  gate_up.require_rank(3, "[E,2I,H]");
  const int tokens = x.size(0);
  const int hidden = x.size(1);
  const int experts = gate_up.size(0);
  gate_up.require_shape({experts, gate_up.size(1), hidden}, "[E,2I,H]");
  if (gate_up.size(1) % 2 != 0) {
    reject("w_gate_up has shape ", shape_of(gate_up.view()),
           ", but must have an even number of rows: [E,2I,H]");
  }
  down.require_shape({experts, hidden, gate_up.size(1) / 2}, "[E,H,I]");
  out.require_shape_of(x);

  x.require_type(kComputeTypes);
  gate_up.require_type(std::array{x.dtype(), kFloat8E4M3, kFloat8E5M2}, ", given x's dtype");
  down.require_type_of(gate_up);
  out.require_type(kComputeTypes);

  if (experts == 0) top_k = 0;  // With no experts, no choice counts.
  MoeProblem problem{
      .gather =
          {.tokens = tokens, .top_k = top_k, .experts = experts, .hidden = hidden, .x = x.matrix()},
      .up = describe_gemm(call, gate_up,
                          {.bias = arguments.gate_up_bias,
                           .scale = arguments.gate_up_scale,
                           .bias_name = "gate_up_bias",
                           .bias_layout = "[E,2I]",
                           .scale_name = "gate_up_scale",
                           .scale_layout = "[E,ceil(2I/128),ceil(H/128)]"},
                          tokens * top_k),
      .down = describe_gemm(call, down,
                            {.bias = arguments.down_bias,
                             .scale = arguments.down_scale,
                             .bias_name = "down_bias",
                             .bias_layout = "[E,H]",
                             .scale_name = "down_scale",
                             .scale_layout = "[E,ceil(H/128),ceil(I/128)]"},
                            tokens * top_k),
      .combine = {.tokens = tokens, .top_k = top_k, .hidden = hidden, .out = out.matrix()}};
  problem.up.activation = known_activation(arguments.options.activation);
  problem.up.gate = gate_of(arguments.options);
  // Rounding to e4m3 magnifies the last bits of bf16, so we keep to those of an unfused layer.
  problem.up.gate.bfloat16_steps = is_fp8(gate_up.dtype()) && x.dtype() == DType::kBFloat16;
  return problem;
}

Matrix residual_of(const Argument& residual, const Argument& out) {
  residual.require_shape_of(out);
  residual.require_type(kComputeTypes);
  require_same_or_apart(out, residual);
  return residual.matrix();
}

}  // namespace

MoeProblem validate(const MoeArguments& arguments, Purpose purpose) {
  Call call("x", arguments.x, purpose);
  const Argument& x = call.first();
  const Argument out = call.output("out", arguments.out);
  const Argument ids = call.input("expert_ids", arguments.expert_ids);
  const Argument weights = call.input("expert_weights", arguments.expert_weights);
  x.require_rank(2, "[T,H]");
  ids.require_rank(2, "[T,top_k]");
  ids.require_shape({x.size(0), ids.size(1)}, "[T,top_k]");
  if (std::int64_t{x.size(0)} * ids.size(1) > kMaxLength) {
    reject("expert_ids has shape ", shape_of(ids.view()), ", but must hold at most ", kMaxLength,
           " ids");
  }
  weights.require_shape_of(ids);
  weights.require_type(
      std::array{kFloat16, kBFloat16, kFloat32, kFloat64, kFloat8E4M3, kFloat8E5M2});

  MoeProblem problem = describe_layer(call, out, arguments, ids.size(1));
  problem.gather.expert_ids = ids.indices();
  problem.combine.weights = weights.matrix();
  return problem;
}

RoutedMoeProblem validate(const RoutedMoeArguments& arguments, Purpose purpose) {
  Call call("x", arguments.x, purpose);
  const Argument& x = call.first();
  const Argument out = call.output("out", arguments.out);
  const Argument logits = call.input("logits", arguments.logits);
  x.require_rank(2, "[T,H]");
  const RouteProblem route = describe_routing(call, logits,
                                              {.top_k = arguments.top_k,
                                               .scoring = arguments.scoring,
                                               .renormalize = arguments.renormalize,
                                               .bias = arguments.routing_bias,
                                               .groups = arguments.groups,
                                               .top_groups = arguments.top_groups,
                                               .scale = arguments.routing_scale},
                                              "routing_bias", "routing_scale");
  if (std::int64_t{x.size(0)} * route.top_k > kMaxLength) {
    reject("top_k is ", route.top_k, ", but the ", x.size(0), " tokens must make at most ",
           kMaxLength, " choices");
  }
  MoeProblem layer = describe_layer(call, out, arguments, route.top_k);
  logits.require_shape({layer.gather.tokens, layer.gather.experts}, "[T,E]");
  if (arguments.residual) {
    layer.combine.residual = residual_of(Argument("residual", *arguments.residual, x), out);
  }
  return {.route = route,
          .norm = validate_norm(call, arguments.norm_weight, arguments.norm_eps,
                                arguments.norm_offset, "[H]"),
          .layer = layer,
          .gpu = arguments.x.device.index};
}

}  // namespace tilewright
