// The products of the self-test's Hopper form: TMA into swizzled tiles, then wgmma. Each head dim
// has the tile shapes of an attention kernel for that dim.
#include <cmath>

#include "cuda/runtime.h"
#include "cuda/selftest/boxes.cuh"
#include "cuda/selftest/fragments.cuh"
#include "cuda/selftest/launchers.h"
#include "cuda/tile/warpgroup.cuh"
#include "tilewright/error.h"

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
    qk_kernel(const __grid_constant__ BoxParams params) {
  constexpr int kBlockKeys = keys_for(Dim);
  auto& storage = shared_storage<QkStorage<Dim>>();
  const int key = static_cast<int>(blockIdx.x) * kBlockKeys;
  expect_tiles(storage.full, kStrips + 1);
  if (threadIdx.x == 0) {
    for (int strip = 0; strip < kStrips; ++strip) {
      load_tile(storage.q[strip], params.left, strip * kWarpgroupRows, storage.full);
    }
    load_tile(storage.k, params.right, key, storage.full);
  }
  storage.full.wait(0);
  __syncwarp();

  TW_NO_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
    HeldOperand<Dim, Held> queries(storage.q[strip]);
    Accumulator<kBlockKeys> scores;
    queries.load(warp_index());
    queries.template times_transposed<Element>(storage.k, scores);
    finish<0>(scores);
    store(scores, params.operands.result + (first_row(strip) * kKeys) + key, kKeys);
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
    pv_kernel(const __grid_constant__ BoxParams params) {
  constexpr int kBlockKeys = keys_for(Dim);
  constexpr int kBlocks = PvStorage<Dim>::kBlocks;
  constexpr int kColumns = PvStorage<Dim>::kColumns;
  auto& storage = shared_storage<PvStorage<Dim>>();
  const int group = uniform(warp_index() / 4);
  expect_tiles(storage.full, kBlocks);
  if (threadIdx.x == 0) {
    for (int block = 0; block < kBlocks; ++block) {
      load_tile(storage.v[block], params.right, block * kBlockKeys, storage.full);
    }
  }
  storage.full.wait(0);
  __syncwarp();

  TW_NO_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
    Accumulator<kColumns> output;
    output.for_each([](float& value, int, int) { value = NAN; });  // The first product replaces it.
    const Element* p =
        static_cast<const Element*>(params.operands.left) + (first_row(strip) * kKeys);
    TW_NO_UNROLL for (int block = 0; block < kBlocks; ++block) {
      Operand<kBlockKeys> probabilities;
      load(probabilities, p + (block * kBlockKeys), kKeys);
      multiply<Element>(probabilities, storage.v[block].template columns<kColumns>(group), output,
                        /*add=*/block > 0, /*halved=*/false);
      finish<0>(output);
      ptx::pin(probabilities.pairs);
    }
    store(output, params.operands.result + (first_row(strip) * Dim) + (group * kColumns), Dim);
  }
}

template <class Element, int Dim, int Held>
void qk(const Operands& operands, const Launch& launch) {
  launch_kernel(qk_kernel<Element, Dim, Held>,
                {.grid = dim3(kKeys / keys_for(Dim)),
                 .threads = kWarpgroupThreads,
                 .shared_bytes = sizeof(QkStorage<Dim>)},
                launch,
                BoxParams{.left = map_of(operands.left, kRows, Dim, kWarpgroupRows),
                          .right = map_of(operands.right, kKeys, Dim, keys_for(Dim)),
                          .operands = operands});
}

template <class Element, int Dim>
void pv(const Operands& operands, const Launch& launch) {
  launch_kernel(
      pv_kernel<Element, Dim>,
      {.threads = PvStorage<Dim>::kThreads, .shared_bytes = sizeof(PvStorage<Dim>)}, launch,
      BoxParams{.right = map_of(operands.right, kKeys, Dim, keys_for(Dim)), .operands = operands});
}

}  // namespace hopper

void hopper_qk(const Operands& operands, const Launch& launch) {
  using hopper::qk;
  if (operands.dtype == DType::kFloat16) return qk<Half, kHalfDim, kHalfDim>(operands, launch);
  if (operands.dim == 64) return qk<BFloat16, 64, 0>(operands, launch);
  if (operands.dim == 96) return qk<BFloat16, 96, 96>(operands, launch);
  if (operands.dim == 128) return qk<BFloat16, 128, 128>(operands, launch);
  if (operands.dim == 256) return qk<BFloat16, 256, 0>(operands, launch);
  if (operands.dim == 576) return qk<BFloat16, 576, 64>(operands, launch);
  throw InvalidArgument("the Hopper form has no QK for this head dim");
}

void hopper_pv(const Operands& operands, const Launch& launch) {
  using hopper::pv;
  if (operands.dtype == DType::kFloat16) return pv<Half, kHalfDim>(operands, launch);
  if (operands.dim == 64) return pv<BFloat16, 64>(operands, launch);
  if (operands.dim == 128) return pv<BFloat16, 128>(operands, launch);
  if (operands.dim == 256) return pv<BFloat16, 256>(operands, launch);
  if (operands.dim == 512) return pv<BFloat16, 512>(operands, launch);
  throw InvalidArgument("the Hopper form has no PV for this head dim");
}

}  // namespace tilewright::cuda::selftest
