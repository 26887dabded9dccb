// The consumers' last work: each token's results are summed, in the order of its choices. The
// workers that run out of tiles first do it, and the others make room for the next kernel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/moe/hopper/fused/experts.cuh"
#include "ops/moe/hopper/fused/progress.cuh"
#include "ops/moe/portable/span_sum.cuh"

namespace tilewright::cuda::fused_moe {

/// If all the results are still in L2, so are the hidden values. Some warps share them out.
TW_DEVICE void discard_hidden_values(const Params& params, int warp, int warps) {
  if (params.sum.first_cached_row > 0) return;
  const Matrix& hidden = params.products[kDown].a;
  const std::int64_t lines =
      Experts(params).all_rows() * hidden.row * size_of(hidden.dtype) / ptx::kLineBytes;
  TW_NO_UNROLL for (std::int64_t line = (32 * warp) + lane_index(); line < lines;
                    line += 32 * warps) {
    ptx::discard_line(static_cast<std::byte*>(hidden.data) + (line * ptx::kLineBytes));
  }
}

template <class Value>
TW_DEVICE void sum_results(const Params& params, int summer, int warp) {
  const CombineProblem& problem = params.sum.problem;
  const int spans = problem.tokens * params.sum.spans.value();
  const int warps = kConsumerWarps * params.sum.workers;
  const int first_span = (warp * params.sum.workers) + summer;
  if (summer >= params.sum.workers || first_span >= spans) return;
  wait_for(params.progress->runs_done, params.runs);

  // Each round fetches the next one's choices. The first has no span of its own: it runs while the
  // last tiles do, and so also brings this code into the instruction cache.
  LaneChoice next;
  TW_NO_UNROLL for (int span = first_span - warps; span < spans; span += warps) {
    if (span == first_span) {
      wait_for(params.progress->down_tiles_done, Experts(params).all_tiles(kDown));
    }
    const LaneChoice own = next;
    SpanSum<Value, /*Ragged=*/false> sum(
        problem, span < 0 ? problem.hidden : span % params.sum.spans * kSpanColumns);
    sum.add(own, problem.top_k, [&] {
      next = LaneChoice::load(problem, min(span + warps, spans - 1) / params.sum.spans, 0);
    });
    sum.store(max(span, 0) / params.sum.spans);
    sum.discard(own, problem.top_k, params.sum.first_cached_row);
  }
  discard_hidden_values(params, first_span, min(spans, warps));
}

}  // namespace tilewright::cuda::fused_moe
