// Host tensors and ready-made calls for the tests.
#pragma once

#include <cstdint>
#include <deque>
#include <initializer_list>
#include <limits>
#include <random>
#include <string>
#include <vector>

#include "core/floats.h"
#include "tilewright/tilewright.h"

namespace tilewright::testing {

using enum DType;
using Shape = std::initializer_list<std::int64_t>;
using Values = std::vector<double>;

inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInf = std::numeric_limits<double>::infinity();

inline std::int64_t count_of(const TensorView& view) {
  std::int64_t count = 1;
  for (int axis = 0; axis < view.rank; ++axis) count *= view.shape[axis];
  return count;
}

/// Of the element at `index`, in row-major order.
inline std::int64_t offset_of(const TensorView& view, std::int64_t index) {
  std::int64_t offset = 0;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    offset += index % view.shape[axis] * view.strides[axis];
    index /= view.shape[axis];
  }
  return offset;
}

inline void set(const TensorView& view, std::int64_t index, double value) {
  const std::int64_t offset = offset_of(view, index);
  switch (view.dtype) {
    case kBool:
      static_cast<bool*>(view.data)[offset] = value > 0;
      break;
    case kInt32:
      static_cast<std::int32_t*>(view.data)[offset] = static_cast<std::int32_t>(value);
      break;
    case kInt64:
      static_cast<std::int64_t*>(view.data)[offset] = static_cast<std::int64_t>(value);
      break;
    default:
      host::store(view, offset, value);
  }
}

inline void fill(const TensorView& view, double value) {
  for (std::int64_t index = 0; index < count_of(view); ++index) set(view, index, value);
}

inline Values values_of(const TensorView& view) {
  Values values(count_of(view));
  for (std::int64_t index = 0; index < count_of(view); ++index)
    values[index] = host::load(view, offset_of(view, index));
  return values;
}

/// `size` indices of one axis, from `start`.
inline TensorView narrowed(TensorView view, int axis, std::int64_t start, std::int64_t size) {
  view.data = static_cast<char*>(view.data) + (start * view.strides[axis] * size_of(view.dtype));
  view.shape[axis] = size;
  return view;
}

/// Owns the memory of the tensors that it makes. An empty tensor has a null address.
class Tensors {
 public:
  /// Every float type starts as NaN.
  TensorView poisoned(DType dtype, Shape shape) {
    TensorView view = TensorView::contiguous(nullptr, dtype, shape);
    if (count_of(view) > 0)
      view.data = buffers_.emplace_back(count_of(view) * size_of(dtype), 0xFF).data();
    return view;
  }

  /// `values` repeat until the tensor is full.
  TensorView of(DType dtype, Shape shape, const Values& values) {
    const TensorView view = poisoned(dtype, shape);
    for (std::int64_t index = 0; index < count_of(view); ++index)
      set(view, index, values[index % values.size()]);
    return view;
  }

  TensorView indices(const Values& values, DType dtype = kInt32) {
    return of(dtype, {std::ssize(values)}, values);
  }

  TensorView normal(DType dtype, Shape shape) {
    const TensorView view = poisoned(dtype, shape);
    std::normal_distribution<double> distribution;
    for (std::int64_t index = 0; index < count_of(view); ++index)
      set(view, index, distribution(random_));
    return view;
  }

  struct Sizes {
    int batch = 2, heads = 4, kv_heads = 2, queries = 3, keys = 5, dim = 8, value_dim = 8;
    DType dtype = kFloat32;
  };

  AttentionArguments dense(const Sizes& s) {
    return {.q = normal(s.dtype, {s.batch, s.heads, s.queries, s.dim}),
            .k = normal(s.dtype, {s.batch, s.kv_heads, s.keys, s.dim}),
            .v = normal(s.dtype, {s.batch, s.kv_heads, s.keys, s.value_dim}),
            .out = poisoned(s.dtype, {s.batch, s.heads, s.queries, s.value_dim}),
            .lse = poisoned(kFloat32, {s.batch, s.heads, s.queries})};
  }

  /// `queries` and `keys` are totals.
  VarlenAttentionArguments packed(const Sizes& s, const Values& q_starts, const Values& k_starts) {
    return {.q = normal(s.dtype, {s.queries, s.heads, s.dim}),
            .k = normal(s.dtype, {s.keys, s.kv_heads, s.dim}),
            .v = normal(s.dtype, {s.keys, s.kv_heads, s.value_dim}),
            .cu_seqlens_q = indices(q_starts),
            .cu_seqlens_k = indices(k_starts, kInt64),
            .out = poisoned(s.dtype, {s.queries, s.heads, s.value_dim}),
            .lse = poisoned(kFloat32, {s.heads, s.queries})};
  }

  /// Each request may have `keys` keys. Pages run backwards, and unused slots hold NaN.
  PagedAttentionArguments paged(const Sizes& s, const Values& q_starts, const Values& kv_lens,
                                int page_size, DType cache_type) {
    const int batch = static_cast<int>(kv_lens.size());
    const int columns = (s.keys + page_size - 1) / page_size;
    const int pages = batch * columns;
    const PagedAttentionArguments arguments{
        .q = normal(s.dtype, {s.queries, s.heads, s.dim}),
        .k_cache = normal(cache_type, {pages, page_size, s.kv_heads, s.dim}),
        .v_cache = normal(cache_type, {pages, page_size, s.kv_heads, s.value_dim}),
        .cu_seqlens_q = indices(q_starts),
        .kv_lens = indices(kv_lens),
        .block_table = of(kInt32, {batch, columns}, {-1}),
        .out = poisoned(s.dtype == kFloat8E4M3 ? kBFloat16 : s.dtype,
                        {s.queries, s.heads, s.value_dim}),
        .lse = poisoned(kFloat32, {s.heads, s.queries})};
    for (int entry = 0; entry < pages; ++entry) {
      const int page = pages - 1 - entry;
      const int used = static_cast<int>(kv_lens[entry / columns]) - (entry % columns * page_size);
      if (used > 0) set(arguments.block_table, entry, page);
      for (int slot = used > 0 ? used : 0; slot < page_size; ++slot) {
        for (const TensorView& cache : {arguments.k_cache, arguments.v_cache}) {
          fill(narrowed(narrowed(cache, 0, page, 1), 1, slot, 1), kNan);
        }
      }
    }
    return arguments;
  }

 private:
  std::deque<std::vector<unsigned char>> buffers_;
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): tests must repeat.
};

inline void call(const AttentionArguments& a, const Context& c = {}) { attention(a, c); }
inline void call(const VarlenAttentionArguments& a, const Context& c = {}) {
  varlen_attention(a, c);
}
inline void call(const PagedAttentionArguments& a, const Context& c = {}) { paged_attention(a, c); }
inline void call(const WriteKvCacheArguments& a, const Context& c = {}) { write_kv_cache(a, c); }
inline void call(const MergeAttentionArguments& a, const Context& c = {}) { merge_attention(a, c); }
inline void call(const GemmArguments& a, const Context& c = {}) { gemm(a, c); }
inline void call(const GroupedGemmArguments& a, const Context& c = {}) { grouped_gemm(a, c); }
inline void call(const MoeArguments& a, const Context& c = {}) { moe(a, c); }
inline void call(const RoutedMoeArguments& a, const Context& c = {}) { routed_moe(a, c); }
inline void call(const GemmQuantizeArguments& a, const Context& c = {}) { gemm_quantize(a, c); }
inline void call(const QuantizeArguments& a, const Context& c = {}) { quantize(a, c); }

/// One for each instruction set that this processor has.
inline std::vector<std::string> cpu_operators() {
  Tensors tensors;
  std::vector<std::string> names;
  for (const OperatorDescription& found : get_operators(tensors.dense({})))
    names.push_back(found.name);
  return names;
}

}  // namespace tilewright::testing
