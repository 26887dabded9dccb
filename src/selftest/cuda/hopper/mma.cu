// The products of the self-test's Hopper form: TMA into swizzled tiles, then wgmma. Each head dim
// has the tile shapes of an attention kernel for that dim.
#include <cmath>

#include "cuda/tile/warpgroup.cuh"
#include "selftest/cuda/boxes.cuh"
#include "selftest/cuda/fragments.cuh"
#include "selftest/cuda/kernels.h"

namespace tilewright::cuda::selftest {
namespace hopper {

constexpr int kStrips = kRows / kWarpgroupRows;

constexpr int keys_for(int dim) { return dim < 256 ? 128 : 64; }

TW_DEVICE int first_row(int strip) { return (strip * kWarpgroupRows) + (warp_index() % 4 * 16); }

template <int Dim>
struct QkStorage {
  SharedTile<kWarpgroupRows, Dim> q[kStrips];
  SharedTile<keys_for(Dim), Dim> k;
  ptx::Mbarrier full;
};

/// A block multiplies each strip of Q by one block of K. Q's first `Held` columns go by registers.
template <class Element, int Dim, int Held>
__global__ void __launch_bounds__(kWarpgroupThreads)
    qk_kernel(const __grid_constant__ Operands operands) {
  constexpr int kBlockKeys = keys_for(Dim);
  auto& storage = shared_storage<QkStorage<Dim>>();
  const int key = static_cast<int>(blockIdx.x) * kBlockKeys;
  expect_tiles(storage.full, kStrips + 1);
  if (threadIdx.x == 0) {
    for (int strip = 0; strip < kStrips; ++strip) {
      load_tile(storage.q[strip], operands.left_map, strip * kWarpgroupRows, storage.full);
    }
    load_tile(storage.k, operands.right_map, key, storage.full);
  }
  storage.full.wait(0);
  __syncwarp();

  TW_NO_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
    HeldOperandA<Dim, Held> queries(storage.q[strip]);
    Accumulator<kBlockKeys> scores;
    queries.load(warp_index());
    queries.template times_transposed<Element>(storage.k, scores);
    finish<0>(scores);
    store(scores, operands.result + (first_row(strip) * kKeys) + key, kKeys);
  }
}

template <int Dim>
struct PvStorage {
  static constexpr int kBlocks = kKeys / keys_for(Dim);
  static constexpr int kColumns = min(Dim, 256);  ///< The most that a warpgroup's registers hold.
  static constexpr int kThreads = Dim / kColumns * kWarpgroupThreads;

  SharedTile<keys_for(Dim), Dim> v[kBlocks];
  ptx::Mbarrier full;
};

/// Each warpgroup multiplies each strip of P by up to 256 columns of V.
template <class Element, int Dim>
__global__ void __launch_bounds__(PvStorage<Dim>::kThreads)
    pv_kernel(const __grid_constant__ Operands operands) {
  constexpr int kBlockKeys = keys_for(Dim);
  constexpr int kBlocks = PvStorage<Dim>::kBlocks;
  constexpr int kColumns = PvStorage<Dim>::kColumns;
  auto& storage = shared_storage<PvStorage<Dim>>();
  const int group = uniform(warp_index() / 4);
  expect_tiles(storage.full, kBlocks);
  if (threadIdx.x == 0) {
    for (int block = 0; block < kBlocks; ++block) {
      load_tile(storage.v[block], operands.right_map, block * kBlockKeys, storage.full);
    }
  }
  storage.full.wait(0);
  __syncwarp();

  TW_NO_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
    Accumulator<kColumns> output;
    output.for_each([](float& value, int, int) { value = NAN; });  // The first product replaces it.
    const Element* p = static_cast<const Element*>(operands.left) + (first_row(strip) * kKeys);
    TW_NO_UNROLL for (int block = 0; block < kBlocks; ++block) {
      FragmentA<kBlockKeys> probabilities;
      load(probabilities, p + (block * kBlockKeys), kKeys);
      multiply<Element>(probabilities, storage.v[block].template columns<kColumns>(group), output,
                        /*add=*/block > 0, /*halved=*/false);
      finish<0>(output);
      ptx::pin(probabilities.pairs);
    }
    store(output, operands.result + (first_row(strip) * Dim) + (group * kColumns), Dim);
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
