// Top-k routing on any GPU, a warp for each token.
#include <cstdint>
#include <memory>

#include "cuda/pdl.cuh"
#include "cuda/tile/row_walk.cuh"
#include "ops/route/op.h"
#include "ops/route/warp_router.cuh"

namespace tilewright::cuda {
namespace {

constexpr int kMostWarps = 4;
constexpr int kSharedBytes = 48 * 1024;

struct RouteParams {
  RouteProblem problem;
  Divisor group_size;
};

/// Of a warp's Choices.
TW_HOST_DEVICE int words_of(const RouteProblem& p) { return (2 * p.top_k) + p.experts + p.groups; }

template <int PerLane>
__global__ void __launch_bounds__(32 * kMostWarps)
    route_kernel(const __grid_constant__ RouteParams params) {
  extern __shared__ int memory[];
  const RouteProblem& p = params.problem;
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / 32), 0);
  const int token = static_cast<int>(blockIdx.x * (blockDim.x / 32)) + warp;
  int* own = memory + (warp * words_of(p));
  const routing::Choices choices{.ids = own,
                                 .weights = reinterpret_cast<float*>(own + p.top_k),
                                 .keys = reinterpret_cast<routing::Key*>(own + (2 * p.top_k))};
  pdl_prologue();
  if (token >= p.tokens) return;

  routing::WarpRouter<PerLane>::route(p, params.group_size, token, choices);
  TW_NO_UNROLL for (int i = lane_index(); i < p.top_k; i += 32) {
    static_cast<std::int32_t*>(p.ids.data)[p.ids.offset(0, token, i)] = choices.ids[i];
    static_cast<float*>(p.weights.data)[p.weights.offset(0, token, i)] = choices.weights[i];
  }
}

auto kernel_for(int experts) {
  if (experts <= 4 * 32) return route_kernel<4>;
  if (experts <= 8 * 32) return route_kernel<8>;
  return experts <= 16 * 32 ? route_kernel<16> : route_kernel<kMaxRoutedExperts / 32>;
}

class RouteOperator final : public RowOperator<RouteProblem> {
 public:
  RouteOperator() : RowOperator({.name = "portable.route", .backend = Backend::kPortable}) {}

  [[nodiscard]] double cost(const RouteProblem& problem, const Target& /*target*/) const override {
    return microseconds_to_move(1.0 * problem.tokens * problem.experts *
                                size_of(problem.logits.dtype));
  }

  void run(const RouteProblem& problem, const Launch& launch) const override {
    const int warp_bytes = words_of(problem) * static_cast<int>(sizeof(float));
    const int warps = min(kMostWarps, kSharedBytes / warp_bytes);
    LaunchShape shape = grid_of(ceil_div(problem.tokens, warps), 32 * warps);
    shape.shared_bytes = warps * warp_bytes;
    launch_with_pdl(kernel_for(problem.experts), shape, launch,
                    {.problem = problem, .group_size = Divisor(problem.group_size)});
  }
};

}  // namespace

void add_portable_operators(OperatorList<RouteProblem>& list) {
  list.push_back(std::make_unique<RouteOperator>());
}

}  // namespace tilewright::cuda
