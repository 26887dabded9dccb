// One validated description of dense, packed and paged attention, shared by every back end.
// It is plain data, so kernels take it by value.
#pragma once

#include <cstdint>

#include "core/boundaries.h"
#include "core/host_device.h"
#include "core/indices.h"
#include "core/strided.h"
#include "tilewright/tensor.h"

namespace tilewright {

inline constexpr int kMaxDim = 576;
inline constexpr int kMaxValueDim = 512;

/// Where one request's rows lie. Both starts are 0 in a dense problem, `kv_start` in a paged one.
struct Request {
  int q_start = 0, q_len = 0, kv_start = 0, kv_len = 0;

  [[nodiscard]] TW_HOST_DEVICE constexpr int position(int query) const {
    return kv_len - q_len + query;
  }
  /// A key's column in a tree mask. It is negative for the keys before the tree.
  [[nodiscard]] TW_HOST_DEVICE constexpr int tree_column(int key) const {
    return key - position(0);
  }
};

/// The keys that a query sees, around its own position: a sliding window. Causal has `right` = 0.
struct Band {
  static constexpr int kOpen = kMaxLength;

  int left = kOpen, right = kOpen;

  [[nodiscard]] TW_HOST_DEVICE constexpr Range keys(int position, int kv_len) const {
    return {.begin = max(position - left, 0), .end = min(position + right + 1, kv_len)};
  }
};

enum class KvLayout : std::uint8_t { kDense, kPacked, kPaged };

struct AttentionProblem {
  KvLayout layout = KvLayout::kDense;
  int batch = 0, heads = 0, kv_heads = 0, dim = 0, value_dim = 0;
  int q_rows = 0;   ///< Dense: in each request. Otherwise: in all, padding included.
  int kv_rows = 0;  ///< Dense: in each request. Packed: in all. Paged: the most that a table spans.

  Strided q, k, v, out;
  Strided lse;    ///< fp32, by (batch, head, row).
  Strided mask;   ///< Bool or any float type; its columns are keys. Dense only.
  Strided sinks;  ///< Any float type, by head.
  /// Bool or any float type. A row is a packed query, and its columns are the last q_len keys of
  /// its request. It stands in for the causal rule, so the band is open on the right. Paged only.
  Strided tree_mask;
  int tree_width = kMaxLength;  ///< Its columns. A request with more queries is wrong.
  Strided alibi_slopes;         ///< Any float type, by (batch, head).

  Indices cu_seqlens_q, cu_seqlens_k;
  Indices kv_lens, block_table;
  int page_size = 0, pages = 0;
  HeadScale q_scale, k_scale, v_scale, out_scale;

  Band band;
  double scale = 1.0;
  float softcap = 0.0F;  ///< 0 if there is none.
  bool batch_invariant = false;

  /// Query heads for each KV head.
  [[nodiscard]] TW_HOST_DEVICE int group_size() const { return heads / kv_heads; }

  /// Whatever the index tensors hold, the rows returned lie inside the data tensors.
  [[nodiscard]] TW_HOST_DEVICE Request request(int index) const {
    if (layout == KvLayout::kDense) return {.q_len = q_rows, .kv_len = kv_rows};
    Request result;
    result.q_start = cu_seqlens_q.clamped(index, 0, q_rows);
    result.q_len = cu_seqlens_q.clamped(index + 1, result.q_start, q_rows) - result.q_start;
    if (layout == KvLayout::kPaged) {
      result.kv_len = kv_lens.clamped(index, 0, kv_rows);
    } else {
      result.kv_start = cu_seqlens_k.clamped(index, 0, kv_rows);
      result.kv_len = cu_seqlens_k.clamped(index + 1, result.kv_start, kv_rows) - result.kv_start;
    }
    return result;
  }

  /// Whether request() has had nothing to clamp, and any tree mask is wide enough.
  [[nodiscard]] TW_HOST_DEVICE bool is_as_stored(int index, const Request& request) const {
    if (layout == KvLayout::kDense) return true;
    // There is no branch between the loads, so they overlap.
    const bool paged = layout == KvLayout::kPaged;
    const Indices& keys = paged ? kv_lens : cu_seqlens_k;
    const std::int64_t kv_start = keys.at(index);
    const std::int64_t kv_end = keys.at(paged ? index : index + 1);
    const std::int64_t differences =
        (cu_seqlens_q.at(index) ^ request.q_start) |
        (cu_seqlens_q.at(index + 1) ^ (request.q_start + request.q_len)) |
        (paged ? 0 : kv_start ^ request.kv_start) | (kv_end ^ (request.kv_start + request.kv_len));
    return differences == 0 && request.q_len <= tree_width;
  }

  // Packed rows fall into batch + 2 segments: padding, the requests, and padding again.

  [[nodiscard]] TW_HOST_DEVICE Boundaries query_boundaries() const {
    return {cu_seqlens_q, layout == KvLayout::kDense ? 0 : batch + 1, q_rows};
  }
  [[nodiscard]] TW_HOST_DEVICE Boundaries key_boundaries() const {
    return {cu_seqlens_k, layout == KvLayout::kPacked ? batch + 1 : 0, kv_rows};
  }
  [[nodiscard]] TW_HOST_DEVICE Damage inspect(int first, int step) const {
    return query_boundaries().inspect(first, step) | key_boundaries().inspect(first, step);
  }
  [[nodiscard]] TW_HOST_DEVICE Damage spread(Damage damage) const {
    return query_boundaries().spread(damage) | key_boundaries().spread(damage);
  }
  [[nodiscard]] TW_HOST_DEVICE bool is_padding(int segment) const {
    return segment == 0 || segment > batch;
  }

  /// Whether a segment's rows must be NaN, as its boundaries or its `kv_lens` cannot be right,
  /// or it has more queries than the tree mask has columns.
  [[nodiscard]] TW_HOST_DEVICE bool is_poisoned(int segment, Damage damage) const {
    if (damage.touches(segment)) return true;
    if (layout != KvLayout::kPaged || is_padding(segment)) return false;
    const std::int64_t length = kv_lens.at(segment - 1);
    if (length < 0 || length > kv_rows) return true;
    return tree_width < q_rows &&
           cu_seqlens_q.at(segment) - cu_seqlens_q.at(segment - 1) > tree_width;
  }

  /// The pool page in a column of a request's table, or -1 if the entry names none.
  [[nodiscard]] TW_HOST_DEVICE int page(int request, int column) const {
    const std::int64_t entry = block_table.at(request, column);
    return entry >= 0 && entry < pages ? static_cast<int>(entry) : -1;
  }
};

/// Whether a softmax can take raw scores, and fold this scale into its FMA.
TW_HOST_DEVICE bool folds_into_softmax(float scale) { return scale >= 1e-20F && scale <= 1e20F; }

/// Whether logits need more than such a scale: softcap, ALiBi, either mask, or a scale that cannot
/// fold.
TW_HOST_DEVICE bool needs_shaping(const AttentionProblem& problem) {
  return problem.softcap != 0.0F || problem.alibi_slopes.data != nullptr ||
         problem.mask.data != nullptr || problem.tree_mask.data != nullptr ||
         !folds_into_softmax(static_cast<float>(problem.scale));
}

}  // namespace tilewright
