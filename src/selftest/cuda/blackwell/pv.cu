// P V in the self-test's Blackwell form. As in attention, P goes from registers to tensor memory,
// and V is read from shared memory with its keys as rows.
#include <cstdint>

#include "selftest/cuda/blackwell/stage.cuh"

namespace tilewright::cuda::selftest {
namespace blackwell {

template <int Dim>
struct PvStorage {
  SharedTile<kKeys, Dim> v;
  Bench bench;
};

template <int Dim>
__global__ void __launch_bounds__(kRows) pv_kernel(const __grid_constant__ Operands operands) {
  constexpr int kSlice = min(Dim, 256);  // The most columns in one MMA.
  auto& [v, bench] = shared_storage<PvStorage<Dim>>();
  const tcgen05::Address p = bench.open(/*tiles=*/1);
  const tcgen05::Address output = p.at(0, kKeys / 2);
  if (threadIdx.x == 0) load_tile(v, operands.right_map, 0, bench.loaded);

  TW_UNROLL for (int fragment = 0; fragment < tcgen05::kFragments; ++fragment) {
    const int row = tcgen05::fragment_lane(fragment);
    FragmentA<kKeys> probabilities;
    load(probabilities, static_cast<const std::uint16_t*>(operands.left) + (row * kKeys), kKeys);
    tcgen05::store(probabilities, p.at(row, 0));
  }
  TW_UNROLL for (int slice = 0; slice < Dim / kSlice; ++slice) {
    const tcgen05::TensorGemm gemm{.result = output,
                                   .a = {p},
                                   .b = tcgen05::mn_major(v.template columns<kSlice>(slice)),
                                   .columns = kSlice,
                                   .is_half = operands.dtype == DType::kFloat16};
    bench.template multiply<kKeys>(gemm, slice);
    copy_out(output, kSlice, operands.result + (slice * kSlice), Dim);
  }
  bench.close();
}

template <int Dim>
Kernel pv() {
  return {.function = pv_kernel<Dim>,
          .threads = kRows,
          .shared_bytes = sizeof(PvStorage<Dim>),
          .right_box_rows = kKeys};
}

}  // namespace blackwell

Kernel blackwell_pv(DType /*dtype*/, int dim) {
  if (dim == 64) return blackwell::pv<64>();
  if (dim == 128) return blackwell::pv<128>();
  if (dim == 256) return blackwell::pv<256>();
  if (dim == 512) return blackwell::pv<512>();
  return {};
}

}  // namespace tilewright::cuda::selftest
