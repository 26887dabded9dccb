// Where operands lie in shared memory, and which address each lane gives to ldmatrix.
//
// A panel has rows of 128 bytes. A tile of a is one panel, and so is a tile of a K-major b, with a
// row for each column. An MN-major b has a row for each k, and as many panels as its 128 columns
// fill. A `slice` is the 32 bytes of K that one mma.sync takes.
#pragma once

#include "core/host_device.h"
#include "cuda/tile/fragment.cuh"
#include "ops/gemm/portable/config.h"

namespace tilewright::cuda::portable_gemm {

inline constexpr int kSlices = 4;

/// The byte at which a 16-byte vector of a row lies. The swizzle lets eight rows in a run touch
/// every bank once, as do rows 0, 1, 4, 5, 8, 9, 12 and 13. It repeats every 16 rows.
TW_HOST_DEVICE constexpr int panel_place(int row, int vector) {
  return (row * kPanelBytes) + ((vector ^ (row & 7) ^ ((row >> 2) & 2)) * kVectorBytes);
}

// Each of these reads one slice of 16 rows of a or columns of b, from a multiple of 16 on.

TW_HOST_DEVICE constexpr int a_place(int lane, int row, int slice) {
  return (row * kPanelBytes) + panel_place(lane % 16, (2 * slice) + (lane / 16));
}

TW_HOST_DEVICE constexpr int b_place(int lane, int column, int slice) {
  return (column * kPanelBytes) +
         panel_place((lane % 8) + (lane / 16 * 8), (2 * slice) + (lane / 8 % 2));
}

/// For a transposing read of 16-bit values.
TW_HOST_DEVICE constexpr int mn_major_place(int lane, int column, int slice) {
  return (((column / 64 * 64) + (16 * slice)) * kPanelBytes) +
         panel_place(lane % 16, (column % 64 / 8) + (lane / 16));
}

/// ldmatrix cannot transpose bytes: a register gets two values of K from each of two columns. With
/// the rows in this order, two registers hold the four values that a thread needs from both.
TW_HOST_DEVICE constexpr int mn_major_byte_place(int lane, int column, int slice) {
  const int row = (lane / 16 * 16) + (lane % 8 / 2 * 4) + (lane / 8 % 2 * 2) + (lane % 2);
  return (32 * slice * kPanelBytes) + panel_place(row, column / 16);
}

/// As fragment_column(), after such a read: of 16 columns, one MMA took the even and one the odd.
TW_HOST_DEVICE constexpr int mn_major_byte_column(int lane, int i) {
  return (i / 4 * 16) + (2 * fragment_column(lane, i % 2)) + (i / 2 % 2);
}

}  // namespace tilewright::cuda::portable_gemm
