// The tensor memory accelerator: copies a box of a tensor between global and shared memory.
// Whatever part of the box lies outside the tensor loads as zeros, and is not stored.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/ptx/barrier.cuh"

namespace tilewright::ptx {

/// L2 eviction priorities, as `createpolicy.fractional` encodes them for all of an access.
enum class CachePolicy : std::uint64_t {
  kNormal = 0x1000000000000000,
  kEvictFirst = 0x12F0000000000000,  ///< For data that is touched once.
};

/// A box's first coordinates, in the order of its map's axes.
struct Corner {
  int column = 0, second = 0, third = 0, fourth = 0, fifth = 0;
};

/// True in one lane of a whole warp. Under any other test for one lane, ptxas cannot tell that a
/// copy has a single issuer, and wraps it in a loop.
TW_DEVICE bool elect() {
  int elected;
  asm volatile(
      "{\n"
      ".reg .pred elected;\n"
      "elect.sync _|elected, 0xffffffff;\n"
      "selp.b32 %0, 1, 0, elected;\n"
      "}"
      : "=r"(elected));
  return elected != 0;
}

TW_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

TW_DEVICE void tma_load(std::uint32_t to, const CUtensorMap& map, Corner corner, Mbarrier& full,
                        CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;"
      :
      : "r"(to), "l"(&map), "r"(corner.column), "r"(corner.second), "r"(corner.third),
        "r"(corner.fourth), "r"(corner.fifth), "r"(full.address()),
        "l"(static_cast<std::uint64_t>(policy))
      : "memory");
}

/// Into L2 only, where it cannot go stale: it may run before the data's writer has finished.
TW_DEVICE void tma_prefetch(const CUtensorMap& map, Corner corner) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];"
               :
               : "l"(&map), "r"(corner.column), "r"(corner.second), "r"(corner.third),
                 "r"(corner.fourth), "r"(corner.fifth)
               : "memory");
}

/// Multicast: one read fills the same place, and counts on the same barrier, in every CTA of the
/// cluster.
template <int Cluster>
TW_DEVICE void tma_multicast(std::uint32_t to, const CUtensorMap& map, Corner corner,
                             Mbarrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;"
      :
      : "r"(to), "l"(&map), "r"(corner.column), "r"(corner.second), "r"(corner.third),
        "r"(corner.fourth), "r"(corner.fifth), "r"(full.address()),
        "h"(static_cast<std::uint16_t>((1 << Cluster) - 1))
      : "memory");
}

TW_DEVICE void tma_store(const CUtensorMap& map, Corner corner, std::uint32_t from,
                         CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%1, %2, %3, %4, %5}], [%6], %7;"
      :
      : "l"(&map), "r"(corner.column), "r"(corner.second), "r"(corner.third), "r"(corner.fourth),
        "r"(corner.fifth), "r"(from), "l"(static_cast<std::uint64_t>(policy))
      : "memory");
}

TW_DEVICE void tma_commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Returns when this thread's committed stores have read their shared memory.
TW_DEVICE void tma_wait_for_sources() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace tilewright::ptx
