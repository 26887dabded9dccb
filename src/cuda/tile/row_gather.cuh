// Brings scattered rows to a ring of stages, 128 bytes of each at a time. TMA cannot gather, so
// whole warps copy by cp.async, eight lanes to a row.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/cp_async.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/shared_tile.cuh"

namespace tilewright::cuda {

/// `Warps` warps take runs of 32 rows in turn, and each takes at most `Runs`. A run that the tile
/// ends in is copied whole: it repeats the last row.
template <int Warps, int Runs>
class RowGather {
 public:
  static constexpr int kRunRows = 32;

  struct Source {
    const void* data;
    unsigned pitch;  ///< In bytes, as is the next.
    int length;      ///< Zeros follow it.
  };

  /// row_of(i) says where the tile's row i lies in the source.
  template <class RowOf>
  TW_DEVICE RowGather(Source source, int turn, int rows, RowOf row_of)
      : from_(static_cast<const std::byte*>(source.data) + (lane_index() % 8 * 16)),
        pitch_(source.pitch),
        left_(source.length - (lane_index() % 8 * 16)),
        rows_(rows - (kRunRows * turn)) {
    const int lane = lane_index();
    const int first = (kRunRows * turn) + (lane / 8);
    place_ = SharedTile<8, kPanelColumns>::offset(first, lane % 8 * 8);
    TW_UNROLL for (int run = 0; run < Runs; ++run) {
      own_rows_[run] = row_of(min(first + (kPitch * run) + (4 * (lane % 8)), rows - 1));
    }
  }

  /// Starts to copy the rows' next 128 bytes to a panel.
  TW_DEVICE void copy_next(std::uint32_t panel) {
    const std::uint32_t to = panel + place_;
    TW_UNROLL for (int run = 0; run < Runs; ++run) {
      if (kPitch * run >= rows_) break;
      // A copy holds on to its address for many cycles, so each has registers of its own.
      const std::byte* sources[kCopies];
      TW_UNROLL for (int i = 0; i < kCopies; ++i) {
        sources[i] = from_ + (std::uint64_t{__shfl_sync(kAllLanes, own_rows_[run], i, 8)} * pitch_);
      }
      __syncwarp();
      TW_UNROLL for (int i = 0; i < kCopies; ++i) {
        ptx::copy_async<16>((to ^ (i % 2 * 64)) + (((kPitch * run) + (4 * i)) * kPanelRowBytes),
                            sources[i], left_ > 0);
      }
    }
    from_ += kPanelRowBytes;
    left_ -= kPanelRowBytes;
  }

 private:
  static constexpr int kPitch = kRunRows * Warps;  ///< Between a warp's runs.
  static constexpr int kCopies = kRunRows / 4;     ///< Of each lane, for a run.

  const std::byte* from_;
  unsigned pitch_;
  int left_;
  int rows_;  ///< From this warp's first on.
  int place_;
  unsigned own_rows_[Runs];  ///< Eight lanes look up the eight rows of a run that they copy.
};

}  // namespace tilewright::cuda
