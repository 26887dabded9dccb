// One step's operands in shared memory, and the copies that bring them. What does not exist arrives
// as zeros, so the products need no masks.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/matrix.cuh"
#include "ops/gemm/portable/layout.h"
#include "ops/gemm/portable/plan.h"

namespace tilewright::cuda::portable_gemm {

template <Config C>
struct alignas(kPanelBytes) Stage {
  std::byte a[C.rows * kPanelBytes];
  std::byte b[kTileColumns * kPanelBytes];
  float scales[C.is_float8() ? C.rows + kTileColumns : 1];  ///< The rows', and then the lines'.
};

template <Config C, bool AlongDepth>
class Loader {
 public:
  TW_DEVICE Loader(const Plan& plan, const Tile& tile)
      : plan_(plan), problem_(plan.problem), tile_(tile) {}

  TW_DEVICE void fetch(Stage<C>& stage, int step) const {
    const int depth = step * C.depth();
    const int own_depth = depth + own_value();
    const int values = problem_.depth - own_depth;
    const Matrix& a = problem_.a;
    const Matrix& b = problem_.b;
    fetch_panel<C.rows>(stage.a, a, a.offset(tile_.batch, tile_.row, 0) + own_depth, a.row,
                        tile_.rows, values);
    if constexpr (AlongDepth) {
      TW_UNROLL for (int line = 0; line < kTileColumns; line += Plan::kHalf) {
        const Range columns = plan_.columns_from(tile_, line);
        fetch_panel<Plan::kHalf>(stage.b + (line * kPanelBytes), b,
                                 b.offset(tile_.batch, 0, columns.begin) + own_depth, b.column,
                                 columns.size(), values);
      }
    } else {
      TW_UNROLL for (int line = 0; line < kTileColumns; line += C.depth()) {
        const Range columns = plan_.columns_from(tile_, line + own_value());
        fetch_panel<C.depth()>(stage.b + (line * kPanelBytes), b,
                               b.offset(tile_.batch, depth, 0) + columns.begin, b.row,
                               problem_.depth - depth, columns.size());
      }
    }
    if constexpr (C.is_float8()) {
      const int thread = static_cast<int>(threadIdx.x);
      const Range rows{.begin = tile_.row + thread, .end = tile_.row + tile_.rows};
      if (thread < C.rows) fetch_scale(stage.scales[thread], problem_.a_scale, rows, step);
      fetch_scale(stage.scales[C.rows + thread], problem_.b_scale,
                  plan_.columns_from(tile_, thread), step);
    }
  }

 private:
  static constexpr int kValueBytes = size_of(C.dtype);
  static constexpr int kPieceValues = kPieceBytes / kValueBytes;
  static constexpr int kRowThreads = kPanelBytes / kPieceBytes;
  static constexpr int kPassRows = kThreads / kRowThreads;

  static TW_DEVICE int own_piece() { return static_cast<int>(threadIdx.x % kRowThreads); }
  static TW_DEVICE int own_value() { return own_piece() * kPieceValues; }

  /// `offset` is that of the thread's piece in the panel's first row, and `values` counts from it.
  template <int Rows>
  static TW_DEVICE void fetch_panel(std::byte* panel, const Matrix& matrix, std::int64_t offset,
                                    std::int64_t stride, int rows, int values) {
    const int own_row = static_cast<int>(threadIdx.x / kRowThreads);
    const std::uint32_t to = ptx::shared_address(panel) + panel_place(own_row, own_piece());
    const auto* from =
        static_cast<const std::byte*>(matrix.data) + ((offset + (own_row * stride)) * kValueBytes);
    TW_UNROLL for (int row = 0; row < Rows; row += kPassRows) {
      ptx::copy_async<kPieceBytes>(to + (row * kPanelBytes), from,
                                   row < rows - own_row && values > 0);
      from += stride * kPassRows * kValueBytes;
    }
  }

  /// A scale that does not vary with the depth is left to the epilogue.
  TW_DEVICE void fetch_scale(float& to, const OperandScale& scale, Range lines, int block) const {
    if (!scale.varies_with_depth()) {
      to = 1.0F;
    } else if (scale.bytes < 4) {  // Too small for cp.async.
      to = lines.size() > 0 ? scale.at(tile_.batch, lines.begin, block) : 0.0F;
    } else {
      ptx::copy_async<sizeof(float)>(ptx::shared_address(&to),
                                     scale.address(tile_.batch, lines.begin, block),
                                     lines.size() > 0);
    }
  }

  const Plan& plan_;
  const GemmProblem& problem_;
  const Tile& tile_;
};

}  // namespace tilewright::cuda::portable_gemm
