// A validated rotary embedding, as plain data for every back end.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "core/indices.h"
#include "core/strided.h"

namespace tilewright {

struct RopeProblem {
  int tokens = 0, q_heads = 0, kv_heads = 0;  ///< tokens x heads() fits an int.
  int offset = 0, pairs = 0;                  ///< 2 x pairs dims turn, from `offset` on.
  bool interleaved = false;

  Strided q, k;
  Indices positions;
  Matrix cos_sin;
  int table_rows = 0;

  /// q's, and then k's.
  [[nodiscard]] TW_HOST_DEVICE int heads() const { return q_heads + kv_heads; }
  [[nodiscard]] TW_HOST_DEVICE const Strided& tensor_of(int head) const {
    return head < q_heads ? q : k;
  }
  /// Where the first value of a pair lies in tensor_of(head).
  [[nodiscard]] TW_HOST_DEVICE std::int64_t pair_at(int token, int head, int pair) const {
    return tensor_of(head).offset(0, head < q_heads ? head : head - q_heads, token,
                                  offset + (interleaved ? 2 * pair : pair));
  }
  /// Dims from a pair's first value to its second.
  [[nodiscard]] TW_HOST_DEVICE int partner() const { return interleaved ? 1 : pairs; }
  [[nodiscard]] TW_HOST_DEVICE bool in_table(std::int64_t position) const {
    return position >= 0 && position < table_rows;
  }
};

template <class Real>
TW_HOST_DEVICE void rotate_pair(Real& a, Real& b, Real cos, Real sin) {
  const Real turned = (a * cos) - (b * sin);
  b = (b * cos) + (a * sin);
  a = turned;
}

}  // namespace tilewright
