// How the memory-bound kernels share out a list of rows: each row goes to a few neighbouring
// threads, which take a chunk each.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/host_device.h"
#include "core/operator.h"
#include "cuda/runtime.h"
#include "cuda/tile/chunk.cuh"

namespace tilewright::cuda {

class RowWalk {
 public:
  static constexpr int kThreads = 256;

  RowWalk(std::int64_t rows, int width) : rows_(rows) {
    while (row_threads() < kThreads && row_threads() * kChunkSize < width) ++shift_;
  }

  [[nodiscard]] LaunchShape shape() const {
    constexpr std::int64_t kMostCtas = 1 << 20;
    const auto ctas = ceil_div<std::int64_t>(rows_, kThreads >> shift_);
    return {.grid = dim3(static_cast<unsigned>(min(ctas, kMostCtas))), .threads = kThreads};
  }

  /// Calls visit(row) for each row of which the thread has a part.
  template <class Visit>
  TW_DEVICE void for_each_row(Visit visit) const {
    const std::int64_t cta_rows = kThreads >> shift_;
    TW_NO_UNROLL for (std::int64_t row = (blockIdx.x * cta_rows) + (threadIdx.x >> shift_);
                      row < rows_; row += gridDim.x * cta_rows) {
      visit(row);
    }
  }

  /// Calls visit(first column) for the thread's chunks of a row.
  template <class Visit>
  TW_DEVICE void for_each_chunk(int width, Visit visit) const {
    const auto step = static_cast<unsigned>(row_threads() * kChunkSize);
    TW_NO_UNROLL for (std::int64_t column = (threadIdx.x * kChunkSize) & (step - 1); column < width;
                      column += step) {
      visit(column);
    }
  }

  /// True for one thread of each row.
  [[nodiscard]] TW_DEVICE bool leads_row() const {
    return (threadIdx.x & (row_threads() - 1)) == 0;
  }

 private:
  [[nodiscard]] TW_HOST_DEVICE int row_threads() const { return 1 << shift_; }

  std::int64_t rows_;
  int shift_ = 0;
};

/// An operator that is the only one of its operation on a GPU, and takes any problem.
template <class Problem>
class RowOperator : public Operator<Problem> {
 public:
  using Operator<Problem>::Operator;

  [[nodiscard]] std::string_view refusal(const Problem& /*problem*/,
                                         const Target& target) const override {
    return target.sm < 80 ? "needs a GPU of compute capability 8.0 or later" : "";
  }

 protected:
  /// For an H100.
  static double microseconds_to_move(double bytes) {
    constexpr double kOverhead = 3;
    constexpr double kBytesPerMicrosecond = 3e6;
    return kOverhead + (bytes / kBytesPerMicrosecond);
  }
};

}  // namespace tilewright::cuda
