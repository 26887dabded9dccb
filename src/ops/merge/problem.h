// A validated merge of two partial attention results, as plain data for every back end.
#pragma once

#include "core/strided.h"

namespace tilewright {

/// Each side is weighted by exp(its LSE - the merged LSE). A side whose LSE is -inf adds nothing,
/// whatever its output holds; two such sides give zeros and -inf. No output overlaps an input.
struct MergeProblem {
  int batch = 0;  ///< 1 in the packed layout.
  int heads = 0, rows = 0, dim = 0;

  Strided out_a, out_b, out;  ///< All fp16, all bf16 or all fp32.
  Strided lse_a, lse_b, lse;  ///< fp32, by (batch, head, row).
};

}  // namespace tilewright
