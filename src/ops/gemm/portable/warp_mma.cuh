// One warp's part of a tile: its sums, and how a stage adds to them. Every type keeps the sums as
// mma.sync lays them out, even fp32, which does not use it.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/ptx/mma_sync.cuh"
#include "cuda/tile/float8.cuh"
#include "ops/gemm/portable/stage.cuh"

namespace tilewright::cuda::portable_gemm {

template <Config C>
using Sum = std::conditional_t<C.dtype == DType::kInt8, std::int32_t, float>;

template <Config C, bool AlongDepth>
class WarpProduct {
 public:
  explicit TW_DEVICE WarpProduct(const GemmProblem& problem) : problem_(problem) {}

  TW_DEVICE void add(const Stage<C>& stage, int step, int steps) {
    if constexpr (C.dtype == DType::kFloat32) {
      TW_NO_UNROLL for (int piece = 0; piece < 2 * kSlices; ++piece) add_floats(stage, piece);
    } else {
      TW_UNROLL for (int slice = 0; slice < kSlices; ++slice) add_slice(stage, slice);
    }
    if constexpr (C.sums_blocks()) {
      if ((step + 1) * C.depth() % kScaleBlock == 0 || step + 1 == steps) close_block(stage);
    }
  }

  /// Calls visit(row, line, sum) on each of the thread's results.
  template <class Visit>
  TW_DEVICE void for_each_result(Visit visit) {
    for_each_place(
        [&](int r, int i) { visit(row(r), line(i), at(C.sums_blocks() ? totals_ : sums_, r, i)); });
  }

 private:
  static constexpr int kDown = C.warp_rows() / 16;
  static constexpr int kAcross = C.warp_columns() / 8;
  static constexpr int kWarpsAcross = kTileColumns / C.warp_columns();
  static constexpr bool kCrosswiseBytes = !AlongDepth && size_of(C.dtype) == 1;

  using Sums = Sum<C>[kDown][kAcross][4];
  using Left = std::uint32_t[kDown][4];
  using Right = std::uint32_t[2 * kAcross];

  static TW_DEVICE int first_row() {
    return static_cast<int>(threadIdx.x / 32 / kWarpsAcross) * C.warp_rows();
  }
  static TW_DEVICE int first_line() {
    return static_cast<int>(threadIdx.x / 32 % kWarpsAcross) * C.warp_columns();
  }

  // The thread's r-th row and i-th line in the tile, and the sum where they cross.

  static TW_DEVICE int row(int r) { return first_row() + fragment_row(lane_index(), r); }
  static TW_DEVICE int line(int i) {
    return first_line() + (kCrosswiseBytes ? crosswise_byte_line(lane_index(), i)
                                           : fragment_column(lane_index(), i));
  }
  static TW_DEVICE Sum<C>& at(Sums& sums, int r, int i) {
    return sums[r / 2][i / 2][(r % 2 * 2) + (i % 2)];
  }

  template <class Visit>
  static TW_DEVICE void for_each_place(Visit visit) {
    TW_UNROLL for (int r = 0; r < 2 * kDown; ++r) {
      TW_UNROLL for (int i = 0; i < 2 * kAcross; ++i) visit(r, i);
    }
  }

  TW_DEVICE void add_slice(const Stage<C>& stage, int slice) {
    Left left;
    Right right;
    TW_UNROLL for (int down = 0; down < kDown; ++down) {
      ptx::load_matrices(left[down],
                         ptx::shared_address(stage.a) +
                             left_place(lane_index(), first_row() + (16 * down), slice));
    }
    TW_UNROLL for (int pair = 0; pair < kAcross / 2; ++pair) {
      read_right(right + (4 * pair), ptx::shared_address(stage.b), first_line() + (16 * pair),
                 slice);
    }
    if constexpr (C.is_float8()) {
      add_float8(left, right);
    } else if constexpr (C.dtype == DType::kInt8) {
      multiply<std::int8_t>(left, right);
    } else {
      multiply<std::conditional_t<C.dtype == DType::kFloat16, Half, BFloat16>>(left, right);
    }
  }

  /// Two right operands.
  static TW_DEVICE void read_right(std::uint32_t* to, std::uint32_t b, int line, int slice) {
    if constexpr (AlongDepth) {
      ptx::load_matrices(to, b + right_place(lane_index(), line, slice));
    } else if constexpr (kCrosswiseBytes) {
      std::uint32_t mixed[4];
      ptx::load_matrices_transposed(mixed, b + crosswise_byte_place(lane_index(), line, slice));
      TW_UNROLL for (int i = 0; i < 2; ++i) {
        to[i] = __byte_perm(mixed[2 * i], mixed[(2 * i) + 1], 0x6420);
        to[2 + i] = __byte_perm(mixed[2 * i], mixed[(2 * i) + 1], 0x7531);
      }
    } else {
      ptx::load_matrices_transposed(to, b + crosswise_place(lane_index(), line, slice));
    }
  }

  template <class Element>
  TW_DEVICE void multiply(const Left& left, const Right& right) {
    TW_UNROLL for (int down = 0; down < kDown; ++down) {
      TW_UNROLL for (int across = 0; across < kAcross; ++across) {
        ptx::mma_sync<Element>(sums_[down][across], left[down], right + (2 * across));
      }
    }
  }

  /// fp16 holds both fp8 types exactly. Widening reorders the depth, but alike in a and in b.
  TW_DEVICE void add_float8(const Left& left, const Right& right) {
    const auto widen = [](std::uint32_t word, int high, const Matrix& source) {
      return source.dtype == DType::kFloat8E4M3 ? widen_pair<Half, true>(word, high != 0)
                                                : widen_pair<Half, false>(word, high != 0);
    };
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      Left wide_left;
      Right wide_right;
      TW_UNROLL for (int down = 0; down < kDown; ++down) {
        TW_UNROLL for (int i = 0; i < 4; ++i) {
          wide_left[down][i] = widen(left[down][(2 * half) + (i % 2)], i / 2, problem_.a);
        }
      }
      TW_UNROLL for (int i = 0; i < 2 * kAcross; ++i) {
        wide_right[i] = widen(right[(i / 2 * 2) + half], i % 2, problem_.b);
      }
      multiply<Half>(wide_left, wide_right);
    }
  }

  /// Four steps of depth. Tensor cores would round the inputs.
  TW_DEVICE void add_floats(const Stage<C>& stage, int piece) {
    const auto read = [](const std::byte* panel, int row, int piece) {
      return reinterpret_cast<const float*>(
          __builtin_assume_aligned(panel + panel_place(row, piece), kPieceBytes));
    };
    float left[2 * kDown][4];
    float right[2 * kAcross][4];
    TW_UNROLL for (int k = 0; k < 4; ++k) {
      TW_UNROLL for (int r = 0; r < 2 * kDown; ++r) left[r][k] = read(stage.a, row(r), piece)[k];
      TW_UNROLL for (int i = 0; i < 2 * kAcross; ++i) {
        // Crosswise, the warp's 32 lines are one panel.
        right[i][k] = AlongDepth ? read(stage.b, line(i), piece)[k]
                                 : read(stage.b, first_line() + (4 * piece) + k,
                                        line(i) % 32 / 4)[line(i) % 4];
      }
    }
    TW_UNROLL for (int k = 0; k < 4; ++k) {
      for_each_place(
          [&](int r, int i) { at(sums_, r, i) = fmaf(left[r][k], right[i][k], at(sums_, r, i)); });
    }
  }

  TW_DEVICE void close_block(const Stage<C>& stage) {
    for_each_place([&](int r, int i) {
      float& sum = at(sums_, r, i);
      if constexpr (C.is_float8()) {
        at(totals_, r, i) += sum * stage.scales[row(r)] * stage.scales[C.rows + line(i)];
      } else {
        at(totals_, r, i) += sum;
      }
      sum = 0;
    });
  }

  const GemmProblem& problem_;
  Sums sums_{};
  Sums totals_{};  ///< Of the closed blocks, in the types that have them.
};

}  // namespace tilewright::cuda::portable_gemm
