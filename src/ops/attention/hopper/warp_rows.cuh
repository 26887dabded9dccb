// What a consumer warp does to its 16 rows around the GEMMs and the softmax: masks, sinks, the LSE.
#pragma once

#include "cuda/ptx/matrix.cuh"
#include "cuda/tile/warpgroup.cuh"
#include "ops/attention/hopper/config.h"
#include "ops/attention/hopper/params.h"
#include "ops/attention/hopper/storage.cuh"
#include "ops/attention/logits.cuh"
#include "ops/attention/softmax.cuh"
#include "ops/attention/tree_mask.cuh"

namespace tilewright::cuda::hopper {

/// What every step needs to know of a tile's logits. In decode one warp's latency sets the pace, so
/// a consumer keeps this in uniform registers, and the rest of the tile in shared memory.
struct LogitRule {
  float exponent_scale;  ///< What the softmax multiplies a score by, before exp2.
  /// kNone or kCapped if the scores need no more than that, away from the band's edges.
  Shaping shaping = Shaping::kNone;

  template <Config C>
  static TW_DEVICE LogitRule of(const Params& params, const Tile& tile) {
    if constexpr (!C.shapes_logits) return {.exponent_scale = params.scale_log2};
    const Shaping needs = tile.masking == Masking::kNone ? tile.shaping : Shaping::kLogits;
    const float factor = tile.shaping == Shaping::kNone     ? tile.scale
                         : tile.shaping == Shaping::kCapped ? params.problem.softcap
                                                            : 1.0F;
    return {.exponent_scale = __int_as_float(uniform(__float_as_int(ptx::kLog2E * factor))),
            .shaping = static_cast<Shaping>(uniform(static_cast<int>(needs)))};
  }
};

template <int Keys>
TW_DEVICE void take_tanh(Accumulator<Keys>& scores, float scale) {
  scores.for_each([&](float& score, int, int) { score = ptx::tanh(score * scale); });
}

/// Made afresh wherever it is needed, which spares registers.
template <Config C>
struct WarpRows {
  const Params& params;
  const Tile& tile;
  int first_row;
  LogitRule rule = LogitRule::of<C>(params, tile);
  float exponent_scale = C.shapes_logits ? rule.exponent_scale : params.scale_log2;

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

  /// Whether cap() is all that a KV block needs of to_logits().
  [[nodiscard]] TW_DEVICE bool at_most_caps(int first_key, Range unmasked) const {
    return rule.shaping != Shaping::kLogits && first_key >= unmasked.begin &&
           first_key + C.keys <= unmasked.end;
  }

  template <int Keys>
  TW_DEVICE void cap(Accumulator<Keys>& scores) const {
    if (rule.shaping == Shaping::kCapped) take_tanh(scores, tile.scale);
  }

  /// Shapes and masks a KV block's scores for the softmax. All rows see the keys in `unmasked`.
  template <int Keys>
  TW_DEVICE void to_logits(Accumulator<Keys>& scores, int first_key, Range unmasked) const {
    if (C.shapes_logits && rule.shaping != Shaping::kNone) shape(scores, first_key);
    if (first_key < unmasked.begin || first_key + Keys > unmasked.end) {
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        if constexpr (C.shapes_logits && C.reads_pages()) {
          apply_tree_mask(scores, half, params.problem, tile.request, query_row(half).query,
                          first_key);
        }
        hide_outside(scores, half, first_key, params.tiling.keys_of(tile, row(half)));
      }
    }
  }

  template <int Keys>
  TW_DEVICE void shape(Accumulator<Keys>& scores, int first_key) const {
    const AttentionProblem& problem = params.problem;
    const float scale = tile.scale;
    const Masking masking = C.masks == Masks::kNone ? Masking::kNone : tile.masking;
    if (tile.shaping == Shaping::kCapped) {
      take_tanh(scores, scale);
    } else if (tile.shaping == Shaping::kLogits) [[unlikely]] {
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        shape_logits(scores, half, problem, query_row(half), first_key, scale,
                     /*reads_mask=*/false);
      }
    }
    if (masking == Masking::kValues) [[unlikely]] {
      if (C.sums_up_masks() && !MappedTile::map_of(tile).touches(first_key)) return;
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        C.masks == Masks::kBool ? apply_bool_mask(scores, half, problem, query_row(half), first_key)
                                : apply_mask(scores, half, problem, query_row(half), first_key);
      }
    } else if (C.sums_up_masks() && masking == Masking::kRows) {
      hide_outside_mask_rows(scores, first_key);
    }
  }

  template <int Keys>
  TW_DEVICE void hide_outside_mask_rows(Accumulator<Keys>& scores, int first_key) const {
    const Range common = static_cast<const MappedTile&>(tile).seen_by_all;
    if (first_key >= common.begin && first_key + Keys <= common.end) return;
    const schedule::MaskRows& rows = params.mask_rows;
    TW_UNROLL for (int half = 0; half < 2; ++half) {
      const int query = params.tiling.query_of(tile.request, row(half));
      const Range seen = rows.data[rows.index(tile.request_index, head(half), query)].keys();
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
