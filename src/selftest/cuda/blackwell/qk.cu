// Q K in the self-test's Blackwell form. As in attention, both are read from shared memory.
#include "selftest/cuda/blackwell/stage.cuh"

namespace tilewright::cuda::selftest {
namespace blackwell {

template <int Dim>
struct QkStorage {
  static constexpr int kKvBlockKeys = Dim <= 256 ? 128 : 64;  ///< As many as there is room for.

  SharedTile<kRows, Dim> q;
  SharedTile<kKvBlockKeys, Dim> k;
  Bench bench;
};

/// A CTA multiplies all of Q by one KV block.
template <int Dim>
__global__ void __launch_bounds__(kRows) qk_kernel(const __grid_constant__ Operands operands) {
  constexpr int kKvBlockKeys = QkStorage<Dim>::kKvBlockKeys;
  auto& [q, k, bench] = shared_storage<QkStorage<Dim>>();
  const int key = static_cast<int>(blockIdx.x) * kKvBlockKeys;
  const tcgen05::Address scores = bench.open(/*tiles=*/2);
  if (threadIdx.x == 0) {
    load_tile(q, operands.left_map, 0, bench.loaded);
    load_tile(k, operands.right_map, key, bench.loaded);
  }
  const tcgen05::SharedGemm gemm{.result = scores,
                                 .a = tcgen05::k_major(q),
                                 .b = tcgen05::k_major(k),
                                 .columns = kKvBlockKeys,
                                 .is_half = operands.dtype == DType::kFloat16};
  bench.template multiply<Dim>(gemm, 0);
  copy_out(scores, kKvBlockKeys, operands.result + key, kKeys);
  bench.close();
}

template <int Dim>
Kernel qk() {
  constexpr int kKvBlockKeys = QkStorage<Dim>::kKvBlockKeys;
  return {.function = qk_kernel<Dim>,
          .grid = dim3(kKeys / kKvBlockKeys),
          .threads = kRows,
          .shared_bytes = sizeof(QkStorage<Dim>),
          .left_box_rows = kRows,
          .right_box_rows = kKvBlockKeys};
}

}  // namespace blackwell

Kernel blackwell_qk(DType /*dtype*/, int dim) {
  if (dim == 64) return blackwell::qk<64>();
  if (dim == 96) return blackwell::qk<96>();
  if (dim == 128) return blackwell::qk<128>();
  if (dim == 256) return blackwell::qk<256>();
  if (dim == 576) return blackwell::qk<576>();
  return {};
}

}  // namespace tilewright::cuda::selftest
