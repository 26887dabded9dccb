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
#include "ops/gemm/packed/argument.h"
#include "ops/gemm/scales.h"
#include "ops/gemm/validate.h"
#include "ops/moe/op.h"
#include "ops/rms_norm/pass.h"
#include "ops/route/validate.h"

namespace tilewright {
namespace {

using enum DType;

/// How messages speak of one of the two GEMMs' arguments.
struct Words {
  WeightNames weights;
  const char *bias, *bias_layout, *scale, *scale_layout;
};

constexpr Words kUpWords{
    .weights = {"w_gate_up", "w_gate_up.codes", "w_gate_up.scales", "w_gate_up.zeros",
                "w_gate_up.global_scale", "w_gate_up.order"},
    .bias = "gate_up_bias",
    .bias_layout = "[E,2I]",
    .scale = "gate_up_scale",
    .scale_layout = "[E,ceil(2I/128),ceil(H/128)]"};
constexpr Words kDownWords{.weights = {"w_down", "w_down.codes", "w_down.scales", "w_down.zeros",
                                       "w_down.global_scale", "w_down.order"},
                           .bias = "down_bias",
                           .bias_layout = "[E,H]",
                           .scale = "down_scale",
                           .scale_layout = "[E,ceil(H/128),ceil(I/128)]"};

/// `scale` is [E, along N, along K].
void add_weight_scales(GemmProblem& p, const Argument& scale, const Words& words) {
  const int down = scale.size_from_end(1);
  const int across = scale.size_from_end(0);
  const int side = block_side(p.columns, p.k, down, across);
  const bool by_row = across == 1 && (down == 1 || down == p.columns);
  const bool rounds = is_fp8(p.a.dtype);
  if (scale.rank() != 3 || scale.size(0) != p.batch || (side == 0 && (rounds || !by_row))) {
    const auto blocks = [&](int size) {
      return std::array<std::int64_t, 3>{p.batch, scale_blocks(p.columns, size),
                                         scale_blocks(p.k, size)};
    };
    reject(words.scale, " has shape ", shape_of(scale.view()), ", but must have shape ",
           words.scale_layout, " = ", Extents{blocks(kScaleBlock)}, ", or ",
           Extents{blocks(kSmallScaleBlock)}, " for blocks of 32, or",
           rounds ? ", with weight_only," : "", " [E,1,1] or [E,", p.columns, ",1]");
  }
  scale.require_type(kScaleTypes);
  if (p.k == 0) return;
  if (side != 0) p.b_block = static_cast<std::uint8_t>(side);
  p.b_scale = block_scales(transposed(scale.matrix()), side != 0 ? side : 1);
}

/// One of the two GEMMs. Weights are stored as a linear layer's are: [E,N,K].
GemmProblem describe_gemm(const Call& call, const WeightsArgument& weights, const Words& words,
                          const std::optional<TensorView>& given_bias,
                          const std::optional<TensorView>& scale, DType input, int rows) {
  const Argument& sizes = weights.tensor();
  GemmProblem problem{.batch = sizes.size(0),
                      .rows = rows,
                      .columns = sizes.size(1),
                      .k = sizes.size(2),
                      .a = {.dtype = input},
                      .b = transposed(weights.matrix()),
                      .grouped = true,
                      .trusts_offsets = true,
                      .packing = weights.packing()};
  if (given_bias) {
    const Argument bias = call.input(words.bias, *given_bias);
    bias.require_shape({problem.batch, problem.columns}, words.bias_layout);
    bias.require_type(kComputeTypes);
    problem.bias = bias.matrix();
    std::swap(problem.bias.batch, problem.bias.row);
  }
  if (weights.is_packed() && scale) {
    reject(sizes.name(), " is packed with its own scales, so ", words.scale, " must be left out");
  }
  if (!weights.is_packed() && (size_of(sizes.dtype()) == 1) != scale.has_value()) {
    reject(sizes.name(), " has dtype ", sizes.dtype(), ", so ", words.scale,
           scale ? " must be left out: only fp8 and int8 weights take "
                 : " must be given, with shape ",
           scale ? "scales" : words.scale_layout);
  }
  if (scale) add_weight_scales(problem, call.input(words.scale, *scale), words);
  return problem;
}

/// The type in which the products take their inputs.
DType input_type(const Argument& x, const WeightsArgument& gate_up, const WeightsArgument& down,
                 bool weight_only) {
  x.require_type(kComputeTypes);
  if (gate_up.is_packed() != down.is_packed()) {
    reject("w_down is ", down.is_packed() ? "packed" : "a tensor", ", but must be ",
           gate_up.is_packed() ? "packed" : "a tensor", ", as w_gate_up is");
  }
  if (gate_up.is_packed()) return x.dtype();
  const bool rounds = is_fp8(gate_up.tensor().dtype()) && !weight_only;
  if (!rounds) require_weight_type(gate_up.tensor(), x);
  down.tensor().require_type_of(gate_up.tensor());
  return rounds ? kFloat8E4M3 : x.dtype();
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
  const WeightsArgument w_gate_up(call, kUpWords.weights, arguments.w_gate_up,
                                  arguments.packed_gate_up);
  const WeightsArgument w_down(call, kDownWords.weights, arguments.w_down, arguments.packed_down);
  const Argument& gate_up = w_gate_up.tensor();
  const Argument& down = w_down.tensor();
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

  const DType input = input_type(x, w_gate_up, w_down, arguments.options.weight_only);
  out.require_type(kComputeTypes);

  if (experts == 0) top_k = 0;  // With no experts, no choice counts.
  MoeProblem problem{
      .gather =
          {.tokens = tokens, .top_k = top_k, .experts = experts, .hidden = hidden, .x = x.matrix()},
      .up = describe_gemm(call, w_gate_up, kUpWords, arguments.gate_up_bias,
                          arguments.gate_up_scale, input, tokens * top_k),
      .down = describe_gemm(call, w_down, kDownWords, arguments.down_bias, arguments.down_scale,
                            input, tokens * top_k),
      .combine = {.tokens = tokens, .top_k = top_k, .hidden = hidden, .out = out.matrix()}};
  problem.up.activation = known_activation(arguments.options.activation);
  problem.up.gate = gate_of(arguments.options);
  // Rounding to e4m3 magnifies the last bits of bf16, so we keep to those of an unfused layer.
  problem.up.gate.bfloat16_steps = is_fp8(input) && x.dtype() == DType::kBFloat16;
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
