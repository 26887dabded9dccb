// The rules for the arguments of append_attention, beyond those of paged attention.
#include <array>
#include <cstdint>
#include <optional>

#include "core/argument.h"
#include "core/reject.h"
#include "dispatch/device_scope.h"
#include "ops/append_attention/op.h"

namespace tilewright {
namespace {

constexpr std::array kTableTypes{DType::kFloat16, DType::kBFloat16, DType::kFloat32,
                                 DType::kFloat64};

PagedAttentionArguments paged_part(const AppendAttentionArguments& a) {
  return {.q = a.q,
          .k_cache = a.k_cache,
          .v_cache = a.v_cache,
          .cu_seqlens_q = a.cu_seqlens_q,
          .kv_lens = a.kv_lens,
          .block_table = a.block_table,
          .out = a.out,
          .lse = a.lse,
          .options = a.options};
}

/// Attention has taken the caches for inputs. Here they are written, so they may overlap nothing.
void add_outputs(Call& call, const AppendAttentionArguments& arguments) {
  call.output("k_cache", arguments.k_cache);
  call.output("v_cache", arguments.v_cache);
  const auto keep_apart = [&](const char* name, const std::optional<TensorView>& view) {
    if (view) static_cast<void>(call.input(name, *view));
  };
  keep_apart("cu_seqlens_q", arguments.cu_seqlens_q);
  keep_apart("kv_lens", arguments.kv_lens);
  keep_apart("block_table", arguments.block_table);
  keep_apart("sinks", arguments.options.sinks);
  keep_apart("alibi_slopes", arguments.options.alibi_slopes);
  call.output("out", arguments.out);
  if (arguments.lse) call.output("lse", *arguments.lse);
}

void add_norms(HeadTransform& transform, const Call& call,
               const AppendAttentionArguments& arguments, int dim) {
  const auto weight_of = [&](const char* name, const std::optional<TensorView>& view) {
    if (!view) return Matrix{};
    const Argument weight = call.input(name, *view);
    weight.require_shape({dim}, "[D]");
    weight.require_type(kComputeTypes);
    return weight.matrix();
  };
  transform.q_norm = weight_of("q_norm", arguments.q_norm);
  transform.k_norm = weight_of("k_norm", arguments.k_norm);
  transform.norm_eps = finite_float("norm_eps", arguments.norm_eps);
  transform.norm_offset = finite_float("norm_offset", arguments.norm_offset);
  if (arguments.norm_eps < 0) {
    reject("norm_eps is ", arguments.norm_eps, ", but must not be negative");
  }
  if (arguments.norm_offset != 0 && !arguments.q_norm && !arguments.k_norm) {
    reject("norm_offset is ", arguments.norm_offset,
           ", but must be 0 unless q_norm or k_norm is given");
  }
}

void add_rope(HeadTransform& transform, const Call& call, const AppendAttentionArguments& arguments,
              const AttentionProblem& attention) {
  if (!arguments.positions && !arguments.cos_sin) return;
  if (!arguments.positions) reject("positions is missing, but must be given with cos_sin");
  if (!arguments.cos_sin) reject("cos_sin is missing, but must be given with positions");
  const Argument positions = call.input("positions", *arguments.positions);
  positions.require_shape({attention.q_rows}, "[T]");
  transform.positions = positions.indices();

  const Argument table = call.input("cos_sin", *arguments.cos_sin);
  table.require_rank(2, "[P,R]");
  table.require_type(kTableTypes);
  if (table.size(1) % 2 != 0 || table.size(1) > attention.dim) {
    reject("cos_sin has shape ", shape_of(table.view()),
           ", but R in [P,R] must be even, and at most q's ", attention.dim, " dims");
  }
  transform.cos_sin = table.matrix();
  transform.table_rows = table.size(0);
  transform.pairs = table.size(1) / 2;
  transform.interleaved = arguments.interleaved;
}

}  // namespace

AppendAttentionProblem validate(const AppendAttentionArguments& arguments, Purpose purpose) {
  Call call("q", arguments.q, purpose);
  const Argument& q = call.first();
  q.require_type(kComputeTypes);
  AppendAttentionProblem problem{.attention = validate(paged_part(arguments), purpose),
                                 .batch_invariant = arguments.options.batch_invariant};
  AttentionProblem& attention = problem.attention;
  if (attention.heads < attention.kv_heads) {
    reject("q has no heads, but must have at least k_cache's ", attention.kv_heads);
  }
  if (attention.heads + (std::int64_t{2} * attention.kv_heads) > kMaxLength) {
    reject("q has ", attention.heads, " heads, but with k's and v's must have at most ",
           kMaxLength);
  }
  add_outputs(call, arguments);

  const auto new_rows = [&](const char* name, const TensorView& view, int dim, const char* layout) {
    const Argument rows = call.input(name, view);
    rows.require_shape({attention.q_rows, attention.kv_heads, dim}, layout);
    rows.require_type_of(q);
    return rows.strided(kPackedAxes);
  };
  problem.new_k = new_rows("k", arguments.k, attention.dim, "[T,Hkv,D]");
  problem.new_v = new_rows("v", arguments.v, attention.value_dim, "[T,Hkv,Dv]");

  const ScaleRule rule{.batch = attention.batch, .kv_heads = attention.kv_heads, .divides = true};
  attention.k_scale = validate_scale(call, "k_scale", arguments.k_scale, rule);
  attention.v_scale = validate_scale(call, "v_scale", arguments.v_scale, rule);
  add_norms(problem.transform, call, arguments, attention.dim);
  add_rope(problem.transform, call, arguments, attention);
  return problem;
}

void check_index_values(const AppendAttentionProblem& problem, DeviceScope& scope) {
  if (!scope.checks_indices()) return;
  const AttentionProblem& attention = problem.attention;
  check_index_values(attention, scope);

  const Indices starts = scope.on_host(attention.cu_seqlens_q, attention.batch + 1);
  const Indices lengths = scope.on_host(attention.kv_lens, attention.batch);
  for (int request = 0; request < attention.batch; ++request) {
    const std::int64_t tokens = starts.at(request + 1) - starts.at(request);
    if (lengths.at(request) < tokens) {
      reject("kv_lens[", request, "] is ", lengths.at(request), ", but must count the request's ",
             tokens, " new tokens");
    }
  }

  const HeadTransform& transform = problem.transform;
  if (transform.pairs == 0) return;
  const Indices positions = scope.on_host(transform.positions, attention.q_rows);
  for (std::int64_t token = starts.at(0); token < starts.at(attention.batch); ++token) {
    if (!transform.in_table(positions.at(token))) {
      reject("positions[", token, "] is ", positions.at(token), ", but must be one of cos_sin's ",
             transform.table_rows, " rows");
    }
  }
}

}  // namespace tilewright
