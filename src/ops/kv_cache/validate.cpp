// The rules for the arguments of write_kv_cache.
#include <algorithm>
#include <array>
#include <cstdint>
#include <variant>

#include "core/argument.h"
#include "core/reject.h"
#include "dispatch/device_scope.h"
#include "ops/attention/problem.h"
#include "ops/kv_cache/op.h"

namespace tilewright {
namespace {

constexpr std::array kCacheTypes{DType::kFloat16, DType::kBFloat16, DType::kFloat32,
                                 DType::kFloat8E4M3, DType::kFloat8E5M2};

bool is_leading_columns(const TensorView& part, const TensorView& whole) {
  if (part.data != whole.data || part.dtype != whole.dtype || part.device != whole.device)
    return false;
  if (part.rank != whole.rank || part.rank < 1 || part.rank > TensorView::kMaxRank) return false;
  return part.strides == whole.strides && part.shape[part.rank - 1] <= whole.shape[part.rank - 1];
}

bool same_scale(const Scale& first, const Scale& second) {
  if (first.index() != second.index()) return false;
  if (const float* value = std::get_if<float>(&first)) return *value == std::get<float>(second);
  const auto& a = std::get<TensorView>(first);
  const auto& b = std::get<TensorView>(second);
  return a.data == b.data && a.shape == b.shape && a.strides == b.strides;
}

/// In MLA, V is the leading columns of K, in the cache too. Both writes then store the same bits.
bool values_repeat_keys(const WriteKvCacheArguments& arguments) {
  return is_leading_columns(arguments.v, arguments.k) &&
         is_leading_columns(arguments.v_cache, arguments.k_cache) &&
         same_scale(arguments.k_scale, arguments.v_scale);
}

}  // namespace

CacheWriteProblem validate(const WriteKvCacheArguments& arguments, Purpose purpose) {
  Call call("k", arguments.k, purpose);
  const Argument& k = call.first();
  const Argument k_cache = call.output("k_cache", arguments.k_cache);
  const Argument v_cache = values_repeat_keys(arguments)
                               ? Argument("v_cache", arguments.v_cache, purpose)
                               : call.output("v_cache", arguments.v_cache);
  const Argument v = call.input("v", arguments.v);
  const Argument slots = call.input("slots", arguments.slots);
  k.require_rank(3, "[T,Hkv,D]");
  v.require_rank(3, "[T,Hkv,Dv]");
  k_cache.require_rank(4, "[pages,page_size,Hkv,D]");

  CacheWriteProblem problem;
  problem.tokens = k.size(0);
  problem.kv_heads = k.size(1);
  problem.dim = k.head_dim(kMaxDim);
  problem.value_dim = v.head_dim(kMaxDim);
  const int pages = k_cache.size(0);
  const int page_size = k_cache.size(1);
  v.require_shape({problem.tokens, problem.kv_heads, problem.value_dim}, "[T,Hkv,Dv]");
  k_cache.require_shape({pages, page_size, problem.kv_heads, problem.dim},
                        "[pages,page_size,Hkv,D]");
  v_cache.require_shape({pages, page_size, problem.kv_heads, problem.value_dim},
                        "[pages,page_size,Hkv,Dv]");
  slots.require_shape({problem.tokens}, "[T]");
  k.require_type(kComputeTypes);
  v.require_type_of(k);
  k_cache.require_type(kCacheTypes);
  v_cache.require_type_of(k_cache);

  // Kernels divide by the page size, so a pool of empty pages becomes one with no pages.
  problem.pages = page_size == 0 ? 0 : pages;
  problem.page_size = std::max(page_size, 1);
  problem.k = k.strided(kPackedAxes);
  problem.v = v.strided(kPackedAxes);
  problem.k_cache = k_cache.strided(kCacheAxes);
  problem.v_cache = v_cache.strided(kCacheAxes);
  problem.slots = slots.indices();
  const ScaleRule rule{.kv_heads = problem.kv_heads, .divides = true};
  problem.k_scale = validate_scale(call, "k_scale", arguments.k_scale, rule);
  problem.v_scale = validate_scale(call, "v_scale", arguments.v_scale, rule);
  return problem;
}

void check_index_values(const CacheWriteProblem& problem, DeviceScope& scope) {
  if (!scope.checks_indices()) return;
  const Indices slots = scope.on_host(problem.slots, problem.tokens);
  const std::int64_t capacity = std::int64_t{problem.pages} * problem.page_size;
  for (int token = 0; token < problem.tokens; ++token) {
    if (const std::int64_t slot = slots.at(token); slot >= capacity) {
      reject("slots[", token, "] is ", slot, ", but must be less than the cache's ", capacity,
             " slots");
    }
  }
}

}  // namespace tilewright
