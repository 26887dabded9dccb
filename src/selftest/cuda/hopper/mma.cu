// The GEMMs of the self-test's Hopper form: TMA into swizzled tiles, then wgmma. Each head dim
// has the tile shapes of an attention kernel for that dim.
#include <cmath>

#include "cuda/tile/warpgroup.cuh"
#include "selftest/cuda/boxes.cuh"
#include "selftest/cuda/fragments.cuh"
#include "selftest/cuda/kernels.h"

namespace tilewright::cuda::selftest {
namespace hopper {

constexpr int kWarpgroupTiles = kRows / kWarpgroupRows;

constexpr int keys_for(int dim) { return dim < 256 ? 128 : 64; }

TW_DEVICE int first_row(int tile) { return (tile * kWarpgroupRows) + (warp_index() % 4 * 16); }

template <int Dim>
struct QkStorage {
  SharedTile<kWarpgroupRows, Dim> q[kWarpgroupTiles];
  SharedTile<keys_for(Dim), Dim> k;
  ptx::Mbarrier full;
};

/// A CTA multiplies each warpgroup tile of Q by one KV block. `Held` columns of Q go by registers.
template <class Element, int Dim, int Held>
__global__ void __launch_bounds__(kWarpgroupThreads)
    qk_kernel(const __grid_constant__ Operands operands) {
  constexpr int kKvBlockKeys = keys_for(Dim);
  auto& storage = shared_storage<QkStorage<Dim>>();
  const int key = static_cast<int>(blockIdx.x) * kKvBlockKeys;
  expect_tiles(storage.full, kWarpgroupTiles + 1);
  if (threadIdx.x == 0) {
    for (int tile = 0; tile < kWarpgroupTiles; ++tile) {
      load_tile(storage.q[tile], operands.left_map, tile * kWarpgroupRows, storage.full);
    }
    load_tile(storage.k, operands.right_map, key, storage.full);
  }
  storage.full.wait(0);
  __syncwarp();

  TW_NO_UNROLL for (int tile = 0; tile < kWarpgroupTiles; ++tile) {
    HeldOperandA<Dim, Held> queries(storage.q[tile]);
    Accumulator<kKvBlockKeys> scores;
    queries.load(warp_index());
    queries.template times_transposed<Element>(storage.k, scores);
    finish<0>(scores);
    store(scores, operands.result + (first_row(tile) * kKeys) + key, kKeys);
  }
}

template <int Dim>
struct PvStorage {
  static constexpr int kKvBlocks = kKeys / keys_for(Dim);
  static constexpr int kColumns = min(Dim, 256);  ///< The most that a warpgroup's registers hold.
  static constexpr int kThreads = Dim / kColumns * kWarpgroupThreads;

  SharedTile<keys_for(Dim), Dim> v[kKvBlocks];
  ptx::Mbarrier full;
};

/// Each warpgroup multiplies each 64 rows of P by up to 256 columns of V.
template <class Element, int Dim>
__global__ void __launch_bounds__(PvStorage<Dim>::kThreads)
    pv_kernel(const __grid_constant__ Operands operands) {
  constexpr int kKvBlockKeys = keys_for(Dim);
  constexpr int kKvBlocks = PvStorage<Dim>::kKvBlocks;
  constexpr int kColumns = PvStorage<Dim>::kColumns;
  auto& storage = shared_storage<PvStorage<Dim>>();
  const int group = uniform(warp_index() / 4);
  expect_tiles(storage.full, kKvBlocks);
  if (threadIdx.x == 0) {
    for (int kv_block = 0; kv_block < kKvBlocks; ++kv_block) {
      load_tile(storage.v[kv_block], operands.right_map, kv_block * kKvBlockKeys, storage.full);
    }
  }
  storage.full.wait(0);
  __syncwarp();

  TW_NO_UNROLL for (int tile = 0; tile < kWarpgroupTiles; ++tile) {
    Accumulator<kColumns> output;
    output.for_each([](float& value, int, int) { value = NAN; });  // The first GEMM replaces it.
    const Element* p = static_cast<const Element*>(operands.left) + (first_row(tile) * kKeys);
    TW_NO_UNROLL for (int kv_block = 0; kv_block < kKvBlocks; ++kv_block) {
      FragmentA<kKvBlockKeys> probabilities;
      load(probabilities, p + (kv_block * kKvBlockKeys), kKeys);
      multiply<Element>(probabilities, storage.v[kv_block].template columns<kColumns>(group),
                        output,
                        /*add=*/kv_block > 0, /*halved=*/false);
      finish<0>(output);
      ptx::pin(probabilities.pairs);
    }
    store(output, operands.result + (first_row(tile) * Dim) + (group * kColumns), Dim);
  }
}

template <class Element, int Dim, int Held>
Kernel qk() {
  return {.function = qk_kernel<Element, Dim, Held>,
          .grid = dim3(kKeys / keys_for(Dim)),
          .threads = kWarpgroupThreads,
          .shared_bytes = sizeof(QkStorage<Dim>),
          .left_box_rows = kWarpgroupRows,
          .right_box_rows = keys_for(Dim)};
}

template <class Element, int Dim>
Kernel pv() {
  return {.function = pv_kernel<Element, Dim>,
          .threads = PvStorage<Dim>::kThreads,
          .shared_bytes = sizeof(PvStorage<Dim>),
          .right_box_rows = keys_for(Dim)};
}

}  // namespace hopper

Kernel hopper_qk(DType dtype, int dim) {
  if (dtype == DType::kFloat16) return hopper::qk<Half, kHalfDim, kHalfDim>();
  if (dim == 64) return hopper::qk<BFloat16, 64, 0>();
  if (dim == 96) return hopper::qk<BFloat16, 96, 96>();
  if (dim == 128) return hopper::qk<BFloat16, 128, 128>();
  if (dim == 256) return hopper::qk<BFloat16, 256, 0>();
  if (dim == 576) return hopper::qk<BFloat16, 576, 64>();
  return {};
}

Kernel hopper_pv(DType dtype, int dim) {
  if (dtype == DType::kFloat16) return hopper::pv<Half, kHalfDim>();
  if (dim == 64) return hopper::pv<BFloat16, 64>();
  if (dim == 128) return hopper::pv<BFloat16, 128>();
  if (dim == 256) return hopper::pv<BFloat16, 256>();
  if (dim == 512) return hopper::pv<BFloat16, 512>();
  return {};
}

}  // namespace tilewright::cuda::selftest
