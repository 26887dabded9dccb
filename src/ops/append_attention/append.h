// The append step: q's heads are transformed into a copy, and k's into the cache, where v's go too.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "core/declaration.h"
#include "core/divisor.h"
#include "core/host_device.h"
#include "ops/append_attention/problem.h"

namespace tilewright {

/// Where a token's key and value go.
struct Slot {
  int request = 0;
  int page = -1;  ///< -1 if they go nowhere.
  int row = 0;
};

/// The heads of q, k or v: where they come from, what is done to them, and where they go.
struct HeadGroup {
  Strided source, destination;
  Matrix norm;
  HeadScale scale;
  int first_head = 0;  ///< A token's heads are numbered through the three groups.
  int width = 0;
  int pairs = 0;
};

struct AppendProblem {
  static constexpr int kQueries = 0, kKeys = 1, kValues = 2;

  AttentionProblem attention;
  HeadTransform transform;
  HeadGroup groups[3];  ///< kQueries has no heads if nothing transforms them.
  int heads = 0;
  Divisor page_size;
  /// On a GPU, attention reads its lengths from here. See checked_length().
  std::int32_t* checked_lengths = nullptr;

  [[nodiscard]] TW_HOST_DEVICE int group_of(int head) const {
    return int{head >= groups[kKeys].first_head} + int{head >= groups[kValues].first_head};
  }

  /// A request with fewer keys than new tokens gets -1, for which attention makes its rows NaN.
  [[nodiscard]] TW_HOST_DEVICE int checked_length(int request) const {
    const int length = attention.kv_lens.clamped(request, -1, attention.kv_rows + 1);
    return length < attention.request(request).q_len ? -1 : length;
  }

  /// For a token of a request whose tokens end at `end`, and whose `length` has been checked.
  [[nodiscard]] TW_HOST_DEVICE Slot slot(int request, int token, int end, int length) const {
    const int key = length - (end - token);
    return {.request = request,
            .page = attention.page(request, key / page_size),
            .row = key % page_size};
  }

  /// Where a token's first head starts in a group's destination.
  [[nodiscard]] TW_HOST_DEVICE std::int64_t destination_of(int group, int token,
                                                           const Slot& slot) const {
    const Strided& tensor = groups[group].destination;
    return group == kQueries ? tensor.offset(0, 0, token) : tensor.offset(slot.page, 0, slot.row);
  }

  /// What is rounded into the cache. A finite value bound for fp8 must not overflow on the way.
  [[nodiscard]] TW_HOST_DEVICE float scaled(float value, float scale) const {
    const float quotient = value / scale;
    const bool saturates =
        size_of(attention.k.dtype) == 1 && std::fabs(value) <= FLT_MAX && scale != 0;
    return saturates ? clamp(quotient, -FLT_MAX, FLT_MAX) : quotient;
  }
};

/// One head of one token.
struct HeadMove {
  TW_HOST_DEVICE HeadMove(const AppendProblem& problem, int token, int head, const Slot& slot)
      : group(problem.groups[problem.group_of(head)]) {
    const int own = head - group.first_head;
    from = group.source.offset(0, own, token);
    to = problem.destination_of(problem.group_of(head), token, slot) +
         (own * group.destination.head);
    scale = group.scale.at(slot.request, own);
  }

  const HeadGroup& group;
  std::int64_t from, to;  ///< Offsets of its first dim.
  float scale;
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
