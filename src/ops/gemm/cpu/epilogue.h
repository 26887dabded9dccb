// The CPU epilogue: turns a tile's accumulators into output, by scales, bias, c, activation and
// gate.
#pragma once

#include <array>
#include <cstdint>

#include "core/host_device.h"
#include "ops/gemm/cpu/loops.h"
#include "ops/gemm/cpu/tile.h"
#include "ops/gemm/problem.h"

namespace tilewright::cpu {

/// Adjacent columns of b, and where their accumulators start in each row of a tile.
struct ColumnSpan {
  Range columns;
  int place = 0;
};

/// The columns of b behind some of the output's. Only a gate in halves has a second span.
inline std::array<ColumnSpan, 2> spans_of(const GemmProblem& problem, Range columns) {
  const auto [begin, end] = columns;
  switch (problem.gate.layout) {
    case Gate::Layout::kInterleaved:
      return {ColumnSpan{.columns = {.begin = 2 * begin, .end = 2 * end}}};
    case Gate::Layout::kHalves:
      return {
          ColumnSpan{.columns = columns},
          ColumnSpan{.columns = {.begin = problem.up_column(begin), .end = problem.up_column(end)},
                     .place = round_up(columns.size(), kMaxLanes)}};
    default:
      return {ColumnSpan{.columns = columns}};
  }
}

struct GemmAccumulators {
  float* values;                ///< Overwritten.
  const std::uint32_t* totals;  ///< For int8, these are the accumulators instead.
  std::int64_t stride;
};

void finish(const GemmProblem& problem, const GemmKernels& kernels, const GemmTile& tile,
            const GemmAccumulators& acc);

}  // namespace tilewright::cpu
