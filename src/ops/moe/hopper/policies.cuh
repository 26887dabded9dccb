// An expert layer for a few tokens, as two Policies of the skinny GEMM. Tokens seldom share an
// expert then, so nothing is sorted or gathered:
//
//     up     hidden[choice] = weight[choice] * gate(norm(x[token]) w_gate_up[expert[choice]])
//     down   out[token] = residual[token] + the sum of hidden[choice] w_down[expert[choice]]
//
// Every CTA of the first routes its token for itself, which is quicker than to wait for one that
// does. In the second, a token's choices are segments of one long K, so the sum is the GEMM's own.
// Where hidden values are rounded to e4m3, their weights wait until after that.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/tile/warpgroup.cuh"
#include "ops/gemm/hopper/skinny/storage.cuh"
#include "ops/moe/portable/routing_weight.cuh"
#include "ops/route/warp_router.cuh"

namespace tilewright::cuda::skinny_gemm {

inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxExperts = 256;
inline constexpr int kMaxGroups = 32;

struct Choice {
  int expert;
  float weight;
};

/// The choices that `moe` is given. Those that name no expert are left out, and the others move up.
struct GivenChoices {
  Indices ids;  ///< Null if the layer routes its own tokens.
  Matrix weights;
  int top_k, experts;

  [[nodiscard]] TW_DEVICE bool exist() const { return ids.data != nullptr; }

  /// For a whole warp, with a lane for each choice: its expert, or -1.
  [[nodiscard]] TW_DEVICE int own_expert(int token) const {
    const std::int64_t id = lane_index() < top_k ? ids.at(token, lane_index()) : -1;
    return id >= 0 && id < experts ? static_cast<int>(id) : -1;
  }
  [[nodiscard]] TW_DEVICE int count(int token) const {
    return __popc(__ballot_sync(kAllLanes, own_expert(token) >= 0));
  }
};

/// The choices of a tile's token, in shared memory. b's loader finds them.
class TokenChoices {
 public:
  static constexpr bool kTakesGroups = false;
  static constexpr bool kMakesChoices = true;
  static constexpr int kSharedBytes = 2048;  ///< All that is static, and its padding.

  static TW_DEVICE void wait_for_choice(int threads) { ptx::named_sync(kBarrier, threads); }

 protected:
  struct Table {
    int experts[kMaxTopK];
    float weights[kMaxTopK];
  };

  static TW_DEVICE Table& table() {
    __shared__ Table table;
    return table;
  }
  static TW_DEVICE void announce(int threads) {
    __syncwarp();
    ptx::named_arrive(kBarrier, threads);
  }

 private:
  static constexpr int kBarrier = 2;
};

/// A GEMM of the batch for each choice: token * top_k + k.
class ExpertsUp : public TokenChoices {
 public:
  struct Arguments {
    GivenChoices given;
    RouteProblem route;
    Divisor group_size, top_k;
    Choice* saved;  ///< For the second launch.
    bool weighs;    ///< Otherwise that launch does.
  };

  TW_DEVICE ExpertsUp(const Arguments& arguments, const Tile& tile)
      : arguments_(arguments),
        tile_(tile),
        token_(tile.batch / arguments.top_k),
        k_(tile.batch % arguments.top_k) {}

  [[nodiscard]] TW_DEVICE bool admit(const Params& /*params*/, Tile& /*tile*/) const {
    if (!arguments_.given.exist()) return true;
    ptx::pdl_wait();
    return k_ < arguments_.given.count(token_);
  }

  TW_DEVICE void choose(int threads) const {
    ptx::pdl_wait();
    arguments_.given.exist() ? read_choices() : route();
    announce(threads);
    if (tile_.first_column == 0 && split_index() == 0 && lane_index() == 0) {
      arguments_.saved[tile_.batch] = {matrix_of_b(0), table().weights[k_]};
    }
  }

  [[nodiscard]] TW_DEVICE int matrix_of_a() const { return token_; }
  [[nodiscard]] TW_DEVICE int matrix_of_b(int /*segment*/) const { return table().experts[k_]; }
  static TW_DEVICE int guess_matrix_of_b(int /*segment*/) { return 0; }
  static TW_DEVICE float bias_weight(int /*segment*/) { return 1.0F; }
  static TW_DEVICE float input_weight(int /*segment*/) { return 1.0F; }
  [[nodiscard]] TW_DEVICE float output_weight() const {
    return arguments_.weighs ? table().weights[k_] : 1.0F;
  }

 private:
  TW_DEVICE void read_choices() const {
    const GivenChoices& given = arguments_.given;
    const float weight = weight_of(given.weights, token_, min(lane_index(), given.top_k - 1));
    const int expert = given.own_expert(token_);
    const int k = __popc(__ballot_sync(kAllLanes, expert >= 0) & ((1U << lane_index()) - 1));
    if (expert < 0) return;
    table().experts[k] = expert;
    table().weights[k] = weight;
  }

  TW_DEVICE void route() const {
    __shared__ routing::Key keys[kMaxExperts + kMaxGroups];
    const RouteProblem& route = arguments_.route;
    const routing::Choices choices{table().experts, table().weights, keys};
    route.experts <= kMaxExperts / 2 ? routing::WarpRouter<kMaxExperts / 64>::route(
                                           route, arguments_.group_size, token_, choices)
                                     : routing::WarpRouter<kMaxExperts / 32>::route(
                                           route, arguments_.group_size, token_, choices);
  }

  const Arguments& arguments_;
  const Tile& tile_;
  int token_, k_;
};

/// A GEMM of the batch for each token, with a segment for each of its choices.
class ExpertsDown : public TokenChoices {
 public:
  struct Arguments {
    GivenChoices given;
    const Choice* saved;
  };

  TW_DEVICE ExpertsDown(const Arguments& arguments, const Tile& tile)
      : arguments_(arguments),
        token_(tile.batch),
        saved_(arguments.saved + (token_ * arguments.given.top_k)),
        tile_(tile) {}

  /// The ids are final: the first launch waits for their writer before it lets this one start.
  [[nodiscard]] TW_DEVICE bool admit(const Params& params, Tile& tile) const {
    if (!arguments_.given.exist()) return true;
    ptx::invalidate_l1();
    tile.take_segments(params, arguments_.given.count(token_));
    return true;
  }

  TW_DEVICE void choose(int threads) const {
    const int k = lane_index();
    ptx::pdl_wait();
    if (k < tile_.segments) {  // Past L1, where the guesses may have left stale values.
      table().experts[k] = __ldcg(&saved_[k].expert);
      table().weights[k] = __ldcg(&saved_[k].weight);
    }
    announce(threads);
  }

  [[nodiscard]] TW_DEVICE int matrix_of_a() const { return token_; }
  static TW_DEVICE int matrix_of_b(int k) { return table().experts[k]; }
  /// The first launch saves its choices before it lets this one start.
  [[nodiscard]] TW_DEVICE int guess_matrix_of_b(int k) const {
    return clamp(saved_[k].expert, 0, arguments_.given.experts - 1);
  }
  static TW_DEVICE float bias_weight(int k) { return table().weights[k]; }
  [[nodiscard]] TW_DEVICE float input_weight(int k) const { return __ldcg(&saved_[k].weight); }
  static TW_DEVICE float output_weight() { return 1.0F; }

 private:
  const Arguments& arguments_;
  int token_;
  const Choice* saved_;
  const Tile& tile_;
};

}  // namespace tilewright::cuda::skinny_gemm
