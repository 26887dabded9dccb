// The self-test's kernels for any GPU: the softmax, and the portable form's GEMMs. Those go by
// cp.async into the attention kernels' own tiles, then by ldmatrix and mma.sync.
#include <cstddef>

#include "ops/attention/portable/config.h"
#include "ops/attention/portable/tiles.cuh"
#include "selftest/cuda/fragments.cuh"
#include "selftest/cuda/kernels.h"
#include "selftest/cuda/softmax.cuh"

namespace tilewright::cuda::selftest {

using portable::Config;

template <class Element, Config kConfig>
struct PortableGemms {
  using Tiles = portable::Tiles<Element, kConfig>;

  /// A CTA multiplies one tile of Q by one step's keys.
  static TW_DEVICE void qk(const Operands& operands, Tiles& tiles) {
    const int key = static_cast<int>(blockIdx.y) * kConfig.keys;
    tiles.q.fetch_run(static_cast<const Element*>(operands.left), operands.dim, tile_row(),
                      {0, kRows}, operands.dim);
    tiles.k.fetch_run(static_cast<const Element*>(operands.right), operands.dim, key, {0, kKeys},
                      operands.dim);
    ptx::wait_for_copies();
    __syncthreads();

    typename Tiles::Scores scores{};
    tiles.multiply_q_k(warp_row(), scores);
    TW_UNROLL for (int f = 0; f < kConfig.fragments; ++f) {
      store(scores[f], operands.result + (row_of(f) * kKeys) + key, kKeys);
    }
  }

  /// A CTA multiplies one tile of P by one slice of V.
  static TW_DEVICE void pv(const Operands& operands, Tiles& tiles) {
    const auto* p = static_cast<const Element*>(operands.left);
    const int column = static_cast<int>(blockIdx.y) * kConfig.value_dim();
    typename Tiles::Output output{};
    TW_NO_UNROLL for (int key = 0; key < kKeys; key += kConfig.keys) {
      tiles.v.fetch_run(static_cast<const Element*>(operands.right) + column, operands.dim, key,
                        {0, kKeys}, operands.dim - column);
      typename Tiles::Probabilities probabilities;
      TW_UNROLL for (int f = 0; f < kConfig.fragments; ++f) {
        load(probabilities[f], p + (row_of(f) * kKeys) + key, kKeys);
      }
      ptx::wait_for_copies();
      __syncthreads();
      tiles.multiply_p_v(probabilities, output);
      __syncthreads();
    }
    TW_UNROLL for (int f = 0; f < kConfig.fragments; ++f) {
      store(output[f], operands.result + (row_of(f) * operands.dim) + column, operands.dim);
    }
  }

  static TW_DEVICE int tile_row() { return static_cast<int>(blockIdx.x) * kConfig.rows(); }
  static TW_DEVICE int warp_row() { return warp_index() * kConfig.warp_rows(); }
  static TW_DEVICE int row_of(int fragment) { return tile_row() + warp_row() + (16 * fragment); }
};

template <class Gemms, bool IsQk>
__global__ void __launch_bounds__(Config::kThreads)
    portable_kernel(const __grid_constant__ Operands operands) {
  extern __shared__ __align__(128) std::byte shared[];
  auto& tiles = reinterpret_cast<Gemms::Tiles&>(shared);
  if constexpr (IsQk) {
    Gemms::qk(operands, tiles);
  } else {
    Gemms::pv(operands, tiles);
  }
}

namespace {

template <bool IsQk, class Element, Config kConfig>
Kernel gemm_with(int dim) {
  return {
      .function = portable_kernel<PortableGemms<Element, kConfig>, IsQk>,
      .grid = dim3(kRows / kConfig.rows(), IsQk ? kKeys / kConfig.keys : dim / kConfig.value_dim()),
      .threads = Config::kThreads,
      .shared_bytes = sizeof(portable::Tiles<Element, kConfig>)};
}

template <bool IsQk>
Kernel gemm_kernel(DType dtype, int dim) {
  static_assert(portable::kPlain128.dim == kHalfDim);
  if (dtype == DType::kFloat16) return gemm_with<IsQk, Half, portable::kPlain128>(dim);
  const int width = portable::width_for(dim, dim);
  if (width == 64) return gemm_with<IsQk, BFloat16, portable::kPlain64>(dim);
  if (width == 128) return gemm_with<IsQk, BFloat16, portable::kPlain128>(dim);
  if (width == 256) return gemm_with<IsQk, BFloat16, portable::kPlain256>(dim);
  return gemm_with<IsQk, BFloat16, portable::kGeneral576>(dim);
}

}  // namespace

Kernel portable_qk(DType dtype, int dim) { return gemm_kernel</*IsQk=*/true>(dtype, dim); }
Kernel portable_pv(DType dtype, int dim) { return gemm_kernel</*IsQk=*/false>(dtype, dim); }

Kernel any_softmax(DType dtype, int /*dim*/) {
  return {.function = dtype == DType::kFloat16 ? softmax_kernel<Half> : softmax_kernel<BFloat16>,
          .grid = dim3(kRows / 16, kSoftmaxKeys / kSoftmaxKvBlock),
          .threads = 32};
}

}  // namespace tilewright::cuda::selftest
