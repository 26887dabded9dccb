// Shared prefixes (cascade attention): decode requests whose block tables begin with the same pages
// read those once. Pure arithmetic, tested on the host; prefix_search.cuh finds them on the device.
//
// A prefix is planned as one more request. Its queries run from its first member's to its last's,
// and all of them see all its keys. Each member keeps only the keys that follow, and the combine
// kernel adds the two parts as it adds KV splits. A request that lies between two members is worked
// on too, but nobody reads those rows.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "ops/attention/schedule/plan.h"

namespace tilewright::cuda::schedule {

struct PrefixRule {
  /// No shorter prefix is looked for. 0 if none is.
  int least_keys = 0;
  int mark_column = 0;  ///< Of the block table: where such a prefix ends.
  /// The search holds up the launch, so it must stand to spare each KV head this many keys.
  float least_spared_keys = 0;

  /// A window, ALiBi or a scale for each request would set the members' rows apart.
  static PrefixRule of(const AttentionProblem& problem, int workers) {
    constexpr int kLeastKeys = 512;
    const auto by_request = [](const HeadScale& scale) { return scale.batch != 0; };
    if (problem.layout != KvLayout::kPaged || problem.batch < 2 || problem.batch_invariant ||
        problem.kv_rows <= kLeastKeys || problem.band.left < problem.kv_rows ||
        problem.alibi_slopes.data != nullptr ||
        std::ranges::any_of(std::initializer_list<HeadScale>{problem.q_scale, problem.k_scale,
                                                             problem.v_scale, problem.out_scale},
                            by_request)) {
      return {};
    }
    const int spared = kLeastKeys * workers / problem.kv_heads;
    const int keys = std::max(kLeastKeys, spared / (problem.batch - 1));
    if (keys >= problem.kv_rows) return {};
    return {.least_keys = keys,
            .mark_column = (keys - 1) / problem.page_size,
            .least_spared_keys = static_cast<float>(spared)};
  }

  [[nodiscard]] TW_HOST_DEVICE bool is_on() const { return least_keys > 0; }

  /// A prefix has at least two members.
  [[nodiscard]] int most_entries(int batch) const { return batch + (is_on() ? batch / 2 : 0); }

  /// The keys that a request could share: those that all its queries see, if it decodes.
  [[nodiscard]] TW_HOST_DEVICE int history_of(const Tiling& tiling, const Request& request) const {
    const bool decodes = request.q_len > 0 && tiling.rows_of(request) <= kWarpgroupTileRows;
    return decodes && request.position(0) >= least_keys ? request.position(0) : 0;
  }
};

/// Some requests that have `keys` keys in common, in whole KV blocks.
struct Prefix {
  int keys = kMaxLength;
  int members = 0;
  Range queries{.begin = kMaxLength, .end = 0};

  [[nodiscard]] TW_HOST_DEVICE Entry entry(int any_member) const {
    return {.request = {.q_start = queries.begin,
                        .q_len = queries.size(),
                        .kv_len = keys + queries.size()},
            .partner = any_member,
            .is_prefix = true};
  }

  /// What is left of a member.
  [[nodiscard]] TW_HOST_DEVICE Entry rest_of(Request request, int own_entry) const {
    request.kv_start = keys;
    request.kv_len -= keys;
    return {.request = request, .partner = own_entry};
  }

  /// A full tile takes up to twice as long as one member's would.
  [[nodiscard]] TW_HOST_DEVICE bool pays(const Tiling& tiling) const {
    return members >= 2 && members >= 2 * tiling.tiles_of({.q_len = queries.size()});
  }
};

}  // namespace tilewright::cuda::schedule
