// What tells one Hopper product from another. Little is fixed at compile time: a tile's height,
// its width and the cluster's size cost nothing in the main loop, so they are chosen at launch.
#pragma once

#include <cstdint>

namespace tilewright::cuda::hopper_gemm {

/// The side of a piece: what a warpgroup multiplies at once, and what it stores at once.
inline constexpr int kPiece = 64;
/// The rows of a piece that one warp stores.
inline constexpr int kStripRows = 16;
inline constexpr int kStripBytes = kStripRows * kPiece * 2;  ///< In 16 bits.
inline constexpr int kMaxStages = 16;

enum class Input : std::uint8_t { kFloat16, kBFloat16, kFloat8 };

/// A compiled kernel.
struct Config {
  Input input = Input::kBFloat16;
  int pieces = 4;  ///< For each consumer: 1, 4 or 5.

  [[nodiscard]] constexpr bool small() const { return pieces == 1; }
  [[nodiscard]] constexpr bool tall() const { return pieces == 5; }
  [[nodiscard]] constexpr bool float8() const { return input == Input::kFloat8; }
  /// 16-bit kernels compute the transpose of a tile. Its rows are then wgmma's N, which comes in
  /// steps of 16 and not 64. fp8 cannot: each thread would need the scales of 64 rows, not of 2.
  [[nodiscard]] constexpr bool transposes() const { return !float8(); }
  [[nodiscard]] constexpr int row_step() const { return transposes() ? kStripRows : kPiece; }
  /// Pieces that the plain epilogue stores at once. The tallest stages leave room for only one.
  [[nodiscard]] constexpr int staged_pieces() const { return pieces == 4 ? 2 : 1; }
  /// How many blocks before a tile's end the next tile must be known, and its scales fetched.
  [[nodiscard]] constexpr int notice() const { return small() && float8() ? 8 : 4; }
  [[nodiscard]] constexpr int element_bytes() const { return float8() ? 1 : 2; }
  [[nodiscard]] constexpr int block_depth() const { return 128 / element_bytes(); }
  /// Three warps produce, but only whole warpgroups can pass their registers on.
  [[nodiscard]] constexpr int producer_threads() const { return small() ? 96 : 128; }
  /// For each thread, at the launch.
  [[nodiscard]] constexpr int registers() const { return !small() ? 168 : float8() ? 128 : 80; }
  /// Whether the next launch has registers to set itself up beside this one.
  [[nodiscard]] constexpr bool leaves_registers(int consumers) const {
    return small() && (!float8() || consumers == 1);
  }
};

/// How one operator launches its kernel.
struct Shape {
  int rows = 256;     ///< The most that a tile has.
  int columns = 128;  ///< A piece for each consumer.
  int cluster = 1;    ///< Blocks side by side, which share their rows of a.
  int splits = 1;     ///< The most workers that share a tile of the last, partly filled round.
  /// It computes the transposed product, so that it is the width of a tile that comes in small
  /// steps. Everywhere past as_computed(), a is then the caller's b, and rows are its columns.
  bool turned = false;

  [[nodiscard]] constexpr bool small() const { return rows <= kPiece; }
  [[nodiscard]] constexpr bool tall() const { return rows > 4 * kPiece; }
  [[nodiscard]] constexpr int consumers() const { return columns / kPiece; }
  /// In tiles. A round of the largest then covers a square of the output.
  [[nodiscard]] constexpr int band() const { return 2048 / rows; }
};

}  // namespace tilewright::cuda::hopper_gemm
