// Attention for new tokens, whose keys and values are first appended to a paged cache. It is plain
// data, so kernels take it by value.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "core/indices.h"
#include "core/strided.h"
#include "ops/attention/problem.h"

namespace tilewright {

/// What happens to each head of q and k before attention: an RMS norm, and then RoPE.
struct HeadTransform {
  Matrix q_norm, k_norm;  ///< Weights by column. Each is null if there is no such norm.
  float norm_eps = 0.0F, norm_offset = 0.0F;

  Indices positions;
  Matrix cos_sin;
  int table_rows = 0;
  int pairs = 0;  ///< The first 2 x pairs dims turn. 0 if there is no RoPE.
  bool interleaved = false;

  [[nodiscard]] TW_HOST_DEVICE bool in_table(std::int64_t position) const {
    return position >= 0 && position < table_rows;
  }
};

struct AppendAttentionProblem {
  AttentionProblem attention;  ///< Paged. Its q is the caller's, before the transform.
  Strided new_k, new_v;        ///< By (head, token), in q's type.
  HeadTransform transform;
  bool batch_invariant = false;  ///< As attention's, where dispatch looks for it.
};

}  // namespace tilewright
