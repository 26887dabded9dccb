// A tile of Q, K or V in shared memory: how it is laid out, filled, and read by ldmatrix.
//
// A tile is a row of panels, each 64 columns (128 bytes) wide. Chunk c of a panel's row r lies in
// place c ^ (r % 8), so that both a row and a column of eight chunks touch every bank once.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/tile/chunk.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/attention/portable/config.h"
#include "ops/attention/portable/plan.h"

namespace tilewright::cuda::portable {

template <class Element, int Rows, int Columns>
class SharedTile {
 public:
  /// Starts to fill the tile from `width` columns of a chunked tensor. start_of(row) gives a
  /// RowStart. An fp8 chunk fills half of its place, until widen().
  template <class Stored = Element, class StartOf>
  TW_DEVICE void fetch_chunks(const Strided& tensor, int width, StartOf start_of) {
    TW_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      const RowStart start = start_of(own_row(pass));
      copy_row(pass, static_cast<const Stored*>(tensor.data) + start.offset + own_column(0),
               start.exists, width);
    }
  }

  /// The same for evenly spaced rows, whose addresses cost one addition each. The tile gets rows
  /// `first` and on, of which those outside `existing` are zeros.
  TW_DEVICE void fetch_run(const Element* origin, std::int64_t stride, int first, Range existing,
                           int width) {
    const int row = first + own_row(0);
    const Element* from = origin + (row * stride) + own_column(0);
    TW_UNROLL for (int pass = 0; pass < kPasses; ++pass, from += kPassRows * stride) {
      const int ahead = row - existing.begin + (pass * kPassRows);
      copy_row(pass, from, static_cast<unsigned>(ahead) < static_cast<unsigned>(existing.size()),
               width);
    }
  }

  /// As fetch_chunks(), for a tensor of Element or fp8 with any strides.
  template <class StartOf>
  TW_DEVICE void fetch(const Strided& tensor, bool is_chunked, int width, StartOf start_of) {
    if (is_float8(tensor)) {
      fetch_as<Float8E4M3>(tensor, is_chunked, width, start_of);  // Or e5m2: only bits move.
    } else {
      fetch_as<Element>(tensor, is_chunked, width, start_of);
    }
  }

  /// Converts fp8 in place, which is exact. A thread converts the chunks that it fetched, so it
  /// need only have waited for its own copies.
  TW_DEVICE void widen(const Strided& tensor) {
    if (!is_float8(tensor)) return;
    TW_NO_UNROLL for (int i = 0; i < kPasses * kPanels; ++i) {
      const int place = own_place(i % kPasses, i / kPasses);
      float values[kChunkSize];
      if (tensor.dtype == DType::kFloat8E4M3) {
        chunk_at<Float8E4M3>(place).to(values);
      } else {
        chunk_at<Float8E5M2>(place).to(values);
      }
      chunk_at<Element>(place) = Chunk<Element>::from(values);
    }
  }

  // Each of these reads the square of 16 x 16 at (16 * down, 16 * across).

  /// As a left operand, counting from a warp's first row.
  TW_DEVICE void read_left(std::uint32_t (&to)[4], int first_row, int down, int across) const {
    ptx::load_matrices(to,
                       square(first_row + (lane_index() % 16), lane_index() / 16, down, across));
  }

  /// As two right operands, for the left and the right eight columns.
  TW_DEVICE void read_right(std::uint32_t (&to)[4], int down, int across) const {
    ptx::load_matrices_transposed(to, square(lane_index() % 16, lane_index() / 16, down, across));
  }

  /// Transposed, as two right operands, for the upper and the lower eight rows.
  TW_DEVICE void read_right_transposed(std::uint32_t (&to)[4], int down, int across) const {
    const int lane = lane_index();
    ptx::load_matrices(to, square((lane % 8) + (lane / 16 * 8), lane / 8 % 2, down, across));
  }

 private:
  static constexpr int kPanelColumns = 64;
  static constexpr int kRowBytes = 128;
  static constexpr int kChunkBytes = 16;
  static constexpr int kPanels = Columns / kPanelColumns;
  static constexpr int kPassRows = Config::kThreads / 8;  ///< Eight threads share a panel's row.
  static constexpr int kPasses = Rows / kPassRows;
  static_assert(Columns % kPanelColumns == 0 && Rows % kPassRows == 0);

  static TW_DEVICE int place_of(int row, int chunk) {
    return (row * kRowBytes) + ((chunk ^ (row % 8)) * kChunkBytes);
  }

  // Addresses are written as a thread's own part plus a constant, which the instruction holds.

  static TW_DEVICE int own_row(int pass) {
    return static_cast<int>(threadIdx.x / 8) + (pass * kPassRows);
  }
  static TW_DEVICE int own_column(int panel) {
    return (static_cast<int>(threadIdx.x % 8) * kChunkSize) + (panel * kPanelColumns);
  }
  static TW_DEVICE int own_place(int pass, int panel) {
    return place_of(own_row(0), static_cast<int>(threadIdx.x % 8)) +
           (((panel * Rows) + (pass * kPassRows)) * kRowBytes);
  }
  [[nodiscard]] TW_DEVICE std::uint32_t square(int row, int chunk, int down, int across) const {
    // The XOR covers the tile's aligned base too, or each square would get its own register.
    const std::uint32_t first = ptx::shared_address(bytes_) + place_of(row, chunk);
    return (first ^ (across % 4 * 2 * kChunkBytes)) +
           (((across / 4 * Rows) + (16 * down)) * kRowBytes);
  }

  template <class Stored>
  TW_DEVICE void copy_row(int pass, const Stored* own_first_chunk, bool exists, int width) {
    TW_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
      ptx::copy_async<sizeof(Chunk<Stored>)>(ptx::shared_address(bytes_) + own_place(pass, panel),
                                             own_first_chunk + (panel * kPanelColumns),
                                             exists && own_column(panel) < width);
    }
  }

  static TW_DEVICE bool is_float8(const Strided& tensor) {
    return tensor.dtype == DType::kFloat8E4M3 || tensor.dtype == DType::kFloat8E5M2;
  }

  template <class Stored>
  TW_DEVICE Chunk<Stored>& chunk_at(int place) {
    return *reinterpret_cast<Chunk<Stored>*>(bytes_ + place);
  }

  template <class Stored, class StartOf>
  TW_DEVICE void fetch_as(const Strided& tensor, bool is_chunked, int width, StartOf start_of) {
    if (is_chunked) {
      fetch_chunks<Stored>(tensor, width, start_of);
      return;
    }
    TW_NO_UNROLL for (int i = 0; i < kPasses * kPanels; ++i) {
      const RowStart start = start_of(own_row(i % kPasses));
      const int column = own_column(i / kPasses);
      chunk_at<Stored>(own_place(i % kPasses, i / kPasses)) = Chunk<Stored>::load(
          tensor, start.offset + (column * tensor.column), start.exists ? width - column : 0);
    }
  }

  alignas(kRowBytes) std::byte bytes_[kPanels * Rows * kRowBytes];
};

}  // namespace tilewright::cuda::portable
