// A mask, summed up row by row before attention starts. Most masks are padding, documents or
// windows, whose every row sees one run of keys. A kernel then needs only that run, and never reads
// the mask. For any other row, its Stretches say which KV blocks to skip, and where to read it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/operator.h"
#include "ops/attention/problem.h"
#include "ops/attention/schedule/mask_map.h"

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
  Stretches* stretches = nullptr;
  MaskRow* data = nullptr;
  int batch = 0, head = 0, query = 0;
  int shift = 0;  ///< Of the stretches.
  std::int64_t count = 0;

  MaskRows() = default;
  explicit MaskRows(const AttentionProblem& problem)
      : shift(stretch_shift(problem.kv_rows)), count(problem.mask.data != nullptr ? 1 : 0) {
    const auto add_axis = [&](int& stride, std::int64_t stored_stride, int size) {
      if (stored_stride == 0) return;
      stride = static_cast<int>(count);
      count *= size;
    };
    add_axis(query, problem.mask.row, problem.q_rows);
    add_axis(head, problem.mask.head, problem.heads);
    add_axis(batch, problem.mask.batch, problem.batch);
  }

  [[nodiscard]] std::size_t bytes() const { return count * (sizeof(Stretches) + sizeof(MaskRow)); }
  void lay_out(std::byte* memory) {
    stretches = reinterpret_cast<Stretches*>(memory);
    data = reinterpret_cast<MaskRow*>(stretches + count);
  }

  [[nodiscard]] TW_HOST_DEVICE std::int64_t index(int request, int of_head, int of_query) const {
    return (std::int64_t{request} * batch) + ((of_head * head) + (of_query * query));
  }
};

#ifdef __CUDACC__
TW_DEVICE Stretches across_warp(const Stretches& own) {
  const auto any = [](std::uint64_t bits) {
    const std::uint64_t high = __reduce_or_sync(~0U, static_cast<unsigned>(bits >> 32));
    return (high << 32) | __reduce_or_sync(~0U, static_cast<unsigned>(bits));
  };
  return {.seen = any(own.seen), .touched = any(own.touched)};
}
#endif

/// Launches the kernel that fills them in.
void sum_up_mask(const AttentionProblem& problem, const MaskRows& rows, const Launch& launch);

}  // namespace tilewright::cuda::schedule
