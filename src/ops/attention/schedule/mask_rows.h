// A mask, summed up row by row before attention starts. Most masks are padding, documents or
// windows, whose every row sees one run of keys. A kernel then needs only that run, and never reads
// the mask. For any other row, the run still says which KV blocks can be skipped.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/operator.h"
#include "ops/attention/problem.h"

namespace tilewright::cuda::schedule {

struct alignas(8) MaskRow {
  int coded_begin;  ///< Complemented, unless the row is solid.
  int end;

  /// From the first key that the row does not hide, to the last.
  [[nodiscard]] TW_HOST_DEVICE Range keys() const {
    return {.begin = is_solid() ? coded_begin : ~coded_begin, .end = end};
  }
  /// Whether the mask leaves the logits of all those keys as they are.
  [[nodiscard]] TW_HOST_DEVICE bool is_solid() const { return coded_begin >= 0; }
};

/// One for each row that the mask stores. Strides are 0 where it is broadcast.
struct MaskRows {
  MaskRow* data = nullptr;
  int batch = 0, head = 0, query = 0;
  std::int64_t count = 0;

  MaskRows() = default;
  explicit MaskRows(const AttentionProblem& problem) : count(problem.mask.data != nullptr ? 1 : 0) {
    const auto add_axis = [&](int& stride, std::int64_t stored_stride, int size) {
      if (stored_stride == 0) return;
      stride = static_cast<int>(count);
      count *= size;
    };
    add_axis(query, problem.mask.row, problem.q_rows);
    add_axis(head, problem.mask.head, problem.heads);
    add_axis(batch, problem.mask.batch, problem.batch);
  }

  [[nodiscard]] std::size_t bytes() const { return count * sizeof(MaskRow); }

  [[nodiscard]] TW_HOST_DEVICE MaskRow at(int request, int of_head, int of_query) const {
    return data[(std::int64_t{request} * batch) + ((of_head * head) + (of_query * query))];
  }
};

/// Launches the kernel that fills them in.
void sum_up_mask(const AttentionProblem& problem, const MaskRows& rows, const Launch& launch);

}  // namespace tilewright::cuda::schedule
