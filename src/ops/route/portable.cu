// Top-k routing on any GPU, a warp for each token. Candidates are integer keys in shared memory, so
// each choice is two warp reductions: the greatest key, and then the lowest id that has it.
#include <cmath>
#include <cstdint>
#include <memory>

#include "core/divisor.h"
#include "cuda/pdl.cuh"
#include "cuda/tile/chunk.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/row_walk.cuh"
#include "ops/route/op.h"
#include "ops/route/scores.h"

namespace tilewright::cuda {
namespace {

using routing::Key;

constexpr int kMostWarps = 4;
constexpr int kSharedBytes = 48 * 1024;

struct RouteParams {
  RouteProblem problem;
  Divisor group_size;
};

/// A warp's part of shared memory. In each array a lane owns every 32nd element.
struct Scratch {
  float* logits;
  Key* keys;  ///< At first they hold the bias.
  Key* ratings;
  float* chosen;  ///< The logits of the chosen experts, in order.

  static TW_HOST_DEVICE int words(const RouteProblem& p) {
    return (2 * p.experts) + p.groups + p.top_k;
  }

  TW_DEVICE Scratch(const RouteProblem& p, float* memory)
      : logits(memory),
        keys(reinterpret_cast<Key*>(logits + p.experts)),
        ratings(keys + p.experts),
        chosen(reinterpret_cast<float*>(ratings + p.groups)) {}
};

template <class Visit>
TW_DEVICE void for_own(int count, Visit visit) {
  for (int i = lane_index(); i < count; i += 32) visit(i);
}

TW_DEVICE void load_row(const RouteProblem& p, int token, const Scratch& scratch) {
  TW_NO_UNROLL for (int first = lane_index() * kChunkSize; first < p.experts;
                    first += 32 * kChunkSize) {
    const int count = p.experts - first;
    float logits[kChunkSize], bias[kChunkSize] = {};
    if (p.bias.data != nullptr) load_floats(bias, p.bias, p.bias.offset(0, 0, first), count);
    load_floats(logits, p.logits, p.logits.offset(0, token, first), count);
    TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
      if (i >= count) break;
      scratch.logits[first + i] = logits[i];
      scratch.keys[first + i] = __float_as_uint(bias[i]);
    }
  }
  __syncwarp();
}

TW_DEVICE routing::Scores scores_of(Scoring scoring, const float* logits, int count) {
  if (scoring != Scoring::kSoftmax) return {.scoring = scoring};
  float peak = -INFINITY;
  for_own(count, [&](int i) { peak = fmaxf(peak, logits[i]); });
  peak = routing::value_of(__reduce_max_sync(kAllLanes, routing::key_of(peak)));
  float sum = 0;
  for_own(count, [&](int i) { sum += expf(logits[i] - peak); });
  TW_UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  return {.scoring = scoring, .peak = peak, .sum = sum};
}

/// Takes the best `wanted` keys out of the competition, and calls take(place, index) in the lane
/// that owns each. A lane remembers its own best, and searches again only when that is taken.
template <class Take>
TW_DEVICE void take_best(Key* keys, int count, int wanted, Take take) {
  Key own = routing::kOut;
  int index = 0;
  const auto search = [&] {
    own = routing::kOut;
    for_own(count, [&](int i) {
      if (keys[i] > own) own = keys[index = i];
    });
  };
  search();
  TW_NO_UNROLL for (int place = 0; place < wanted; ++place) {
    const bool is_best = own == __reduce_max_sync(kAllLanes, own);
    const int winner = __reduce_min_sync(kAllLanes, is_best ? index : count);
    if (is_best && index == winner) {
      take(place, index);
      keys[index] = routing::kOut;
      search();
    }
  }
  __syncwarp();
}

TW_DEVICE void keep_best_groups(const RouteParams& params, const Scratch& scratch) {
  const RouteProblem& p = params.problem;
  __syncwarp();
  for_own(p.groups, [&](int i) { scratch.ratings[i] = routing::rate_group(p, scratch.keys, i); });
  take_best(scratch.ratings, p.groups, p.top_groups, [](int /*place*/, int /*group*/) {});
  for_own(p.experts, [&](int id) {
    if (scratch.ratings[id / params.group_size] != routing::kOut) scratch.keys[id] = routing::kOut;
  });
}

__global__ void __launch_bounds__(32 * kMostWarps)
    route_kernel(const __grid_constant__ RouteParams params) {
  extern __shared__ float memory[];
  const RouteProblem& p = params.problem;
  const unsigned warp = threadIdx.x / 32;
  const auto token = static_cast<int>((blockIdx.x * (blockDim.x / 32)) + warp);
  const Scratch scratch(p, memory + (warp * Scratch::words(p)));
  pdl_prologue();
  if (token >= p.tokens) return;

  load_row(p, token, scratch);
  const routing::Scores scores = scores_of(p.scoring, scratch.logits, p.experts);
  for_own(p.experts, [&](int id) {
    const float bias = __uint_as_float(scratch.keys[id]);
    scratch.keys[id] = scores.key(scratch.logits[id], p.bias.data != nullptr, bias);
  });
  if (p.top_groups < p.groups) keep_best_groups(params, scratch);
  take_best(scratch.keys, p.experts, p.top_k, [&](int place, int id) {
    static_cast<std::int32_t*>(p.ids.data)[p.ids.offset(0, token, place)] = id;
    scratch.chosen[place] = scratch.logits[id];
  });

  routing::Scores shares = scores;
  if (p.renormalize) {
    for_own(p.top_k, [&](int i) { scratch.chosen[i] = scores.log_of(scratch.chosen[i]); });
    shares = scores_of(Scoring::kSoftmax, scratch.chosen, p.top_k);
  }
  for_own(p.top_k, [&](int place) {
    static_cast<float*>(p.weights.data)[p.weights.offset(0, token, place)] =
        shares.of(scratch.chosen[place]) * p.scale;
  });
}

class RouteOperator final : public RowOperator<RouteProblem> {
 public:
  RouteOperator() : RowOperator({.name = "portable.route", .backend = Backend::kPortable}) {}

  [[nodiscard]] double cost(const RouteProblem& problem, const Target& /*target*/) const override {
    return microseconds_to_move(1.0 * problem.tokens * problem.experts *
                                size_of(problem.logits.dtype));
  }

  void run(const RouteProblem& problem, const Launch& launch) const override {
    const int warp_bytes = Scratch::words(problem) * static_cast<int>(sizeof(float));
    const int warps = min(kMostWarps, kSharedBytes / warp_bytes);
    LaunchShape shape = grid_of(ceil_div(problem.tokens, warps), 32 * warps);
    shape.shared_bytes = warps * warp_bytes;
    launch_with_pdl(route_kernel, shape, launch,
                    {.problem = problem, .group_size = Divisor(problem.group_size)});
  }
};

}  // namespace

void add_portable_operators(OperatorList<RouteProblem>& list) {
  list.push_back(std::make_unique<RouteOperator>());
}

}  // namespace tilewright::cuda
