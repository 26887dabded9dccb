// Turns a tile's finished sums into output: scales, bias, c, activation and gate.
#pragma once

#include <array>
#include <cstdint>

#include "core/host_device.h"
#include "ops/gemm/cpu/loops.h"
#include "ops/gemm/cpu/tile.h"
#include "ops/gemm/problem.h"

namespace tilewright::cpu {

/// Adjacent columns of b, and where their sums start in each row of a tile.
struct Part {
  Range columns;
  int place = 0;
};

/// The columns of b behind some of the output's. Only a gate in halves has a second part.
inline std::array<Part, 2> parts_of(const GemmProblem& problem, Range columns) {
  const auto [begin, end] = columns;
  switch (problem.gate.layout) {
    case Gate::Layout::kInterleaved:
      return {Part{.columns = {.begin = 2 * begin, .end = 2 * end}}};
    case Gate::Layout::kHalves:
      return {Part{.columns = columns},
              Part{.columns = {.begin = problem.up_column(begin), .end = problem.up_column(end)},
                   .place = round_up(columns.size(), kMaxLanes)}};
    default:
      return {Part{.columns = columns}};
  }
}

struct TileSums {
  float* values;                ///< Overwritten.
  const std::uint32_t* totals;  ///< For int8, these hold the sums instead.
  std::int64_t stride;
};

void finish(const GemmProblem& problem, const GemmKernels& kernels, const ProductTile& tile,
            const TileSums& sums);

}  // namespace tilewright::cpu
