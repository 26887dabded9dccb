// The Hopper kernel for dense and grouped products. One block stays on each SM for the whole
// launch, and each of its warps has one job:
//
//     scheduler --tiles--> two loaders --stages--> one or two consumers --> output
//
// docs/kernels/gemm.md explains the design. The main loops are in multiply.cuh and
// multiply_float8.cuh.
#pragma once

#include <type_traits>

#include "ops/gemm/hopper/direct_store.cuh"
#include "ops/gemm/hopper/epilogue.cuh"
#include "ops/gemm/hopper/loader.cuh"
#include "ops/gemm/hopper/mainloop.cuh"
#include "ops/gemm/hopper/mainloop_fp8.cuh"
#include "ops/gemm/hopper/scheduler.cuh"
#include "ops/gemm/hopper/split_k.cuh"
#include "ops/gemm/hopper/tma_store.cuh"

namespace tilewright::cuda::hopper_gemm {

/// The hints keep the usual path in one run of code: each jump would miss the instruction cache.
template <Config C>
TW_DEVICE void consume(const Params& params, Seat<C> seat) {
  std::conditional_t<C.float8(), Float8Multiplier<C>, Multiplier<C>> multiplier(params, seat);
  ptx::pdl_wait();
  const Terms<C> terms(params, seat);
  const PlainEpilogue<C> plain(params, seat);
  const GeneralEpilogue<C> general(params, seat);

  for (unsigned n = 0;; ++n) {
    const Tile& tile = barriers().wait_for_tile(n);
    if (uniform(tile.rows) == 0) break;
    if (uniform(tile.blocks) == 0) [[unlikely]] {
      general.clear(tile);  // Only such tiles can follow, so the multiplier need not know.
    } else {
      terms.prefetch(tile);
      Sums<C> sums;
      multiplier.run(tile, sums);
      const Handover<C> handover(params, tile, seat);  // Tall tiles are never split.
      if (!C.tall() && uniform(tile.part + 1 < tile.parts)) [[unlikely]] {
        handover.give(sums);
      } else {
        if (!C.tall() && uniform(tile.parts) > 1) [[unlikely]] {
          handover.take(sums);
        }
        if (params.has_factor) [[unlikely]] {
          terms.apply_factor(tile, sums);
        }
        if (params.has_line_terms) [[unlikely]] {
          terms.apply_by_line(tile, sums);
        }
        if (params.has_value_terms) [[unlikely]] {
          terms.apply_by_value(tile, sums);
        }
        if (params.plain) [[likely]] {
          plain.run(tile, sums);
        } else {
          general.run(tile, sums);
        }
      }
    }
    __syncwarp();
    barriers().release_tile(params, n, lane_index() == 0);
  }
  ptx::tma_wait_for_sources();
}

template <Config C>
TW_DEVICE void produce(const Params& params, int warp) {
  if (warp < 2) return Loader<C>(params, static_cast<Side>(warp)).run();
  wait_for_barriers(params);
  if (warp == 2) params.problem.grouped ? schedule_groups(params) : schedule_dense(params);
}

template <Input InputType, int Pieces>
__global__ void __maxnreg__((Config{InputType, Pieces}.registers()))
    gemm_kernel(const __grid_constant__ Params params) {
  constexpr Config C{.input = InputType, .pieces = Pieces};
  const int warpgroup = uniform(static_cast<int>(threadIdx.x / kWarpgroupThreads));
  const int warp = uniform(static_cast<int>(threadIdx.x / 32 % 4));

  if (warpgroup == params.shape.consumers()) {
    if constexpr (!C.small()) ptx::give_up_registers<40>();
    produce<C>(params, warp);
  } else {
    if (warpgroup == 0 && ptx::elect()) barriers().init(params, warp);
    wait_for_barriers(params);
    if (threadIdx.x == 0 && params.plain) ptx::prefetch_tensor_map(params.out_map);
    if constexpr (!C.small()) ptx::claim_registers<232>();
    consume<C>(params, {.consumer = warpgroup, .warp = warp});
  }
}

template <Input InputType>
auto kernel_with(int pieces) {
  if constexpr (InputType != Input::kFloat8) {
    if (pieces == 5) return gemm_kernel<InputType, 5>;
  }
  return pieces == 1 ? gemm_kernel<InputType, 1> : gemm_kernel<InputType, 4>;
}

}  // namespace tilewright::cuda::hopper_gemm
