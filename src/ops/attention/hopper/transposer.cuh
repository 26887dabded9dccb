// A second producer warpgroup for fp8 MMAs, which take no transposed operand. It turns each KV
// block of V, [key, dim], into [dim, key].
//
// Within each 16 keys it also puts keys 2t, 2t + 1, 2t + 8 and 2t + 9 side by side. That is what
// ldmatrix delivers, and the order in which a thread holds its scores. So neither V nor P needs a
// shuffle.
#pragma once

#include "ops/attention/hopper/storage.cuh"

namespace tilewright::cuda::hopper {

/// A warp moves 32 keys of 16 dims at a time. The tiles count their columns in pairs of values.
template <int Keys, int Dim>
TW_DEVICE void transpose_own_part(const SharedTile<Keys, Dim / 2>& from,
                                  SharedTile<Dim, Keys / 2>& to) {
  const int lane = ptx::fresh_lane_index();
  const auto warp = static_cast<int>(threadIdx.x / 32 % 4);
  // A matrix that is stored has four even dims and four odd ones, which covers all the banks.
  constexpr unsigned kEvenBytes = 0x6420;
  constexpr unsigned kOddBytes = 0x7531;
  const unsigned first = lane < 16 ? kEvenBytes : kOddBytes;
  const unsigned second = first ^ kEvenBytes ^ kOddBytes;
  const int own_dim = (lane % 8 * 2) + ((lane / 4 % 2) ^ (lane / 8 % 2));

  TW_NO_UNROLL for (int dim = 16 * warp; dim < Dim; dim += 64) {
    const std::uint32_t source = from.address() + from.offset(lane, dim / 2);
    const std::uint32_t target = to.address() + to.offset(dim + own_dim, lane / 16 * 8);
    TW_UNROLL for (int key = 0; key < Keys; key += 32) {
      std::uint32_t in[4];
      ptx::load_matrices_transposed(in, source + (key * kPanelRowBytes));
      const std::uint32_t out[4] = {
          __byte_perm(in[0], in[1], first), __byte_perm(in[0], in[1], second),
          __byte_perm(in[2], in[3], first), __byte_perm(in[2], in[3], second)};
      ptx::store_matrices(to.shifted(target, key / 2), out);
    }
  }
}

template <Config C>
TW_DEVICE void run_transposer(Storage<C>& storage) {
  auto arriving = storage.arriving_values();
  Pipeline values(storage.v, storage.v_barriers);
  for_each_tile(storage.ring, [&](const Tile& tile, unsigned) {
    TW_NO_UNROLL for (int step = 0; step < tile.kv_blocks; ++step) {
      convert_stage(arriving, values, transpose_own_part<C.keys, C.value_dim>);
    }
  });
}

}  // namespace tilewright::cuda::hopper
