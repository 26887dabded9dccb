// Cuts a tile's part of a or b into the boxes that TMA copies. A `line` is a row of a or a column
// of b. This is plain arithmetic, which the tests run on the host.
#pragma once

#include <limits>

#include "core/divisor.h"
#include "core/host_device.h"

namespace tilewright::cuda::hopper_gemm {

/// One thread block's boxes. They start at lines `first`, `first + step` and so on of the tile.
struct Boxes {
  int first = 0, step = 0;
  int lines = 0;          ///< That arrive, from this block's boxes and from its partner's.
  bool is_short = false;  ///< There is at most one, and it is the operand's last.

  [[nodiscard]] TW_HOST_DEVICE bool just_one() const {
    return first < lines && lines - first <= step;
  }
};

/// TMA would fill lines past an operand's end with zeros, but takes about three times as long over
/// those as over real ones. So the last box is shorter, and the rest of its stage holds leftovers,
/// whose sums are dropped.
struct Boxing {
  Divisor box_lines;
  int end = std::numeric_limits<int>::max();  ///< As here, if boxes may run past it after all.
  int last_lines = 0;                         ///< Of the box that `end` cuts short, if any.

  /// For the tile with these lines. The blocks that share it take its boxes in turn.
  [[nodiscard]] TW_HOST_DEVICE Boxes of(int line, int lines, int rank, int sharers) const {
    const int box = box_lines.value();
    return {.first = rank * box,
            .step = sharers * box,
            .lines = clamp(end - line, 0, (lines + box - 1) / box_lines * box),
            .is_short = last_lines > 0 && end - line < (rank + 1) * box};
  }
};

}  // namespace tilewright::cuda::hopper_gemm
