// Where operands lie in shared memory, and which address each lane gives to ldmatrix.
//
// A panel has rows of 128 bytes. A tile of a is one panel, and so is a tile of b that is contiguous
// along the depth, with a row for each line. Any other b has a row for each step of depth, and as
// many panels as its 128 lines fill. A `slice` is the 32 bytes of depth that one mma.sync takes.
#pragma once

#include "core/host_device.h"
#include "cuda/tile/fragment.cuh"
#include "ops/gemm/portable/config.h"

namespace tilewright::cuda::portable_gemm {

inline constexpr int kSlices = 4;

/// The byte at which a piece of a row lies. Pieces change places so that eight rows in a run touch
/// every bank once, as do rows 0, 1, 4, 5, 8, 9, 12 and 13. The pattern repeats every 16 rows.
TW_HOST_DEVICE constexpr int panel_place(int row, int piece) {
  return (row * kPanelBytes) + ((piece ^ (row & 7) ^ ((row >> 2) & 2)) * kPieceBytes);
}

// Each of these reads one slice of 16 rows or lines, from a multiple of 16 on.

TW_HOST_DEVICE constexpr int left_place(int lane, int row, int slice) {
  return (row * kPanelBytes) + panel_place(lane % 16, (2 * slice) + (lane / 16));
}

TW_HOST_DEVICE constexpr int right_place(int lane, int line, int slice) {
  return (line * kPanelBytes) +
         panel_place((lane % 8) + (lane / 16 * 8), (2 * slice) + (lane / 8 % 2));
}

/// For a transposing read of 16-bit values.
TW_HOST_DEVICE constexpr int crosswise_place(int lane, int line, int slice) {
  return (((line / 64 * 64) + (16 * slice)) * kPanelBytes) +
         panel_place(lane % 16, (line % 64 / 8) + (lane / 16));
}

/// ldmatrix cannot transpose bytes: a register gets two steps of depth from two lines. With the
/// rows in this order, two registers hold the four steps that a thread needs from both lines.
TW_HOST_DEVICE constexpr int crosswise_byte_place(int lane, int line, int slice) {
  const int row = (lane / 16 * 16) + (lane % 8 / 2 * 4) + (lane / 8 % 2 * 2) + (lane % 2);
  return (32 * slice * kPanelBytes) + panel_place(row, line / 16);
}

/// As fragment_column(), after such a read: of 16 lines, one product took the even and one the odd.
TW_HOST_DEVICE constexpr int crosswise_byte_line(int lane, int i) {
  return (i / 4 * 16) + (2 * fragment_column(lane, i % 2)) + (i / 2 % 2);
}

}  // namespace tilewright::cuda::portable_gemm
