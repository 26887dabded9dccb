// Cuts a tile's part of a or b into the boxes that TMA copies. Positions and extents count along
// `mn`: rows of a, or columns of b. This is plain arithmetic, which the tests run on the host.
#pragma once

#include <limits>

#include "core/divisor.h"
#include "core/host_device.h"

namespace tilewright::cuda::hopper_gemm {

/// One CTA's boxes. They start at `first`, `first + step` and so on, within the tile.
struct Boxes {
  int first = 0, step = 0;
  int extent = 0;         ///< Of all that arrives, from this CTA and by multicast.
  bool is_short = false;  ///< There is at most one box, and it is the operand's last.

  [[nodiscard]] TW_HOST_DEVICE bool just_one() const {
    return first < extent && extent - first <= step;
  }
};

/// TMA would fill a box past an operand's end with zeros, but takes about three times as long over
/// those rows as over real ones. So the last box is shorter. The rest of its stage holds stale
/// data, whose results are dropped.
struct Boxing {
  Divisor box_mn;
  int end = std::numeric_limits<int>::max();  ///< Of the operand. The default lets boxes overrun.
  int last_mn = 0;                            ///< Of the box that `end` cuts short, if any.

  /// For the tile that starts at `mn`. The CTAs that share it take its boxes in turn.
  [[nodiscard]] TW_HOST_DEVICE Boxes of(int mn, int extent, int rank, int sharers) const {
    const int box = box_mn.value();
    return {.first = rank * box,
            .step = sharers * box,
            .extent = clamp(end - mn, 0, (extent + box - 1) / box_mn * box),
            .is_short = last_mn > 0 && end - mn < (rank + 1) * box};
  }
};

}  // namespace tilewright::cuda::hopper_gemm
