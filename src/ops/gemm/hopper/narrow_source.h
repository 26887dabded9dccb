// What the Hopper kernels share on the host for narrow weights: which they take, and how TMA
// reads their tables.
#pragma once

#include <cuda.h>

#include <string_view>

#include "ops/gemm/narrow/layout.h"

namespace tilewright::cuda::narrow_gemm {

/// Both are by (column, gate or up, group, matrix).
struct TableMaps {
  CUtensorMap scales, zeros;
};

/// An empty view, or why weights that are rounded to a's type would not do, or TMA cannot read
/// their tables. The portable kernels take those.
std::string_view hopper_refusal(const GemmProblem& problem);

TableMaps describe_tables(const GemmProblem& problem, const Layout& layout, int matrices);

}  // namespace tilewright::cuda::narrow_gemm
