// What tells one Hopper GEMM from another. Little is fixed at compile time: a tile's height, its
// width and the cluster's size cost nothing in the mainloop, so they are chosen at launch.
#pragma once

#include <cstdint>

namespace tilewright::cuda::hopper_gemm {

/// The side of a subtile: wgmma's M, and the square that a warpgroup stores at once.
inline constexpr int kSubtile = 64;
/// The rows of a subtile that one warp stores.
inline constexpr int kWarpRows = 16;
inline constexpr int kWarpRowsBytes = kWarpRows * kSubtile * 2;  ///< Of their 16-bit output.
inline constexpr int kMaxStages = 16;
inline constexpr int kGatheredRows = 32;  ///< A Gatherer copies runs of so many.

/// Block scales in bf16 or e8m0 have kernels of their own, so that they cost fp32 scales nothing.
enum class Input : std::uint8_t { kFloat16, kBFloat16, kFloat8, kFloat8NarrowScales, kInt8 };

/// A compiled kernel.
struct Config {
  Input input = Input::kBFloat16;
  int subtiles = 4;  ///< For each consumer: 1, 4 or 5.
  /// Blackwell's: one more producer warp issues the MMAs, and consumers only run the epilogue.
  bool tcgen05 = false;
  bool narrow_weights = false;  ///< b has 4 or 8 bits, and is widened to a's 16.
  /// An fp8 tile of 128 x 256. Under a gate, it has a whole scale block of outputs to round.
  bool wide = false;

  [[nodiscard]] constexpr bool small() const { return subtiles == 1; }
  [[nodiscard]] constexpr bool tall() const { return subtiles == 5; }
  [[nodiscard]] constexpr bool splits_k() const { return !tall() && !tcgen05; }
  /// The producer warps that load a, if its rows must be gathered.
  [[nodiscard]] constexpr int gatherers() const {
    if (tall() || integer() || tcgen05) return 0;
    return small() ? 1 : 2;
  }
  [[nodiscard]] constexpr bool narrow_scales() const { return input == Input::kFloat8NarrowScales; }
  [[nodiscard]] constexpr bool float8() const { return input == Input::kFloat8 || narrow_scales(); }
  /// Its accumulators hold the bits of int32 sums, until an epilogue needs them as floats.
  [[nodiscard]] constexpr bool integer() const { return input == Input::kInt8; }
  /// 16-bit and int8 kernels compute the transpose of a tile, with b as wgmma's A. The tile's rows
  /// are then wgmma's N, which we take in steps of 16 and not 64. fp8 cannot: each thread would
  /// need the scales of 64 rows, not of 2.
  [[nodiscard]] constexpr bool transposes() const { return !float8(); }
  [[nodiscard]] constexpr bool stores_words() const { return transposes() && !tcgen05; }
  /// Narrow weights have a loop for each format at each height, and so half as many heights.
  [[nodiscard]] constexpr int row_step() const {
    if (!transposes()) return kSubtile;
    return narrow_weights ? 2 * kWarpRows : kWarpRows;
  }
  /// Subtiles that TmaStore stages at once. A tall tile's pipeline leaves room for only one.
  [[nodiscard]] constexpr int staged_subtiles() const { return subtiles == 4 ? 2 : 1; }
  /// How many k-blocks before a tile's end the next tile must be known, and its scales fetched.
  [[nodiscard]] constexpr int lookahead() const { return small() && float8() ? 8 : 4; }
  [[nodiscard]] constexpr int element_bytes() const { return float8() || integer() ? 1 : 2; }
  [[nodiscard]] constexpr int block_k() const { return 128 / element_bytes(); }
  /// Three warps produce, but only a whole warpgroup can give its registers to the consumers.
  [[nodiscard]] constexpr int producer_threads() const { return small() ? 96 : 128; }
  /// For each thread at the launch, before setmaxnreg moves them between the roles.
  [[nodiscard]] constexpr int registers() const { return !small() ? 168 : float8() ? 128 : 80; }
  /// Whether the SM has registers left for the next kernel to start beside this one, under PDL.
  [[nodiscard]] constexpr bool leaves_registers(int consumers) const {
    return small() && (!float8() || consumers == 1);
  }
};

/// How one operator launches its kernel.
struct Shape {
  int rows = 256;     ///< The most that a tile has.
  int columns = 128;  ///< Of one CTA: a subtile for each consumer, unless it is wide.
  int cluster = 1;    ///< CTAs side by side, which share their rows of a by multicast.
  int splits = 1;     ///< Split-K: the most workers that share a tile of the last wave.
  /// Swap-AB, ".turned" in an operator's name: it computes the transposed GEMM, so that it is the
  /// width of a tile that comes in small steps. Everywhere past as_computed(), a is then the
  /// caller's b, and rows are its columns.
  bool swap_ab = false;
  bool tcgen05 = false;  ///< As in Config.

  [[nodiscard]] constexpr bool small() const { return rows <= kSubtile; }
  [[nodiscard]] constexpr bool tall() const { return rows > 4 * kSubtile; }
  [[nodiscard]] constexpr bool wide() const { return columns > 2 * kSubtile; }
  [[nodiscard]] constexpr int consumers() const { return columns > kSubtile ? 2 : 1; }
  /// Rows of tiles in a raster group. A wave of the largest tiles then covers a square of output.
  [[nodiscard]] constexpr int raster_height() const { return 2048 / rows; }
};

}  // namespace tilewright::cuda::hopper_gemm
