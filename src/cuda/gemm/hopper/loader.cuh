// Two threads keep the stages full, one with a and one with b. A small tile's block lasts only some
// 200 cycles, so all that can be is worked out once for a tile.
#pragma once

#include "cuda/gemm/hopper/scheduler.cuh"
#include "cuda/gemm/hopper/storage.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/tma.cuh"

namespace tilewright::cuda::hopper_gemm {

/// The boxes of one operand that this block copies, at one block of K after another.
template <Config C>
class Boxes {
 public:
  /// They start at lines `first`, `first + step` and so on of the tile, which has `lines`.
  TW_DEVICE Boxes(const Source& source, const Tile& tile, int line, int first, int step, int lines)
      : source_(source),
        batch_(source.batched ? tile.batch : 0),
        line_(line),
        depth_(tile.first_block * C.block_depth()),
        first_(first),
        step_(step),
        lines_(lines) {}

  /// Calls visit(bytes into the operand's tile, corner) on each, and moves on.
  template <class Visit>
  TW_DEVICE void take(Visit visit) {
    TW_NO_UNROLL for (int offset = first_; offset < lines_; offset += step_) {
      const int line = (line_ + offset) >> source_.line_shift;
      visit(offset * kPanelRowBytes, ptx::Corner{.column = source_.transposed ? line : depth_,
                                                 .second = source_.transposed ? depth_ : line,
                                                 .fourth = batch_});
    }
    depth_ += C.block_depth();
  }

 private:
  const Source& source_;
  int batch_, line_, depth_, first_, step_, lines_;
};

enum class Side : std::uint8_t { kA, kB };

template <Config C, Side S>
class Loader {
 public:
  explicit TW_DEVICE Loader(const Params& params)
      : params_(params), source_(kOfA ? params.a : params.b), stages_(params) {}

  /// For a whole warp.
  TW_DEVICE void run() {
    const Tile first = reading().early_blocks > 0 ? guess_first_tile(params_) : Tile{};
    if (!ptx::elect()) return;
    prefetch(first);
    ptx::wait_for_predecessor();
    for (unsigned n = 0;; ++n) {
      const Tile tile = barriers().wait_for_tile(n);
      if (tile.rows == 0) break;
      if constexpr (!kOfA) barriers().wanted.arrive(tile.blocks < C.notice());
      const bool shares = kOfA && params_.shape.cluster > 1;
      if (tile.blocks > 0) shares ? load<2>(tile) : load<1>(tile);
      barriers().release_tile(n, true);
    }
    // Only now, so that the successor's prefetches fill the gap between the two kernels.
    ptx::admit_successor();
    stages_.wait_for_readers();
  }

 private:
  static constexpr bool kOfA = S == Side::kA;

  /// Memory would otherwise stand idle from the last load of one kernel to the first of the next.
  TW_DEVICE void prefetch(const Tile& tile) const {
    Boxes<C> boxes = boxes_of(tile, params_.shape.cluster);
    TW_NO_UNROLL for (int block = 0; block < min(tile.blocks, reading().early_blocks); ++block) {
      boxes.take([&](int, ptx::Corner box) { ptx::tma_prefetch(source_.map, box); });
    }
  }

  [[nodiscard]] TW_DEVICE const Reading& reading() const {
    return kOfA ? params_.of_a : params_.of_b;
  }

  /// The blocks of a cluster take the boxes of a in turn, and each copy reaches both.
  [[nodiscard]] TW_DEVICE Boxes<C> boxes_of(const Tile& tile, int cluster) const {
    const int box = source_.box_lines;
    if constexpr (kOfA) {
      const int first = cluster == 1 ? 0 : block_rank(params_) * box;
      return {source_, tile, tile.row, first, cluster * box, tile.rows};
    }
    return {source_, tile, first_column(params_, tile), 0, box, params_.shape.columns};
  }

  template <int Sharers>
  TW_DEVICE void load(const Tile& tile) {
    Boxes<C> boxes = boxes_of(tile, Sharers);
    const int lines = kOfA ? round_up(tile.rows, source_.box_lines) : params_.shape.columns;
    const auto policy = reading().once ? ptx::CachePolicy::kEvictFirst : ptx::CachePolicy::kNormal;

    TW_NO_UNROLL for (int left = tile.blocks; left > 0; --left) {
      stages_.wait_until_free();
      ptx::Mbarrier& full = stages_.full();
      full.arrive_expecting(lines * kPanelRowBytes);
      boxes.take([&](int offset, ptx::Corner corner) {
        const std::uint32_t to = (kOfA ? stages_.a() : stages_.b()) + offset;
        if constexpr (Sharers == 1) {
          ptx::tma_load(to, source_.map, corner, full, policy);
        } else {
          ptx::tma_multicast<Sharers>(to, source_.map, corner, full);
        }
      });
      stages_.advance();
      if constexpr (!kOfA) barriers().wanted.arrive(left == C.notice());
    }
  }

  const Params& params_;
  const Source& source_;
  Stages stages_;
};

}  // namespace tilewright::cuda::hopper_gemm
