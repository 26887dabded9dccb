// Whether strided tensors share memory. Comparing their address ranges is not enough: views that
// interleave, such as the K and V halves of one pool, are common and share nothing.
//
// The exact question is NP-hard, so the search is bounded. Views made by slicing and transposing
// end far sooner; a layout that outlasts the bound counts as overlapping, and so is refused.
#pragma once

#include "tilewright/tensor.h"

namespace tilewright {

constexpr bool is_empty(const TensorView& view) {
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 0) return true;
  }
  return false;
}

/// Whether some byte belongs to both tensors.
bool overlap(const TensorView& first, const TensorView& second);

/// Whether two indices name the same element.
bool overlaps_itself(const TensorView& view);

}  // namespace tilewright
