// The choices that make one Hopper attention kernel. kernels_*.cu list the ones that are built.
#pragma once

#include <cstdint>

namespace tilewright::cuda::hopper {

/// How rows travel between global and shared memory.
enum class Transport : std::uint8_t {
  /// Whole boxes, by TMA. For dense and packed tensors.
  kBoxes,
  /// Row by row where a box will not do. For any layout, and keys may be split among SMs.
  kRows,
  /// As kRows, from an fp8 cache. One more warpgroup widens the keys and values to 16 bits.
  kFloat8Rows,
};

struct Config {
  int dim;              ///< Of Q and K. Smaller dims are padded with zeros on their way in.
  int value_dim = dim;  ///< Of V and the output.
  int keys = 128;       ///< In a block.
  int consumers = 2;    ///< Warpgroups that multiply.
  int stages = 2;       ///< Blocks of K, and of V, in shared memory.
  int cluster = 1;      ///< Thread blocks that share each load of K and V.
  int residents = 1;    ///< Thread blocks on each SM.

  int held_columns = 0;        ///< Of Q, that a consumer keeps in registers.
  int staged_columns = 128;    ///< Of the output, that a warp hands to TMA at a time, or 0.
  bool shapes_logits = false;  ///< Takes softcap, ALiBi and any scales.
  bool takes_masks = shapes_logits;

  // Each of these two saves a few percent, and adds copies of the code that shapes logits.
  bool overlaps_tiles = !shapes_logits;        ///< A tile's last P V goes with the next one's Q K.
  bool trims = !shapes_logits && keys == 128;  ///< A top block that is half used costs half.

  Transport transport = Transport::kBoxes;
  bool values_in_keys = false;  ///< V is K's first columns, and is not loaded again (MLA).
  int producer_registers = consumers <= 2 ? 40 : consumers == 3 ? 32 : 24;

  /// The output does not fit one warpgroup's registers, so two share a strip of 64 rows.
  [[nodiscard]] constexpr bool wide() const { return value_dim > 256; }
  [[nodiscard]] constexpr int strips() const { return wide() ? 1 : consumers; }
  [[nodiscard]] constexpr int rows() const { return 64 * strips() * cluster; }

  /// Of each loader's warp. A buffer is full when all of them have arrived.
  [[nodiscard]] constexpr int loading_lanes() const {
    return transport == Transport::kBoxes ? 1 : 32;
  }
  [[nodiscard]] constexpr bool widens() const { return transport == Transport::kFloat8Rows; }
  [[nodiscard]] constexpr int producers() const { return widens() ? 2 : 1; }
  [[nodiscard]] constexpr int threads() const { return 128 * (producers() + consumers); }

  /// What the producers leave of the registers that the launch gave to the block.
  [[nodiscard]] constexpr int consumer_registers() const {
    const int pool = 65536 / residents / threads() / 8 * 8 * (producers() + consumers);
    const int share = (pool - (producers() * producer_registers)) / consumers / 8 * 8;
    return share < 256 ? share : 256;
  }
};

}  // namespace tilewright::cuda::hopper
