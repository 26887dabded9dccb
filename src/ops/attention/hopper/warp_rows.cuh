// What a consumer warp does to its 16 rows around the GEMMs and the softmax: masks, sinks, the LSE.
#pragma once

#include "cuda/ptx/matrix.cuh"
#include "ops/attention/hopper/config.h"
#include "ops/attention/hopper/params.h"
#include "ops/attention/logits.cuh"
#include "ops/attention/softmax.cuh"
#include "ops/attention/tree_mask.cuh"

namespace tilewright::cuda::hopper {

/// Made afresh wherever it is needed: the tile stays in shared memory, which spares registers.
template <Config C>
struct WarpRows {
  const Params& params;
  const Tile& tile;
  int first_row;
  Shaping shaping = C.shapes_logits ? tile.shaping : Shaping::kNone;
  /// What the softmax multiplies a score by, before exp2.
  float exponent_scale = !C.shapes_logits              ? params.scale_log2
                         : shaping == Shaping::kNone   ? ptx::kLog2E * tile.scale
                         : shaping == Shaping::kCapped ? ptx::kLog2E * params.problem.softcap
                                                       : ptx::kLog2E;

  [[nodiscard]] TW_DEVICE int row(int half) const {
    return first_row + fragment_row(ptx::fresh_lane_index(), half);
  }
  [[nodiscard]] TW_DEVICE bool exists(int half) const {
    return row(half) < params.tiling.rows_of(tile.request);
  }
  [[nodiscard]] TW_DEVICE int head(int half) const {
    return tile.first_head + (row(half) % params.tiling.pack);
  }

  [[nodiscard]] TW_DEVICE QueryRow query_row(int half) const {
    const int query = params.tiling.query_of(tile.request, row(half));
    return {.request = tile.request_index,
            .head = head(half),
            .query = query,
            .position = tile.request.position(query)};
  }

  /// The offset in Q, the output or the LSE of one of the thread's two rows, which must exist.
  [[nodiscard]] TW_DEVICE std::int64_t offset_in(const Strided& tensor, int half) const {
    return tensor.offset(tile.request_index, head(half),
                         tile.request.q_start + (row(half) / params.tiling.pack));
  }

  /// Shapes and masks a KV block's scores for the softmax. All rows see the keys in `unmasked`.
  template <int Keys>
  TW_DEVICE void to_logits(Accumulator<Keys>& scores, int first_key, Range unmasked) const {
    const AttentionProblem& problem = params.problem;
    if (shaping == Shaping::kCapped) {
      const float scale = tile.scale;
      scores.for_each([&](float& score, int, int) { score = ptx::tanh(score * scale); });
    } else if (shaping == Shaping::kLogits) {
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        shape_logits(scores, half, problem, query_row(half), first_key, tile.scale,
                     /*reads_mask=*/false);
      }
    }
    if (C.masks != Masks::kNone && tile.masking == Masking::kValues) {
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        C.masks == Masks::kBool ? apply_bool_mask(scores, half, problem, query_row(half), first_key)
                                : apply_mask(scores, half, problem, query_row(half), first_key);
      }
    } else if (C.sums_up_masks() && tile.masking == Masking::kRows) {
      hide_outside_mask_rows(scores, first_key);
    }
    if (C.shapes_logits && C.transport != Transport::kTma &&
        meets_tree_mask(problem, tile.request, first_key + Keys)) [[unlikely]] {
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        apply_tree_mask(scores, half, problem, tile.request, query_row(half).query, first_key);
      }
    }
    if (first_key < unmasked.begin || first_key + Keys > unmasked.end) {
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        hide_outside(scores, half, first_key, params.tiling.keys_of(tile, row(half)));
      }
    }
  }

  template <int Keys>
  TW_DEVICE void hide_outside_mask_rows(Accumulator<Keys>& scores, int first_key) const {
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      const int query = params.tiling.query_of(tile.request, row(half));
      const Range seen = params.mask_rows.at(tile.request_index, head(half), query).keys();
      if (__any_sync(kAllLanes, first_key < seen.begin || first_key + Keys > seen.end)) {
        hide_outside(scores, half, first_key, seen);
      }
    }
  }

  /// Writes the rows' LSE or, in a KV split, their denominators. Returns the factors that normalise
  /// their output.
  template <class Softmax>
  [[nodiscard]] TW_DEVICE Rescaling close(const Softmax& softmax) const {
    const AttentionProblem& problem = params.problem;
    const float stored_scale = C.transport == Transport::kTma ? 1.0F : tile.output_scale;
    Denominator denominators[2] = {softmax.denominator(0, exponent_scale),
                                   softmax.denominator(1, exponent_scale)};
    if (isnan(stored_scale)) denominators[0].sum = denominators[1].sum = NAN;
    RowTotal totals[2] = {RowTotal::of(denominators[0]), RowTotal::of(denominators[1])};
    const bool writes = lane_index() % 4 == 0;

    if (C.transport != Transport::kTma && tile.partial_row >= 0) {
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        if (writes && exists(half)) {
          params.partials.denominators[tile.partial_row + row(half)] = denominators[half];
        }
      }
    } else if (problem.sinks.data != nullptr || problem.lse.data != nullptr) {
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        if (problem.sinks.data != nullptr) {
          totals[half].add_sink(load_float(problem.sinks, problem.sinks.offset(0, head(half))));
        }
        if (problem.lse.data != nullptr && writes && exists(half)) {
          static_cast<float*>(problem.lse.data)[offset_in(problem.lse, half)] = totals[half].lse;
        }
      }
    }

    return {.factor = {totals[0].factor * stored_scale, totals[1].factor * stored_scale}};
  }
};

}  // namespace tilewright::cuda::hopper
