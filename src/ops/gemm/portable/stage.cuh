// One k-block of the operands in shared memory, and the copies that bring it. What does not exist
// arrives as zeros, so the MMAs need no masks.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/matrix.cuh"
#include "ops/gemm/portable/layout.h"
#include "ops/gemm/portable/packed_scale.cuh"
#include "ops/gemm/portable/plan.h"

namespace tilewright::cuda::portable_gemm {

template <Config C>
struct alignas(kPanelBytes) Stage {
  std::byte a[C.parts * C.rows * kPanelBytes];
  std::byte b[kTileColumns * kPanelBytes];
  /// The rows', and then the columns'.
  float scales[C.scales()][C.is_float8() ? C.rows + kTileColumns : 1];
};

template <Config C, bool KMajorB>
class Loader {
 public:
  TW_DEVICE Loader(const Plan& plan, const Tile& tile)
      : plan_(plan), problem_(plan.problem), tile_(tile) {}

  TW_DEVICE void fetch(Stage<C>& stage, int k_block) const {
    TW_UNROLL for (int part = 0; part < C.parts; ++part) fetch_part(stage, k_block, part);
  }

  /// Into L2: a k-block of a K-major b, with a cache line for each thread.
  TW_DEVICE void prefetch(int k_block) const {
    const auto line = static_cast<int>(threadIdx.x);
    const int k = (k_block * C.block_k()) + (line % C.parts * kPartK);
    const std::int64_t offset =
        problem_.b.offset(tile_.batch, k, plan_.column_of_b(tile_, line / C.parts));
    if (k < problem_.k)
      ptx::prefetch(static_cast<const std::byte*>(problem_.b.data) + (offset * kValueBytes));
  }

 private:
  static constexpr int kHalf = C.columns() / 2;
  static constexpr int kPartK = C.block_k() / C.parts;
  static constexpr int kValueBytes = size_of(C.dtype);
  static constexpr int kVectorValues = kVectorBytes / kValueBytes;
  static constexpr int kRowThreads = kPanelBytes / kVectorBytes;
  static constexpr int kPassRows = kThreads / kRowThreads;

  static TW_DEVICE int own_vector() { return static_cast<int>(threadIdx.x % kRowThreads); }
  static TW_DEVICE int own_value() { return own_vector() * kVectorValues; }

  TW_DEVICE void fetch_part(Stage<C>& stage, int k_block, int part) const {
    const int k = (k_block * C.block_k()) + (part * kPartK);
    const int own_k = k + own_value();
    const int values = problem_.k - own_k;
    const Matrix& a = problem_.a;
    const Matrix& b = problem_.b;
    fetch_panel<C.rows>(stage.a + (part * C.rows * kPanelBytes), a,
                        a.offset(tile_.batch, tile_.row, 0) + own_k, a.row, tile_.rows, values);
    if constexpr (C.packed) {
      dequantize(stage, k);
    } else if constexpr (KMajorB) {
      TW_UNROLL for (int tile_column = 0; tile_column < C.columns(); tile_column += kHalf) {
        const Range columns = plan_.columns_from(tile_, tile_column);
        fetch_panel<kHalf>(stage.b + (((part * C.columns()) + tile_column) * kPanelBytes), b,
                           b.offset(tile_.batch, 0, columns.begin) + own_k, b.column,
                           columns.size(), values);
      }
    } else {
      TW_UNROLL for (int tile_column = 0; tile_column < kTileColumns; tile_column += C.block_k()) {
        const Range columns = plan_.columns_from(tile_, tile_column + own_value());
        fetch_panel<C.block_k()>(stage.b + (tile_column * kPanelBytes), b,
                                 b.offset(tile_.batch, k, 0) + columns.begin, b.row, problem_.k - k,
                                 columns.size());
      }
    }
    if constexpr (C.is_float8()) {
      const int thread = static_cast<int>(threadIdx.x);
      const Range rows{.begin = tile_.row + thread, .end = tile_.row + tile_.rows};
      TW_UNROLL for (int i = 0; i < C.scales(); ++i) {
        const auto block = [&](int side) {
          return C.small_blocks ? min(k + (i * kSmallScaleBlock), problem_.k - 1) / side : k_block;
        };
        float* to = stage.scales[i] + thread;
        if (thread < C.rows) fetch_scale(*to, problem_.a_scale, rows, block(problem_.a_block));
        fetch_scale(to[C.rows], problem_.b_scale, plan_.columns_from(tile_, thread),
                    block(problem_.b_block));
      }
    }
  }

  /// `offset` is that of the thread's vector in the panel's first row, and `values` counts from it.
  template <int Rows>
  static TW_DEVICE void fetch_panel(std::byte* panel, const Matrix& matrix, std::int64_t offset,
                                    std::int64_t stride, int rows, int values) {
    const int own_row = static_cast<int>(threadIdx.x / kRowThreads);
    const std::uint32_t to = ptx::shared_address(panel) + panel_place(own_row, own_vector());
    const auto* from =
        static_cast<const std::byte*>(matrix.data) + ((offset + (own_row * stride)) * kValueBytes);
    TW_UNROLL for (int row = 0; row < Rows; row += kPassRows) {
      ptx::copy_async<kVectorBytes>(to + (row * kPanelBytes), from,
                                    row < rows - own_row && values > 0);
      from += stride * kPassRows * kValueBytes;
    }
  }

  /// A k-block of fp32 is one chunk of codes, and each thread takes a column's.
  TW_DEVICE void dequantize(Stage<C>& stage, int first_k) const {
    const Packing& packing = problem_.packing;
    const auto tile_column = static_cast<int>(threadIdx.x);
    const int column = plan_.column_of_b(tile_, tile_column);
    const auto* words = reinterpret_cast<const std::uint32_t*>(
        static_cast<const std::byte*>(problem_.b.data) + problem_.b.offset(tile_.batch, 0, column) +
        (first_k / 2));
    TW_NO_UNROLL for (int j = 0; j < kChunkCodes / 8; ++j) {
      const int k = min(first_k + (8 * j), problem_.k - 1);
      const std::int64_t entry = packing.offset(tile_.batch, k >> packing.group_shift, column);
      const float scale = scale_at(packing, entry);
      const int zero = packing.zeros != nullptr ? packing.zeros[entry] : kUsualZero;
      TW_UNROLL for (int i = 0; i < 8; ++i) {
        const int code = static_cast<int>(words[i / 2] >> ((4 * j) + (i % 2 * 16))) & 15;
        const float value =
            packing.format == WeightFormat::kInt4 ? static_cast<float>(code - zero) : e2m1(code);
        reinterpret_cast<float*>(stage.b + panel_place(tile_column, (2 * j) + (i / 4)))[i % 4] =
            first_k + (8 * j) + i < problem_.k ? value * scale : 0.0F;
      }
    }
  }

  static TW_DEVICE float e2m1(int code) {
    return __int_as_float(((code & 8) << 28) | ((code & 7) << 22)) * 0x1p126F;
  }

  /// A scale that does not vary with K is left to the epilogue.
  TW_DEVICE void fetch_scale(float& to, const OperandScale& scale, Range mn, int k_block) const {
    if (!scale.varies_with_k()) {
      to = 1.0F;
    } else if (scale.bytes < 4) {  // Too small for cp.async.
      to = mn.size() > 0 ? scale.at(tile_.batch, mn.begin, k_block) : 0.0F;
    } else {
      ptx::copy_async<sizeof(float)>(ptx::shared_address(&to),
                                     scale.address(tile_.batch, mn.begin, k_block), mn.size() > 0);
    }
  }

  const Plan& plan_;
  const GemmProblem& problem_;
  const Tile& tile_;
};

}  // namespace tilewright::cuda::portable_gemm
