// An expert layer for a few tokens, as two Policies of the skinny GEMM. Tokens seldom share an
// expert then, so nothing is sorted or gathered:
//
//     up     hidden[choice] = weight[choice] * gate(norm(x[token]) w_gate_up[expert[choice]])
//     down   out[token] = residual[token] + the sum of hidden[choice] w_down[expert[choice]]
//
// Every CTA of the first routes the tokens for itself, which is quicker than to wait for one that
// does. In the second, a token's choices are segments of one long K, so the sum is the GEMM's own.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/tile/warpgroup.cuh"
#include "ops/gemm/hopper/skinny/storage.cuh"
#include "ops/route/warp_router.cuh"

namespace tilewright::cuda::skinny_gemm {

inline constexpr int kMaxChoices = kConsumerThreads;
inline constexpr int kMaxExperts = 256;
inline constexpr int kMaxGroups = 32;

/// By choice: token * top_k + k.
struct ChoiceTable {
  int experts[kMaxChoices];
  float weights[kMaxChoices];
};

/// A CTA's copy of the table, which the consumer fills and b's loader waits for.
class SharedChoices {
 public:
  static TW_DEVICE void wait_until_prepared() { sync(); }

 protected:
  static TW_DEVICE ChoiceTable& table() {
    __shared__ ChoiceTable table;
    return table;
  }
  static TW_DEVICE void sync() { ptx::named_sync(2, kConsumerThreads + 32); }
};

/// A GEMM of the batch for each choice.
class ExpertsUp : public SharedChoices {
 public:
  struct Arguments {
    RouteProblem route;
    Divisor group_size, top_k;
    ChoiceTable* saved;  ///< For the second launch.
  };
  using Scratch = routing::Key[kConsumerThreads / 32][kMaxExperts + kMaxGroups];
  static constexpr int kSharedBytes = sizeof(ChoiceTable) + sizeof(Scratch);

  explicit TW_DEVICE ExpertsUp(const Arguments& arguments) : arguments_(arguments) {}

  TW_DEVICE void prepare() const {
    __shared__ Scratch scratch;
    const RouteProblem& route = arguments_.route;
    const int warp = uniform(static_cast<int>(threadIdx.x / 32));
    TW_NO_UNROLL for (int token = warp; token < route.tokens; token += kConsumerThreads / 32) {
      const int first = token * route.top_k;
      routing::WarpRouter<kMaxExperts / 32>::route(
          route, arguments_.group_size, token,
          {table().experts + first, table().weights + first, scratch[warp]});
    }
    sync();
    const auto choice = static_cast<int>(threadIdx.x);
    if (worker_index() > 0 || split_index() > 0 || choice >= route.tokens * route.top_k) return;
    arguments_.saved->experts[choice] = table().experts[choice];
    arguments_.saved->weights[choice] = table().weights[choice];
  }

  [[nodiscard]] TW_DEVICE int matrix_of_a(int choice) const { return choice / arguments_.top_k; }
  static TW_DEVICE int matrix_of_b(int choice, int /*segment*/) { return table().experts[choice]; }
  static TW_DEVICE int guess_matrix_of_b(int /*choice*/, int /*segment*/) { return 0; }
  static TW_DEVICE float bias_weight(int /*choice*/, int /*segment*/) { return 1.0F; }
  static TW_DEVICE float output_weight(int choice) { return table().weights[choice]; }

 private:
  const Arguments& arguments_;
};

/// A GEMM of the batch for each token, with a segment for each of its choices.
class ExpertsDown : public SharedChoices {
 public:
  struct Arguments {
    const ChoiceTable* saved;
    int tokens, top_k, experts;
  };
  static constexpr int kSharedBytes = sizeof(ChoiceTable);

  explicit TW_DEVICE ExpertsDown(const Arguments& arguments) : arguments_(arguments) {}

  TW_DEVICE void prepare() const {
    const auto choice = static_cast<int>(threadIdx.x);
    if (choice < arguments_.tokens * arguments_.top_k) {
      table().experts[choice] = __ldcg(arguments_.saved->experts + choice);
      table().weights[choice] = __ldcg(arguments_.saved->weights + choice);
    }
    sync();
  }

  static TW_DEVICE int matrix_of_a(int token) { return token; }
  [[nodiscard]] TW_DEVICE int matrix_of_b(int token, int k) const {
    return table().experts[choice_of(token, k)];
  }
  /// The first launch saved its choices long before it let this one start.
  [[nodiscard]] TW_DEVICE int guess_matrix_of_b(int token, int k) const {
    return clamp(arguments_.saved->experts[choice_of(token, k)], 0, arguments_.experts - 1);
  }
  [[nodiscard]] TW_DEVICE float bias_weight(int token, int k) const {
    return table().weights[choice_of(token, k)];
  }
  static TW_DEVICE float output_weight(int /*token*/) { return 1.0F; }

 private:
  [[nodiscard]] TW_DEVICE int choice_of(int token, int k) const {
    return (token * arguments_.top_k) + k;
  }

  const Arguments& arguments_;
};

}  // namespace tilewright::cuda::skinny_gemm
