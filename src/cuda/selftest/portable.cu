// The self-test's kernels for any GPU: the softmax, and the portable form's products. Those go by
// cp.async into the attention kernels' own tiles, then by ldmatrix and mma.sync.
#include <cstddef>

#include "cuda/attention/portable/config.h"
#include "cuda/attention/portable/tiles.cuh"
#include "cuda/runtime.h"
#include "cuda/selftest/fragments.cuh"
#include "cuda/selftest/launchers.h"
#include "cuda/selftest/softmax.cuh"

namespace tilewright::cuda::selftest {

using portable::Config;

template <class Element, Config kConfig>
struct PortableProducts {
  using Tiles = portable::Tiles<Element, kConfig>;

  /// A block multiplies one tile of Q by one step's keys.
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

  /// A block multiplies one tile of P by one slice of V.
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

template <class Products, bool IsQk>
__global__ void __launch_bounds__(Config::kThreads) portable_kernel(const Operands operands) {
  extern __shared__ __align__(128) std::byte shared[];
  auto& tiles = reinterpret_cast<Products::Tiles&>(shared);
  if constexpr (IsQk) {
    Products::qk(operands, tiles);
  } else {
    Products::pv(operands, tiles);
  }
}

namespace {

template <bool IsQk, class Element, Config kConfig>
void launch_with(const Operands& operands, const Launch& launch) {
  const int parts = IsQk ? kKeys / kConfig.keys : operands.dim / kConfig.value_dim();
  launch_kernel(portable_kernel<PortableProducts<Element, kConfig>, IsQk>,
                {.grid = dim3(kRows / kConfig.rows(), parts),
                 .threads = Config::kThreads,
                 .shared_bytes = sizeof(portable::Tiles<Element, kConfig>)},
                launch, operands);
}

template <bool IsQk>
void launch_product(const Operands& operands, const Launch& launch) {
  if (operands.dtype == DType::kFloat16) {
    static_assert(portable::kPlain128.dim == kHalfDim);
    return launch_with<IsQk, Half, portable::kPlain128>(operands, launch);
  }
  switch (portable::width_for(operands.dim, operands.dim)) {
    case 64:
      return launch_with<IsQk, BFloat16, portable::kPlain64>(operands, launch);
    case 128:
      return launch_with<IsQk, BFloat16, portable::kPlain128>(operands, launch);
    case 256:
      return launch_with<IsQk, BFloat16, portable::kPlain256>(operands, launch);
    default:
      return launch_with<IsQk, BFloat16, portable::kGeneral576>(operands, launch);
  }
}

void launch_softmax(const SoftmaxParams& params, const Launch& launch) {
  const bool is_half = params.operands.dtype == DType::kFloat16;
  launch_kernel(is_half ? softmax_kernel<Half> : softmax_kernel<BFloat16>,
                {.grid = dim3(kRows / 16, kSoftmaxKeys / kSoftmaxBlock), .threads = 32}, launch,
                params);
}

}  // namespace

void portable_qk(const Operands& operands, const Launch& launch) {
  launch_product</*IsQk=*/true>(operands, launch);
}

void portable_softmax(const Operands& operands, const Launch& launch) {
  launch_softmax({.operands = operands, .starts_hidden = true}, launch);
}

void hopper_softmax(const Operands& operands, const Launch& launch) {
  launch_softmax({.operands = operands, .starts_hidden = false}, launch);
}

void portable_pv(const Operands& operands, const Launch& launch) {
  launch_product</*IsQk=*/false>(operands, launch);
}

}  // namespace tilewright::cuda::selftest
