// The rules for the arguments of sparse_attention.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <optional>

#include "core/argument.h"
#include "core/reject.h"
#include "dispatch/device_scope.h"
#include "ops/sparse_attention/op.h"

namespace tilewright {
namespace {

using enum DType;

struct ListNames {
  const char *cache, *indices, *lengths;
};

constexpr std::array<ListNames, 2> kNames{
    {{"cache", "indices", "lengths"}, {"extra_cache", "extra_indices", "extra_lengths"}}};

KeyLists validate_lists(const Call& call, const ListNames& names, CacheLayout layout,
                        const TensorView& cache_view, const TensorView& indices_view,
                        const std::optional<TensorView>& lengths_view) {
  const Argument& q = call.first();
  const Argument cache = call.input(names.cache, cache_view);
  KeyLists lists{.cache = validate_key_cache(cache, layout, q)};
  if (lists.cache.is_plain()) cache.require_type_of(q);

  const Argument indices = call.input(names.indices, indices_view);
  indices.require_rank(2, "[T,k]");
  indices.require_shape({q.size(0), indices.size(1)}, "[T,k]");
  lists.slots = indices.indices();
  lists.width = indices.size(1);
  if (lengths_view) {
    const Argument lengths = call.input(names.lengths, *lengths_view);
    lengths.require_shape({q.size(0)}, "[T]");
    lists.lengths = lengths.indices();
  }
  return lists;
}

KeyLists validate_extra_lists(const Call& call, const SparseAttentionArguments& a) {
  if (a.extra_cache && a.extra_indices) {
    return validate_lists(call, kNames[1], a.layout, *a.extra_cache, *a.extra_indices,
                          a.extra_lengths);
  }
  if (a.extra_cache) reject("extra_indices must be given, as extra_cache is");
  if (a.extra_indices || a.extra_lengths) {
    reject("extra_cache must be given, as ", a.extra_indices ? "extra_indices" : "extra_lengths",
           " is");
  }
  return {};
}

void check_lists(KeyLists lists, const ListNames& names, int queries, DeviceScope& scope) {
  lists.slots = scope.on_host(lists.slots, queries, lists.width);
  if (lists.lengths.data != nullptr) lists.lengths = scope.on_host(lists.lengths, queries);
  for (int query = 0; query < queries; ++query) {
    const int length = lists.length(query);
    if (length < 0) {
      reject(names.lengths, '[', query, "] is ", lists.lengths.at(query),
             ", but must be from 0 to the ", lists.width, " entries in a row of ", names.indices);
    }
    for (int entry = 0; entry < length; ++entry) {
      if (const std::int64_t slot = lists.slots.at(query, entry); slot >= lists.cache.slots()) {
        reject(names.indices, '[', query, ", ", entry, "] is ", slot,
               ", but must be less than the ", lists.cache.slots(), " slots of ", names.cache);
      }
    }
  }
}

}  // namespace

SparseAttentionProblem validate(const SparseAttentionArguments& arguments, Purpose purpose) {
  Call call("q", arguments.q, purpose);
  const Argument& q = call.first();
  q.require_rank(3, "[T,H,D]");
  q.require_type(kComputeTypes);
  if (arguments.layout != CacheLayout::kPlain) {
    q.require_type(std::array{kFloat16, kBFloat16}, ", as a layout is given");
  }
  if (std::int64_t{q.size(0)} * q.size(1) > kMaxLength) {
    reject("q has shape ", shape_of(q.view()), ", but must have at most ", kMaxLength, " rows");
  }

  SparseAttentionProblem problem{.queries = q.size(0),
                                 .heads = q.size(1),
                                 .dim = q.head_dim(kMaxKeyDim),
                                 .q = q.strided(kPackedAxes),
                                 .batch_invariant = arguments.batch_invariant};
  const int widest = std::min(problem.dim, kMaxValueDim);
  const std::int64_t value_dim = arguments.value_dim.value_or(widest);
  if (value_dim < 1 || value_dim > widest) {
    reject("value_dim is ", value_dim, ", but must be from 1 to ", widest);
  }
  problem.value_dim = static_cast<int>(value_dim);
  problem.scale = arguments.scale.value_or(1 / std::sqrt(problem.dim));
  finite_float("scale", problem.scale);

  const Argument out = call.output("out", arguments.out);
  out.require_shape({problem.queries, problem.heads, value_dim}, "[T,H,value_dim]");
  out.require_type_of(q);
  problem.out = out.strided(kPackedAxes);
  const auto by_row = [&](const char* name, const TensorView& view) {
    const Argument values = call.output(name, view);
    values.require_shape({problem.heads, problem.queries}, "[H,T]");
    values.require_type(std::array{kFloat32});
    return values.strided(kPackedLseAxes);
  };
  if (arguments.lse) problem.lse = by_row("lse", *arguments.lse);
  if (arguments.max_logits) problem.max_logits = by_row("max_logits", *arguments.max_logits);

  problem.lists[0] = validate_lists(call, kNames[0], arguments.layout, arguments.cache,
                                    arguments.indices, arguments.lengths);
  problem.lists[1] = validate_extra_lists(call, arguments);
  if (arguments.sinks) {
    const Argument sinks = call.input("sinks", *arguments.sinks);
    sinks.require_type(std::array{kFloat16, kBFloat16, kFloat32, kFloat64});
    sinks.require_shape({problem.heads}, "[H]");
    problem.sinks = sinks.strided({.head = 0});
  }
  return problem;
}

void check_index_values(const SparseAttentionProblem& problem, DeviceScope& scope) {
  if (!scope.checks_indices()) return;
  check_lists(problem.lists[0], kNames[0], problem.queries, scope);
  check_lists(problem.lists[1], kNames[1], problem.queries, scope);
}

}  // namespace tilewright
