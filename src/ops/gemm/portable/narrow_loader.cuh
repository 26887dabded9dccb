// Fills the stages of the GEMM for narrow weights. Past K's end all is zeros. Rows past the tile's
// are left as they are, and their results are dropped.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/matrix.cuh"
#include "ops/gemm/portable/narrow_plan.h"
#include "ops/gemm/portable/packed_scale.cuh"

namespace tilewright::cuda::portable_gemm {

template <int Rows, bool Packed>
class NarrowLoader {
 public:
  /// A thread keeps to one vector along K, and its neighbours take the next ones. All is worked out
  /// here, so that a copy then costs an addition and a comparison.
  TW_DEVICE NarrowLoader(const NarrowPlan& plan, const Tile& tile)
      : plan_(plan), problem_(plan.problem), tile_(tile) {
    const int column_vectors = plan.block_k / kWarpK * kLineVectors;
    const int vector = thread() % column_vectors;
    TW_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      const int column = (thread() + (pass * kLoaderThreads)) / column_vectors;
      const int line = (vector / kLineVectors * plan.tile_columns) + column;
      codes_[pass] = copy_of(problem_.b.data,
                             problem_.b.offset(tile.batch, 0, plan.column_of_b(tile, column)) +
                                 (vector * kVectorBytes),
                             narrow_gemm::swizzled(line, vector % kLineVectors * kVectorBytes,
                                                   kLineVectors * kVectorBytes),
                             vector * kWarpK / kLineVectors);
    }
    const int row = thread() / (plan.block_k / 8);
    const int k = thread() % (plan.block_k / 8) * 8;
    a_ = copy_of(problem_.a.data, 2 * (problem_.a.offset(tile.batch, tile.row + row, 0) + k),
                 plan.weights.bytes + narrow_a_place<Rows>(row, k / 8), k);
    a_rows_ = narrow_gemm::kept(tile.rows - row);
    if constexpr (Packed) {
      scale_bytes_ = narrow_gemm::kept(size_of(plan.weights.scale_dtype));
      scales_ = table_copy(problem_.packing.scales, plan.weights.scales_start, scale_bytes_);
      zeros_ = table_copy(problem_.packing.zeros, plan.weights.zeros_start, 1);
    }
  }

  /// The first codes, into L2, while the previous kernel ends (PDL).
  TW_DEVICE void prefetch(int k_blocks) const {
    TW_NO_UNROLL for (int k = 0; k < min(k_blocks * plan_.block_k, codes_[0].k_end);
                      k += plan_.block_k) {
      TW_UNROLL for (const Copy& copy : codes_) {
        if (thread() % 2 == 0) ptx::prefetch(copy.from + (k / kCodesInByte));  // A sector for two.
      }
    }
  }

  TW_DEVICE void fetch_next(std::byte* stage) {
    const std::uint32_t to = ptx::shared_address(stage);
    TW_UNROLL for (Copy& copy : codes_) {
      ptx::copy_async<kVectorBytes>(to + copy.place, copy.from, k_ < codes_[0].k_end);
      copy.from += plan_.block_k / kCodesInByte;
    }
    fetch_a(to);
    if constexpr (Packed) {
      if (plan_.copies_tables) [[likely]] {
        fetch_table(scales_, to, scale_bytes_);
        if (problem_.packing.zeros != nullptr) fetch_table(zeros_, to, 1);
      } else {
        convert_tables(stage, k_ >> problem_.packing.group_shift);
      }
    }
    k_ += plan_.block_k;
  }

 private:
  static constexpr int kCodesInByte = Packed ? 2 : 1;
  static constexpr int kLineVectors = kWarpK / kCodesInByte / kVectorBytes;
  static constexpr int kPasses = kTileColumns * kLineVectors / kLoaderThreads;

  /// A vector that the thread copies for every k-block.
  struct Copy {
    const std::byte* from;
    int place;  ///< In a stage. Negative if a table has no vector for this thread.
    int k_end;  ///< It is zeros in k-blocks that start here or later.
  };

  static TW_DEVICE int thread() { return static_cast<int>(threadIdx.x) - kConsumerThreads; }

  [[nodiscard]] TW_DEVICE Copy copy_of(const void* data, std::int64_t bytes, int place,
                                       int k) const {
    return {.from = static_cast<const std::byte*>(data) + bytes,
            .place = narrow_gemm::kept(place),
            .k_end = narrow_gemm::kept(problem_.k - k)};
  }

  [[nodiscard]] TW_DEVICE Copy table_copy(const void* table, int start, int bytes) const {
    const Packing& packing = problem_.packing;
    const int entry = thread() * kVectorBytes / bytes;
    const int group = entry / plan_.tile_columns;
    const bool is_staged = group < plan_.weights.groups;
    const Range columns = plan_.columns_from(tile_, entry % plan_.tile_columns);
    return copy_of(table, packing.offset(tile_.batch, group, columns.begin) * bytes,
                   is_staged ? start + (thread() * kVectorBytes) : -1,
                   is_staged && columns.size() > 0 ? group << packing.group_shift : problem_.k);
  }

  TW_DEVICE void fetch_table(Copy& copy, std::uint32_t stage, int bytes) const {
    if (copy.place >= 0)
      ptx::copy_async<kVectorBytes>(stage + copy.place, copy.from, k_ < copy.k_end);
    copy.from += plan_.table_step * bytes;
  }

  TW_DEVICE void fetch_a(std::uint32_t stage) {
    const int step = plan_.tile_columns / 16;  // Rows in a pass.
    const std::byte* from = a_.from;
    _Pragma("unroll 4") for (int row = 0; row < a_rows_;
                             row += step, from += 2 * step * problem_.a.row) {
      const int place = (a_.place ^ (row % 8 * kVectorBytes)) + (row * kPanelBytes);
      ptx::copy_async<kVectorBytes>(stage + place, from, k_ < a_.k_end);
    }
    a_.from += 2 * plan_.block_k;
  }

  /// int4's scales become fp32.
  TW_DEVICE void convert_tables(std::byte* stage, int first_group) const {
    const Packing& packing = problem_.packing;
    const narrow_gemm::Layout& layout = plan_.weights;
    TW_NO_UNROLL for (int entry = thread(); entry < layout.groups * layout.columns;
                      entry += kLoaderThreads) {
      const std::int64_t offset = packing.offset(
          tile_.batch,
          min(first_group + (entry / layout.columns), (problem_.k - 1) >> packing.group_shift),
          plan_.column_of_b(tile_, entry % layout.columns));
      if (packing.format == WeightFormat::kInt4) {
        reinterpret_cast<float*>(stage + layout.scales_start)[entry] = scale_at(packing, offset);
      } else {
        stage[layout.scales_start + entry] = static_cast<const std::byte*>(packing.scales)[offset];
      }
      if (packing.zeros != nullptr) {
        stage[layout.zeros_start + entry] = std::byte{packing.zeros[offset]};
      }
    }
  }

  const NarrowPlan& plan_;
  const GemmProblem& problem_;
  const Tile& tile_;
  Copy codes_[kPasses], a_, scales_, zeros_;
  int a_rows_;  ///< From the thread's first on.
  int scale_bytes_;
  int k_ = 0;
};

}  // namespace tilewright::cuda::portable_gemm
