// The rules for the arguments of dense, packed and paged attention.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>

#include "core/argument.h"
#include "core/reject.h"
#include "dispatch/device_scope.h"
#include "ops/attention/op.h"

namespace tilewright {
namespace {

using enum DType;
using FloatLimits = std::numeric_limits<float>;

constexpr std::array kQueryTypes{kFloat16, kBFloat16, kFloat32, kFloat8E4M3};
constexpr std::array kFloatTypes{kFloat16, kBFloat16, kFloat32, kFloat64};
constexpr std::array kMaskTypes{kBool, kFloat16, kBFloat16, kFloat32, kFloat64};

/// What differs between the layouts' tensors. The names are for messages.
struct Layout {
  KvLayout kind;
  int q_rank, kv_rank;
  Axes q_axes, kv_axes, lse_axes;
  const char *q, *k, *v;
};

constexpr Layout kDense{
    .kind = KvLayout::kDense,
    .q_rank = 4,
    .kv_rank = 4,
    .q_axes = kDenseAxes,
    .kv_axes = kDenseAxes,
    .lse_axes = kDenseLseAxes,
    .q = "[B,H,Sq,D]",
    .k = "[B,Hkv,Sk,D]",
    .v = "[B,Hkv,Sk,Dv]",
};
constexpr Layout kPacked{
    .kind = KvLayout::kPacked,
    .q_rank = 3,
    .kv_rank = 3,
    .q_axes = kPackedAxes,
    .kv_axes = kPackedAxes,
    .lse_axes = kPackedLseAxes,
    .q = "[Tq,H,D]",
    .k = "[Tk,Hkv,D]",
    .v = "[Tk,Hkv,Dv]",
};
constexpr Layout kPaged{
    .kind = KvLayout::kPaged,
    .q_rank = 3,
    .kv_rank = 4,
    .q_axes = kPackedAxes,
    .kv_axes = kCacheAxes,
    .lse_axes = kPackedLseAxes,
    .q = "[Tq,H,D]",
    .k = "[pages,page_size,Hkv,D]",
    .v = "[pages,page_size,Hkv,Dv]",
};

/// The tensors that every layout has.
struct Operands {
  Operands(const TensorView& q_view, const TensorView& k_view, const TensorView& v_view,
           const TensorView& out_view, const std::optional<TensorView>& lse_view, bool paged,
           Purpose purpose)
      : call("q", q_view, purpose),
        q(call.first()),
        out(call.output("out", out_view)),
        lse(lse_view ? std::optional(call.output("lse", *lse_view)) : std::nullopt),
        k(call.input(paged ? "k_cache" : "k", k_view)),
        v(call.input(paged ? "v_cache" : "v", v_view)) {}

  Call call;
  Argument q, out;
  std::optional<Argument> lse;
  Argument k, v;
};

/// Takes the sizes from q, k and v. Their shapes are compared later.
AttentionProblem describe(const Operands& operands, const Layout& layout) {
  const auto& [call, q, out, lse, k, v] = operands;
  q.require_rank(layout.q_rank, layout.q);
  k.require_rank(layout.kv_rank, layout.k);
  v.require_rank(layout.kv_rank, layout.v);

  AttentionProblem problem;
  problem.layout = layout.kind;
  problem.heads = q.size(layout.q_axes.head);
  problem.kv_heads = k.size(layout.kv_axes.head);
  problem.dim = q.head_dim(kMaxDim);
  problem.value_dim = v.head_dim(kMaxValueDim);
  problem.q_rows = q.size(layout.q_axes.row);
  problem.kv_rows = k.size(layout.kv_axes.row);
  problem.q = q.strided(layout.q_axes);
  problem.k = k.strided(layout.kv_axes);
  problem.v = v.strided(layout.kv_axes);
  if (problem.heads != 0 && (problem.kv_heads == 0 || problem.heads % problem.kv_heads != 0)) {
    reject("q has ", problem.heads, " heads, but must have a multiple of ", k.name(), "'s ",
           problem.kv_heads, " heads");
  }
  return problem;
}

void require_one_type(const Operands& operands) {
  const auto& [call, q, out, lse, k, v] = operands;
  q.require_type(kQueryTypes);
  k.require_type_of(q);
  v.require_type_of(q);
  if (is_fp8(q.dtype())) {
    out.require_type(std::array{kBFloat16}, ", given q's dtype");
  } else {
    out.require_type_of(q);
  }
}

void require_paged_types(const Operands& operands) {
  const auto& [call, q, out, lse, k, v] = operands;
  q.require_type(kQueryTypes);
  const bool fp8_queries = is_fp8(q.dtype());
  if (fp8_queries) {
    k.require_type(std::array{kFloat8E4M3, kFloat8E5M2}, ", given q's dtype");
  } else if (q.dtype() == kFloat32) {
    k.require_type_of(q);
  } else {
    k.require_type(std::array{q.dtype(), kFloat8E4M3, kFloat8E5M2}, ", given q's dtype");
  }
  v.require_type_of(k);
  out.require_type(std::array{fp8_queries ? kBFloat16 : q.dtype(), kFloat8E4M3, kFloat8E5M2},
                   ", given q's dtype");
}

void add_outputs(AttentionProblem& problem, const Operands& operands, const Layout& layout) {
  const auto& [call, q, out, lse, k, v] = operands;
  if (layout.kind == KvLayout::kDense) {
    out.require_shape({problem.batch, problem.heads, problem.q_rows, problem.value_dim},
                      "[B,H,Sq,Dv]");
    if (lse) lse->require_shape({problem.batch, problem.heads, problem.q_rows}, "[B,H,Sq]");
  } else {
    out.require_shape({problem.q_rows, problem.heads, problem.value_dim}, "[Tq,H,Dv]");
    if (lse) lse->require_shape({problem.heads, problem.q_rows}, "[H,Tq]");
  }
  problem.out = out.strided(layout.q_axes);
  if (lse) {
    lse->require_type(std::array{kFloat32});
    problem.lse = lse->strided(layout.lse_axes);
  }
}

void add_query_starts(AttentionProblem& problem, const Argument& starts) {
  if (starts.rank() != 1 || starts.size(0) == 0) {
    reject(starts.name(), " has shape ", shape_of(starts.view()),
           ", but must have shape [B+1]: each request's start, then the last one's end");
  }
  problem.batch = starts.size(0) - 1;
  problem.cu_seqlens_q = starts.indices();
}

void add_mask(AttentionProblem& problem, const Argument& mask) {
  mask.require_type(kMaskTypes);
  const std::array<std::int64_t, 4> full{problem.batch, problem.heads, problem.q_rows,
                                         problem.kv_rows};
  const int absent = 4 - mask.rank();
  for (int axis = 0; axis < mask.rank(); ++axis) {
    if (mask.size(axis) != 1 && mask.size(axis) != full[absent + axis]) {
      reject("mask has shape ", shape_of(mask.view()),
             ", but must broadcast to [B,H,Sq,Sk] = ", Extents{full});
    }
  }
  problem.mask =
      mask.strided({.batch = -absent, .head = 1 - absent, .row = 2 - absent, .column = 3 - absent});
  const bool one_column = mask.rank() == 0 || mask.size(mask.rank() - 1) == 1;
  if (one_column && problem.kv_rows > 1) problem.mask.column = 0;
}

/// It stands in for the band's right edge, so it comes after the options.
void add_tree_mask(AttentionProblem& problem, const Argument& mask) {
  mask.require_type(kMaskTypes);
  mask.require_rank(2, "[Tq,W]");
  mask.require_shape({problem.q_rows, mask.size(1)}, "[Tq,W]");
  problem.tree_mask = mask.strided({.row = 0, .column = 1});
  problem.tree_width = mask.size(1);
  problem.band.right = Band::kOpen;
}

void add_input_scales(AttentionProblem& problem, const Call& call, const auto& arguments) {
  const ScaleRule rule{.batch = problem.batch, .kv_heads = problem.kv_heads};
  problem.q_scale = validate_scale(call, "q_scale", arguments.q_scale, rule);
  problem.k_scale = validate_scale(call, "k_scale", arguments.k_scale, rule);
  problem.v_scale = validate_scale(call, "v_scale", arguments.v_scale, rule);
}

Band band_of(const AttentionOptions& options, KvLayout layout) {
  const auto [left, right] = options.window;
  if (left < -1 || right < -1) {
    reject("window is (", left, ", ", right,
           "), but each side must be at least 0, or -1 to leave it open");
  }
  const auto side = [](std::int64_t keys) {
    return keys == -1 || keys > Band::kOpen ? Band::kOpen : static_cast<int>(keys);
  };
  const bool causal = options.causal.value_or(layout == KvLayout::kPaged);
  return {.left = side(left), .right = causal ? 0 : side(right)};
}

void add_options(AttentionProblem& problem, const Call& call, const AttentionOptions& options) {
  problem.band = band_of(options, problem.layout);
  problem.batch_invariant = options.batch_invariant;

  problem.scale = options.scale ? *options.scale : 1 / std::sqrt(problem.dim);
  if (std::isnan(problem.scale) || std::abs(problem.scale) > FloatLimits::max()) {
    reject("scale is ", problem.scale, ", but must be finite in float32");
  }
  if (options.softcap) {
    const double cap = *options.softcap;
    if (std::isnan(cap) || cap < FloatLimits::min() || cap > FloatLimits::max()) {
      reject("softcap is ", cap,
             ", but must be positive and finite in float32; leave it out for no cap");
    }
    problem.softcap = static_cast<float>(cap);
  }
  if (options.sinks) {
    const Argument sinks = call.input("sinks", *options.sinks);
    sinks.require_type(kFloatTypes);
    sinks.require_shape({problem.heads}, "[H]");
    problem.sinks = sinks.strided({.head = 0});
  }
  if (options.alibi_slopes) {
    const Argument slopes = call.input("alibi_slopes", *options.alibi_slopes);
    slopes.require_type(kFloatTypes);
    if (slopes.rank() == 2) {
      slopes.require_shape({problem.batch, problem.heads}, "[H], or [B,H]");
    } else {
      slopes.require_shape({problem.heads}, "[B,H], or [H]");
    }
    problem.alibi_slopes = slopes.strided({.batch = slopes.rank() - 2, .head = slopes.rank() - 1});
  }
}

void check_tree_width(const AttentionProblem& problem, int index) {
  const int queries = problem.request(index).q_len;
  if (queries > problem.tree_width) {
    reject("tree_mask has ", problem.tree_width, " columns, but needs one for each of the ",
           queries, " queries that cu_seqlens_q gives request ", index);
  }
}

/// Only pages that some query sees need to exist: engines free those left of a window.
void check_pages(const AttentionProblem& problem, int index) {
  const std::int64_t length = problem.kv_lens.at(index);
  if (length < 0 || length > problem.kv_rows) {
    reject("kv_lens[", index, "] is ", length, ", but must be from 0 to the ", problem.kv_rows,
           " keys that a row of block_table spans");
  }
  const Request request = problem.request(index);
  if (request.q_len == 0 || request.kv_len == 0) return;
  const int first_key = problem.band.keys(request.position(0), request.kv_len).begin;
  const int last_column = (request.kv_len - 1) / problem.page_size;
  for (int column = first_key / problem.page_size; column <= last_column; ++column) {
    if (problem.page(index, column) < 0) {
      reject("block_table[", index, ", ", column, "] is ", problem.block_table.at(index, column),
             ", but must name one of the cache's ", problem.pages, " pages");
    }
  }
}

}  // namespace

AttentionProblem validate(const AttentionArguments& arguments, Purpose purpose) {
  const Operands operands(arguments.q, arguments.k, arguments.v, arguments.out, arguments.lse,
                          /*paged=*/false, purpose);
  AttentionProblem problem = describe(operands, kDense);
  problem.batch = operands.q.size(0);
  operands.k.require_shape({problem.batch, problem.kv_heads, problem.kv_rows, problem.dim},
                           kDense.k);
  operands.v.require_shape({problem.batch, problem.kv_heads, problem.kv_rows, problem.value_dim},
                           kDense.v);
  require_one_type(operands);
  add_outputs(problem, operands, kDense);
  if (arguments.mask) add_mask(problem, operands.call.input("mask", *arguments.mask));
  add_input_scales(problem, operands.call, arguments);
  add_options(problem, operands.call, arguments.options);
  return problem;
}

AttentionProblem validate(const VarlenAttentionArguments& arguments, Purpose purpose) {
  const Operands operands(arguments.q, arguments.k, arguments.v, arguments.out, arguments.lse,
                          /*paged=*/false, purpose);
  const Call& call = operands.call;
  AttentionProblem problem = describe(operands, kPacked);
  operands.k.require_shape({problem.kv_rows, problem.kv_heads, problem.dim}, kPacked.k);
  operands.v.require_shape({problem.kv_rows, problem.kv_heads, problem.value_dim}, kPacked.v);
  require_one_type(operands);
  add_outputs(problem, operands, kPacked);

  add_query_starts(problem, call.input("cu_seqlens_q", arguments.cu_seqlens_q));
  const Argument key_starts = call.input("cu_seqlens_k", arguments.cu_seqlens_k);
  key_starts.require_shape({problem.batch + 1}, "[B+1]");
  problem.cu_seqlens_k = key_starts.indices();
  add_input_scales(problem, call, arguments);
  add_options(problem, call, arguments.options);
  return problem;
}

AttentionProblem validate(const PagedAttentionArguments& arguments, Purpose purpose) {
  const Operands operands(arguments.q, arguments.k_cache, arguments.v_cache, arguments.out,
                          arguments.lse, /*paged=*/true, purpose);
  const Call& call = operands.call;
  AttentionProblem problem = describe(operands, kPaged);
  const int pages = operands.k.size(0);
  const int page_size = operands.k.size(1);
  operands.k.require_shape({pages, page_size, problem.kv_heads, problem.dim}, kPaged.k);
  operands.v.require_shape({pages, page_size, problem.kv_heads, problem.value_dim}, kPaged.v);
  require_paged_types(operands);
  add_outputs(problem, operands, kPaged);

  add_query_starts(problem, call.input("cu_seqlens_q", arguments.cu_seqlens_q));
  const Argument lengths = call.input("kv_lens", arguments.kv_lens);
  lengths.require_shape({problem.batch}, "[B]");
  problem.kv_lens = lengths.indices();
  const Argument table = call.input("block_table", arguments.block_table);
  table.require_rank(2, "[B,max_pages]");
  table.require_shape({problem.batch, table.size(1)}, "[B,max_pages]");
  problem.block_table = table.indices();

  // Kernels divide by the page size, so a pool of empty pages becomes one with no pages.
  problem.pages = page_size == 0 ? 0 : pages;
  problem.page_size = std::max(page_size, 1);
  problem.kv_rows =
      static_cast<int>(std::min<std::int64_t>(std::int64_t{table.size(1)} * page_size, kMaxLength));

  add_input_scales(problem, call, arguments);
  const ScaleRule rule{.batch = problem.batch, .kv_heads = problem.kv_heads, .divides = true};
  problem.out_scale = validate_scale(call, "out_scale", arguments.out_scale, rule);
  add_options(problem, call, arguments.options);
  if (arguments.tree_mask) add_tree_mask(problem, call.input("tree_mask", *arguments.tree_mask));
  return problem;
}

void check_index_values(const AttentionProblem& problem, DeviceScope& scope) {
  if (problem.layout == KvLayout::kDense || !scope.checks_indices()) return;
  AttentionProblem host = problem;
  host.cu_seqlens_q = scope.on_host(problem.cu_seqlens_q, problem.batch + 1);
  host.query_boundaries().check("cu_seqlens_q", "q");
  if (problem.layout == KvLayout::kPacked) {
    host.cu_seqlens_k = scope.on_host(problem.cu_seqlens_k, problem.batch + 1);
    host.key_boundaries().check("cu_seqlens_k", "k");
    return;
  }
  host.kv_lens = scope.on_host(problem.kv_lens, problem.batch);
  host.block_table = scope.on_host(problem.block_table, problem.batch,
                                   ceil_div(problem.kv_rows, problem.page_size));
  for (int index = 0; index < problem.batch; ++index) {
    check_tree_width(host, index);
    check_pages(host, index);
  }
}

}  // namespace tilewright
