// One warp's part of a tile: its accumulators, and how a stage adds to them. Every type keeps them
// as mma.sync lays them out, even fp32, which does not use it.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/ptx/mma_sync.cuh"
#include "cuda/tile/float8.cuh"
#include "ops/gemm/portable/stage.cuh"

namespace tilewright::cuda::portable_gemm {

template <Config C>
using Accum = std::conditional_t<C.dtype == DType::kInt8, std::int32_t, float>;

template <Config C, bool KMajorB>
class WarpTile {
 public:
  explicit TW_DEVICE WarpTile(const GemmProblem& problem) : problem_(problem) {}

  TW_DEVICE void add(const Stage<C>& stage, int k_block, int end) {
    if constexpr (C.dtype == DType::kFloat32) {
      TW_NO_UNROLL for (int vector = 0; vector < 2 * kSlices; ++vector) add_floats(stage, vector);
    } else if constexpr (C.small_blocks) {
      TW_NO_UNROLL for (int slice = 0; slice < kSlices; ++slice) {
        add_slice(stage, slice);
        promote(stage.scales[slice]);
      }
    } else {
      TW_UNROLL for (int slice = 0; slice < kSlices; ++slice) add_slice(stage, slice);
    }
    if constexpr (C.promotes() && !C.small_blocks) {
      const bool ends_block = (k_block + 1) * C.block_k() % kScaleBlock == 0 || k_block + 1 == end;
      if (!C.is_float8() || ends_block) promote(stage.scales[0]);
    }
  }

  /// Calls visit(row, column, value) on each of the thread's results.
  template <class Visit>
  TW_DEVICE void for_each_result(Visit visit) {
    for_each_place(
        [&](int r, int i) { visit(row(r), column(i), at(C.promotes() ? totals_ : acc_, r, i)); });
  }

 private:
  static constexpr int kDown = C.warp_rows() / 16;
  static constexpr int kAcross = C.warp_columns() / 8;
  static constexpr int kWarpsAcross = kTileColumns / C.warp_columns();
  static constexpr bool kMnMajorBytes = !KMajorB && size_of(C.dtype) == 1;

  using Accumulators = Accum<C>[kDown][kAcross][4];
  using FragmentsA = std::uint32_t[kDown][4];
  using FragmentsB = std::uint32_t[2 * kAcross];

  static TW_DEVICE int first_row() {
    return static_cast<int>(threadIdx.x / 32 / kWarpsAcross) * C.warp_rows();
  }
  static TW_DEVICE int first_column() {
    return static_cast<int>(threadIdx.x / 32 % kWarpsAcross) * C.warp_columns();
  }

  // The thread's r-th row and i-th column in the tile, and the accumulator where they cross.

  static TW_DEVICE int row(int r) { return first_row() + fragment_row(lane_index(), r); }
  static TW_DEVICE int column(int i) {
    return first_column() + (kMnMajorBytes ? mn_major_byte_column(lane_index(), i)
                                           : fragment_column(lane_index(), i));
  }
  static TW_DEVICE Accum<C>& at(Accumulators& acc, int r, int i) {
    return acc[r / 2][i / 2][(r % 2 * 2) + (i % 2)];
  }

  template <class Visit>
  static TW_DEVICE void for_each_place(Visit visit) {
    TW_UNROLL for (int r = 0; r < 2 * kDown; ++r) {
      TW_UNROLL for (int i = 0; i < 2 * kAcross; ++i) visit(r, i);
    }
  }

  TW_DEVICE void add_slice(const Stage<C>& stage, int slice) {
    FragmentsA a;
    FragmentsB b;
    const int first = C.parts > 1 ? first_column() / C.columns() * C.rows : first_row();
    TW_UNROLL for (int down = 0; down < kDown; ++down) {
      ptx::load_matrices(a[down], ptx::shared_address(stage.a) +
                                      a_place(lane_index(), first + (16 * down), slice));
    }
    TW_UNROLL for (int pair = 0; pair < kAcross / 2; ++pair) {
      load_b(b + (4 * pair), ptx::shared_address(stage.b), first_column() + (16 * pair), slice);
    }
    if constexpr (C.is_float8()) {
      add_float8(a, b);
    } else if constexpr (C.dtype == DType::kInt8) {
      multiply<std::int8_t>(a, b);
    } else {
      multiply<std::conditional_t<C.dtype == DType::kFloat16, Half, BFloat16>>(a, b);
    }
  }

  /// The B fragments of two MMAs: 16 columns.
  static TW_DEVICE void load_b(std::uint32_t* to, std::uint32_t b, int column, int slice) {
    if constexpr (KMajorB) {
      ptx::load_matrices(to, b + b_place(lane_index(), column, slice));
    } else if constexpr (kMnMajorBytes) {
      std::uint32_t mixed[4];
      ptx::load_matrices_transposed(mixed, b + mn_major_byte_place(lane_index(), column, slice));
      TW_UNROLL for (int i = 0; i < 2; ++i) {
        to[i] = __byte_perm(mixed[2 * i], mixed[(2 * i) + 1], 0x6420);
        to[2 + i] = __byte_perm(mixed[2 * i], mixed[(2 * i) + 1], 0x7531);
      }
    } else {
      ptx::load_matrices_transposed(to, b + mn_major_place(lane_index(), column, slice));
    }
  }

  template <class Element>
  TW_DEVICE void multiply(const FragmentsA& a, const FragmentsB& b) {
    TW_UNROLL for (int down = 0; down < kDown; ++down) {
      TW_UNROLL for (int across = 0; across < kAcross; ++across) {
        ptx::mma_sync<Element>(acc_[down][across], a[down], b + (2 * across));
      }
    }
  }

  /// fp16 holds both fp8 types exactly. Widening reorders K, but alike in a and in b.
  TW_DEVICE void add_float8(const FragmentsA& a, const FragmentsB& b) {
    const auto widen = [](std::uint32_t word, int high, const Matrix& source) {
      return source.dtype == DType::kFloat8E4M3 ? widen_pair<Half, true>(word, high != 0)
                                                : widen_pair<Half, false>(word, high != 0);
    };
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      FragmentsA wide_a;
      FragmentsB wide_b;
      TW_UNROLL for (int down = 0; down < kDown; ++down) {
        TW_UNROLL for (int i = 0; i < 4; ++i) {
          wide_a[down][i] = widen(a[down][(2 * half) + (i % 2)], i / 2, problem_.a);
        }
      }
      TW_UNROLL for (int i = 0; i < 2 * kAcross; ++i) {
        wide_b[i] = widen(b[(i / 2 * 2) + half], i % 2, problem_.b);
      }
      multiply<Half>(wide_a, wide_b);
    }
  }

  /// Four values of K, by FMA. Tensor cores would round the inputs.
  TW_DEVICE void add_floats(const Stage<C>& stage, int vector) {
    const auto read = [](const std::byte* panel, int row, int vector) {
      return reinterpret_cast<const float*>(
          __builtin_assume_aligned(panel + panel_place(row, vector), kVectorBytes));
    };
    float a[2 * kDown][4];
    float b[2 * kAcross][4];
    TW_UNROLL for (int k = 0; k < 4; ++k) {
      TW_UNROLL for (int r = 0; r < 2 * kDown; ++r) a[r][k] = read(stage.a, row(r), vector)[k];
      TW_UNROLL for (int i = 0; i < 2 * kAcross; ++i) {
        // In an MN-major b, the warp's 32 columns are one panel.
        b[i][k] = KMajorB ? read(stage.b, column(i), vector)[k]
                          : read(stage.b, first_column() + (4 * vector) + k,
                                 column(i) % 32 / 4)[column(i) % 4];
      }
    }
    TW_UNROLL for (int k = 0; k < 4; ++k) {
      for_each_place(
          [&](int r, int i) { at(acc_, r, i) = fmaf(a[r][k], b[i][k], at(acc_, r, i)); });
    }
  }

  TW_DEVICE void promote(const float* scales) {
    for_each_place([&](int r, int i) {
      float& value = at(acc_, r, i);
      if constexpr (C.is_float8()) {
        at(totals_, r, i) += value * scales[row(r)] * scales[C.rows + column(i)];
      } else {
        at(totals_, r, i) += value;
      }
      value = 0;
    });
  }

  const GemmProblem& problem_;
  Accumulators acc_{};
  Accumulators totals_{};  ///< What has been promoted, in the types that promote.
};

}  // namespace tilewright::cuda::portable_gemm
