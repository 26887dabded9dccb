// The consumers' work while the first weights come. They draw runs of tokens, give the choices of
// each their rows, and under fp8 round its tokens. Only indices are sorted: no token is copied.
#pragma once

#include "ops/moe/hopper/fused/experts.cuh"
#include "ops/moe/hopper/fused/progress.cuh"
#include "ops/moe/hopper/fused/rounding.cuh"

namespace tilewright::cuda::fused_moe {

template <class C>
class Sorter {
 public:
  TW_DEVICE Sorter(const Params& params, int warp)
      : params_(params), problem_(params.sort.problem), experts_(params), warp_(warp) {}

  TW_DEVICE void run() const {
    experts_.count({.end = params_.sort.choices});
    ptx::named_arrive(kCounted, kConsumerThreads + 32);
    ptx::named_sync(kOpened, kConsumerThreads + 32);

    int passed = 0;  // The choices that the cursors have moved past.
    for (int run = draw(); run < params_.runs;) {
      const Range tokens{.begin = run * params_.run_tokens,
                         .end = min((run + 1) * params_.run_tokens, problem_.tokens)};
      const Range choices{.begin = tokens.begin * problem_.top_k,
                          .end = tokens.end * problem_.top_k};
      if constexpr (C::kFloat8) round(tokens);
      experts_.count({.begin = passed, .end = choices.begin});
      place(choices);
      passed = choices.end;
      sync_consumers();
      if (threadIdx.x == 0) report(params_.progress->runs_done);
      run = draw();
    }
  }

 private:
  [[nodiscard]] TW_DEVICE int draw() const {
    if (threadIdx.x == 32) barriers().run = atomicAdd(&params_.progress->runs_taken, 1);
    sync_consumers();
    return uniform(barriers().run);
  }

  /// A thread takes each choice. Warps move the cursors in turn, so that the sort is stable.
  TW_DEVICE void place(Range choices) const {
    TW_NO_UNROLL for (int first = choices.begin; first < choices.end; first += kConsumerThreads) {
      const int choice = first + static_cast<int>(threadIdx.x);
      const int expert = params_.sort.expert_of(choice);
      const bool has_row = choice < choices.end && expert < problem_.experts;
      const unsigned alike = __match_any_sync(kAllLanes, has_row ? expert : -1);
      const int rank = __popc(alike & ((1U << lane_index()) - 1));
      int row = 0;
      TW_NO_UNROLL for (int turn = 0; turn < min(ceil_div(choices.end - first, 32), kConsumerWarps);
                        ++turn) {
        sync_consumers();
        if (turn == warp_ && has_row && rank == 0) {
          row = atomicAdd(&experts_.cursor(expert), __popc(alike));
        }
      }
      row = __shfl_sync(kAllLanes, row, __ffs(static_cast<int>(alike)) - 1) + rank;
      if (has_row) params_.sort.place(choice, row);
      if (!has_row && choice < choices.end) problem_.row_of_choice[choice] = -1;
    }
  }

  /// Half a warp takes each scale block. Its scale lies in its token's row, as its codes do.
  TW_DEVICE void round(Range tokens) const {
    using Values = Chunk<typename C::Value>;
    constexpr int kBatch = 8;  // Tokens in flight.
    TW_NO_UNROLL for (int start = 0; start < problem_.hidden;
                      start += kConsumerThreads * kChunkSize) {
      const int column = start + (static_cast<int>(threadIdx.x) * kChunkSize);
      const int count = problem_.hidden - column;
      TW_NO_UNROLL for (int first = tokens.begin; first < tokens.end; first += kBatch) {
        Values chunks[kBatch] = {};
        TW_UNROLL for (int i = 0; i < kBatch; ++i) {
          if (count <= 0 || first + i >= tokens.end) continue;
          chunks[i] = chunk_at<typename C::Value>(problem_.x, first + i, column);
        }
        // A loop cannot index registers, so the chunks move up.
        TW_NO_UNROLL for (int token = first; token < min(first + kBatch, tokens.end); token += 2) {
          TW_UNROLL for (int i = 0; i < 2; ++i) {
            store_rounded(chunks[i], problem_.rows, problem_.scales, token + i, column,
                          problem_.hidden, count > 0 && token + i < tokens.end);
          }
          TW_UNROLL for (int i = 2; i < kBatch; ++i) chunks[i - 2] = chunks[i];
        }
      }
    }
  }

  const Params& params_;
  const GatherProblem& problem_;
  Experts experts_;
  int warp_;
};

}  // namespace tilewright::cuda::fused_moe
