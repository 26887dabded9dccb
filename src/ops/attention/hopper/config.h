// The choices that make one Hopper attention kernel. kernels_*.cu list the ones that are built.
#pragma once

#include <cstdint>

namespace tilewright::cuda::hopper {

/// Which loader brings Q, K and V into shared memory.
enum class Transport : std::uint8_t {
  /// TmaLoader: whole TMA boxes. For dense and packed tensors.
  kTma,
  /// PagedLoader: TMA where pages allow, and otherwise cp.async. For any layout, with split-KV.
  kPaged,
  /// As kPaged, from an fp8 cache. One more warpgroup widens the keys and values to fp16.
  kPagedFloat8,
  /// As kPaged, with Q, K and V in e4m3, for fp8 MMAs. One more warpgroup transposes V.
  kPagedE4M3,
  /// For sparse_attention: one more warpgroup gathers the keys that a list names.
  kGathered,
  /// As kGathered, through registers, where fp8 keys are scaled.
  kGatheredFloat8,
};

/// Which mask tensors a kernel reads. A row of a float one takes registers from the main loop.
enum class Masks : std::uint8_t { kNone, kBool, kAny };

struct Config {
  int dim;                     ///< Of Q and K. Smaller dims are padded with zeros on their way in.
  int value_dim = dim;         ///< Of V and the output.
  int keys = 128;              ///< In a KV block.
  int consumers = 2;           ///< Warpgroups that run the GEMMs and the softmax.
  int stages = 2;              ///< Pipeline stages in shared memory, for K and for V.
  int float8_stages = stages;  ///< The same for fp8 KV blocks that have yet to be converted.
  int cluster = 1;             ///< CTAs that share each load of K and V.
  int ctas_per_sm = 1;

  int held_columns = 0;        ///< Columns of Q that a consumer keeps in registers.
  int staged_columns = 128;    ///< Output columns in each TMA store of a warp, or 0 for no TMA.
  bool shapes_logits = false;  ///< Takes softcap, ALiBi and any scales.
  Masks masks = shapes_logits ? Masks::kAny : Masks::kNone;

  // Each of the next two saves a few percent, but would duplicate the code that shapes logits.
  /// Issues a tile's last P V with the next tile's first Q K.
  bool overlaps_tiles = !shapes_logits;
  /// Runs GEMMs of half the size on a top KV block that is at most half visible.
  bool trims = !shapes_logits && keys == 128;

  /// Takes a KV block's tanh, or in fp8 its maxima, while the pending PV still runs.
  bool overlaps_pv = false;

  Transport transport = Transport::kTma;
  bool values_in_keys = false;  ///< V is K's first columns, and is not loaded again (MLA).
  int producer_registers = consumers <= 2 ? 40 : consumers == 3 ? 32 : 24;
  int second_producer_registers = producer_registers;

  /// Blackwell's: one more producer warpgroup issues the MMAs, and a consumer has 128 rows.
  bool tcgen05 = false;

  /// Whether the output outgrows one warpgroup's registers, so that two share the same 64 rows.
  [[nodiscard]] constexpr bool wide() const { return value_dim > 256; }
  [[nodiscard]] constexpr int warpgroup_tiles() const { return wide() ? 1 : consumers; }
  [[nodiscard]] constexpr int warpgroup_rows() const { return tcgen05 ? 128 : 64; }
  [[nodiscard]] constexpr int rows() const {
    return warpgroup_rows() * warpgroup_tiles() * cluster;
  }

  /// Whether it skips what a mask hides: see schedule/mask_rows.h.
  [[nodiscard]] constexpr bool sums_up_masks() const {
    return masks != Masks::kNone && transport == Transport::kTma;
  }

  /// The active lanes of each loader's warp. A stage is full when all of them have arrived.
  [[nodiscard]] constexpr int loading_lanes() const {
    return transport == Transport::kTma ? 1 : 32;
  }
  [[nodiscard]] constexpr bool gathers() const {
    return transport == Transport::kGathered || transport == Transport::kGatheredFloat8;
  }
  [[nodiscard]] constexpr bool reads_pages() const {
    return transport != Transport::kTma && !gathers();
  }
  [[nodiscard]] constexpr bool widens() const { return transport == Transport::kPagedFloat8; }
  [[nodiscard]] constexpr bool multiplies_float8() const {
    return transport == Transport::kPagedE4M3;
  }
  [[nodiscard]] constexpr bool reads_float8() const { return widens() || multiplies_float8(); }
  /// The columns that so many values of an MMA's operand take in a tile or a fragment.
  [[nodiscard]] constexpr int columns_of(int values) const {
    return multiplies_float8() ? values / 2 : values;
  }
  [[nodiscard]] constexpr bool loads_half_panels() const { return widens() && dim == 64; }
  /// MLA's stages leave no room for fp8 ones, so its keys are widened within their stage.
  [[nodiscard]] constexpr bool widens_in_place() const { return widens() && values_in_keys; }
  [[nodiscard]] constexpr int producers() const {
    return reads_float8() || gathers() || tcgen05 ? 2 : 1;
  }
  [[nodiscard]] constexpr int threads() const { return 128 * (producers() + consumers); }

  [[nodiscard]] constexpr int launch_registers() const {
    return 65536 / ctas_per_sm / threads() / 8 * 8;
  }
  /// ptxas must fit each wgmma, and 30 registers more, into what a thread has at the launch.
  [[nodiscard]] constexpr int widest_mma() const {
    return launch_registers() >= 158 ? 256 : launch_registers() >= 94 ? 128 : 64;
  }

  /// What the producers leave of the CTA's registers after setmaxnreg, for a thread of each
  /// consumer.
  [[nodiscard]] constexpr int registers_of_consumers() const {
    return (launch_registers() * (producers() + consumers)) - producer_registers -
           ((producers() - 1) * second_producer_registers);
  }
  [[nodiscard]] constexpr int consumer_registers() const {
    const int each = registers_of_consumers() / consumers / 8 * 8;
    return each < 256 ? each : 256;
  }
};

}  // namespace tilewright::cuda::hopper
