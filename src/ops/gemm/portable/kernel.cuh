// The portable product: a block computes one tile, through a ring of stages that cp.async fills.
#pragma once

#include <cstddef>

#include "cuda/pdl.cuh"
#include "cuda/tile/damage.cuh"
#include "ops/gemm/portable/epilogue.cuh"
#include "ops/gemm/portable/stage.cuh"
#include "ops/gemm/portable/warp_mma.cuh"

namespace tilewright::cuda::portable_gemm {

template <Config C>
union Shared {
  Stage<C> stages[C.stages];
  Results<Sum<C>, C.rows> results;
};

/// Leaves the tile's sums in `shared.results`.
template <Config C, bool AlongDepth>
TW_DEVICE void multiply_tile(const Plan& plan, const Tile& tile, Shared<C>& shared) {
  constexpr int kAhead = C.stages - 1;
  const int steps = ceil_div(plan.problem.depth, C.depth());
  const Loader<C, AlongDepth> loader(plan, tile);
  WarpProduct<C, AlongDepth> product(plan.problem);

  TW_NO_UNROLL for (int step = 0; step < kAhead; ++step) {
    if (step < steps) loader.fetch(shared.stages[step], step);
    ptx::close_copy_group();
  }
  TW_NO_UNROLL for (int step = 0; step < steps; ++step) {
    ptx::wait_for_copy_groups<kAhead - 1>();
    __syncthreads();  // This step's stage is full, and the last step's is free.
    const int ahead = step + kAhead;
    if (ahead < steps) loader.fetch(shared.stages[ahead % C.stages], ahead);
    ptx::close_copy_group();
    product.add(shared.stages[step % C.stages], step, steps);
  }

  __syncthreads();
  product.for_each_result(
      [&](int row, int line, Sum<C> sum) { shared.results.sums[row][plan.place_of(line)] = sum; });
}

/// nvcc cannot launch a kernel whose template argument is a struct.
template <DType kType, Shape kShape>
__global__ void __launch_bounds__(kThreads, 2) gemm_kernel(const __grid_constant__ Plan plan) {
  constexpr Config C = config_for(kType, kShape);
  static_assert(sizeof(Shared<C>) <= 99 * 1024, "sm_86, sm_89 and sm_120 give a block no more");
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = reinterpret_cast<Shared<C>&>(memory);
  pdl_prologue();

  const GemmProblem& problem = plan.problem;
  const Damage damage = problem.checks_offsets() ? cta_find_damage(problem.groups()) : Damage{};
  const Tile tile = plan.tile(plan.first_block + blockIdx.x, damage);
  if (tile.rows == 0) return;
  const Epilogue epilogue(plan, tile, shared.results);
  if (damage.touches(tile.batch)) return epilogue.fill(nan_bits(size_of(problem.out.dtype)));
  if (tile.batch == problem.batch) return epilogue.fill(0);
  if (plan.b_along_depth) {
    multiply_tile<C, true>(plan, tile, shared);
  } else {
    multiply_tile<C, false>(plan, tile, shared);
  }
  epilogue.run();
}

}  // namespace tilewright::cuda::portable_gemm
