// The append step: q's heads are transformed into a copy, and k's into the cache, where v's go too.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "core/declaration.h"
#include "core/host_device.h"
#include "ops/append_attention/problem.h"

namespace tilewright {

/// Where a token's key and value go.
struct Slot {
  int request = 0;
  int page = -1;  ///< -1 if they go nowhere.
  int row = 0;
};

/// One head of one token: what is read, what is done to it, and where the result goes.
struct HeadMove {
  const Strided *source, *destination;
  std::int64_t from, to;  ///< Offsets of the first dim.
  int width;
  const Matrix* norm;  ///< Null if there is none.
  int pairs;
  float scale;
  bool is_stored;
};

struct AppendProblem {
  AttentionProblem attention;
  Strided new_k, new_v;
  HeadTransform transform;

  Strided q_copy;  ///< Null if nothing transforms q.
  /// On a GPU, attention reads its lengths from here. See checked_length().
  std::int32_t* checked_lengths = nullptr;

  // A token's heads are numbered through q, if it is copied, then k, then v.

  [[nodiscard]] TW_HOST_DEVICE int first_key_head() const {
    return q_copy.data != nullptr ? attention.heads : 0;
  }
  [[nodiscard]] TW_HOST_DEVICE int first_value_head() const {
    return first_key_head() + attention.kv_heads;
  }
  [[nodiscard]] TW_HOST_DEVICE int heads() const { return first_value_head() + attention.kv_heads; }

  /// A request with fewer keys than new tokens gets -1, for which attention makes its rows NaN.
  [[nodiscard]] TW_HOST_DEVICE int checked_length(int request) const {
    const int length = attention.kv_lens.clamped(request, -1, attention.kv_rows + 1);
    return length < attention.request(request).q_len ? -1 : length;
  }

  /// For a token that lies between the request's boundaries.
  [[nodiscard]] TW_HOST_DEVICE Slot slot(int request, int token) const {
    const Request rows = attention.request(request);
    if (attention.kv_lens.at(request) > attention.kv_rows || rows.kv_len < rows.q_len) return {};
    const int key = rows.position(token - rows.q_start);
    return {.request = request,
            .page = attention.page(request, key / attention.page_size),
            .row = key % attention.page_size};
  }

  [[nodiscard]] TW_HOST_DEVICE HeadMove move(int token, int head, const Slot& slot) const {
    const auto if_given = [](const Matrix& norm) { return norm.data != nullptr ? &norm : nullptr; };
    if (head < first_key_head()) {
      return {.source = &attention.q,
              .destination = &q_copy,
              .from = attention.q.offset(0, head, token),
              .to = q_copy.offset(0, head, token),
              .width = attention.dim,
              .norm = if_given(transform.q_norm),
              .pairs = transform.pairs,
              .scale = 1.0F,
              .is_stored = true};
    }
    const bool is_key = head < first_value_head();
    const int kv_head = head - (is_key ? first_key_head() : first_value_head());
    const Strided& source = is_key ? new_k : new_v;
    const Strided& cache = is_key ? attention.k : attention.v;
    const HeadScale& scale = is_key ? attention.k_scale : attention.v_scale;
    return {.source = &source,
            .destination = &cache,
            .from = source.offset(0, kv_head, token),
            .to = cache.offset(slot.page, kv_head, slot.row),
            .width = is_key ? attention.dim : attention.value_dim,
            .norm = is_key ? if_given(transform.k_norm) : nullptr,
            .pairs = is_key ? transform.pairs : 0,
            .scale = slot.page >= 0 ? scale.at(slot.request, kv_head) : 1.0F,
            .is_stored = slot.page >= 0};
  }

  /// What is rounded into the cache. A finite value bound for fp8 must not overflow on the way.
  [[nodiscard]] TW_HOST_DEVICE float scaled(float value, float scale) const {
    const float quotient = value / scale;
    const bool saturates =
        size_of(attention.k.dtype) == 1 && std::fabs(value) <= FLT_MAX && scale != 0;
    return saturates ? clamp(quotient, -FLT_MAX, FLT_MAX) : quotient;
  }
};

namespace reference {
void run(const AppendProblem& problem);
}
namespace cpu {
void add_operators(OperatorList<AppendProblem>& list);
}
namespace cuda {
void add_portable_operators(OperatorList<AppendProblem>& list);
}

template <>
inline constexpr Backends<AppendProblem> kBackends<AppendProblem>{
    reference::run, cpu::add_operators, cuda::add_portable_operators};

inline bool has_empty_output(const AppendProblem& p) {
  return p.attention.q_rows == 0 || p.attention.heads == 0;
}

}  // namespace tilewright
