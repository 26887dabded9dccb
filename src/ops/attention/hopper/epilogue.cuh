// The epilogue stores a warp's finished rows: by TMA if they make up a box, and otherwise straight
// from its registers. Split rows end in schedule/combine.cu, which must do whatever is added here.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "cuda/tile/float8.cuh"
#include "ops/attention/hopper/storage.cuh"
#include "ops/attention/hopper/tma_loader.cuh"
#include "ops/attention/hopper/warp_rows.cuh"

namespace tilewright::cuda::hopper {

template <Config C, class Element>
class Epilogue {
 public:
  static TW_DEVICE void store(const WarpRows<C>& rows, Accumulator<C.value_dim>& output,
                              const Rescaling& normaliser, Storage<C>& storage, int consumer,
                              int warp) {
    if constexpr (C.staged_columns > 0) {
      if (is_box(rows)) return store_boxes(rows, output, normaliser, storage.out[consumer][warp]);
    }
    store_columns(rows, output, normaliser, 0);
  }

  /// Stores from registers: to the output or, in a KV split, to the partial results.
  template <int Columns>
  static TW_DEVICE void store_columns(const WarpRows<C>& rows, Accumulator<Columns>& output,
                                      const Rescaling& normaliser, int first_column) {
    const AttentionProblem& problem = rows.params.problem;
    if (rows.first_row >= rows.params.tiling.rows_of(rows.tile.request)) return;
    normaliser.apply(output);
    const int column = first_column + fragment_column(lane_index(), 0);

    TW_UNROLL for (int half = 0; half < 2; ++half) {
      const int width = rows.exists(half) ? problem.value_dim - first_column : 0;
      const auto store_pairs = [&](auto* to, auto convert) {
        TW_UNROLL for (int i = 0; i < Columns / 4; i += 2) {
          if (4 * i < width) to[2 * i] = convert(output.at(half, i), output.at(half, i + 1));
        }
      };
      if (rows.tile.partial_row >= 0) {
        const std::int64_t row = rows.tile.partial_row + rows.row(half);
        float* to = rows.params.partials.values + (row * problem.value_dim) + column;
        store_pairs(reinterpret_cast<float2*>(to), [](float a, float b) { return float2{a, b}; });
      } else if (C.shapes_logits && size_of(problem.out.dtype) == 1) {
        auto* to = static_cast<std::uint8_t*>(problem.out.data) + rows.offset_in(problem.out, half);
        store_pairs(reinterpret_cast<std::uint16_t*>(to + column),
                    [&](float a, float b) { return pack_float8(a, b, problem.out.dtype); });
      } else {
        auto* to = static_cast<Element*>(problem.out.data) + rows.offset_in(problem.out, half);
        store_rounded(to + first_column, output, half, width);
      }
    }
  }

  /// Shared memory must outlive the stores that read it.
  static TW_DEVICE void finish() {
    if (C.staged_columns > 0 && lane_index() == 0) ptx::tma_wait_for_sources();
  }

 private:
  static TW_DEVICE bool is_box(const WarpRows<C>& rows) {
    if constexpr (C.transport == Transport::kTma) return true;
    const bool all_exist = rows.first_row + 16 <= rows.params.tiling.rows_of(rows.tile.request);
    return uniform(rows.params.boxed_output && all_exist && rows.tile.partial_row < 0);
  }

  /// Each warp stages and stores its own 16 rows, so the warpgroup needs no barrier.
  static TW_DEVICE void store_boxes(const WarpRows<C>& rows, const Accumulator<C.value_dim>& output,
                                    const Rescaling& normaliser,
                                    typename Storage<C>::OutputTile& stage) {
    const Params& params = rows.params;
    const Tile& tile = rows.tile;
    const int first_row = rows.first_row;
    constexpr int kStageColumns = Storage<C>::OutputTile::kPanels * kPanelColumns;
    const Origin origin = Origin::of_queries(params.problem, tile);
    const int query = origin.row + (first_row / params.tiling.pack);
    const int head = tile.first_head + (first_row % params.tiling.pack);
    const std::uint32_t fragment = stage.fragment_address(0);

    TW_UNROLL for (int first = 0; first < C.value_dim; first += kStageColumns) {
      const int end = min(first + kStageColumns, C.value_dim);
      if (lane_index() == 0) ptx::tma_wait_for_sources();
      __syncwarp();
      TW_UNROLL for (int column = first; column < end; column += 16) {
        FragmentA<16> rounded;
        TW_UNROLL for (int pair = 0; pair < 4; ++pair) {
          const int half = pair % 2;
          const int i = (column / 4) + (pair / 2 * 2);
          const float factor = normaliser.factor[half];
          rounded.pairs[pair] =
              pack<Element>(output.at(half, i) * factor, output.at(half, i + 1) * factor);
        }
        ptx::store_matrices(stage.shifted(fragment, column - first), rounded.pairs);
      }
      ptx::fence_async_proxy();
      __syncwarp();
      if (lane_index() == 0) {
        TW_UNROLL for (int column = first; column < end; column += kPanelColumns) {
          ptx::tma_store(params.out, {column, head, query, origin.request, origin.wrap},
                         stage.address() + stage.offset(0, column - first),
                         ptx::CachePolicy::kEvictFirst);
        }
        ptx::tma_commit_stores();
      }
    }
  }

  /// Neighbouring lanes trade a pair, so that each store fills a 32-byte sector of its row.
  template <int Columns>
  static TW_DEVICE void store_rounded(Element* row, const Accumulator<Columns>& output, int half,
                                      int width) {
    const bool odd = lane_index() % 2 == 1;
    const int column = (lane_index() % 2 * 8) + (lane_index() % 4 / 2 * 4);
    TW_UNROLL for (int i = 0; i < Columns / 4; i += 4) {
      const std::uint32_t left = pack<Element>(output.at(half, i), output.at(half, i + 1));
      const std::uint32_t right = pack<Element>(output.at(half, i + 2), output.at(half, i + 3));
      const std::uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
      if ((4 * i) + column < width) {
        *reinterpret_cast<uint2*>(row + (4 * i) + column) =
            odd ? uint2{traded, right} : uint2{left, traded};
      }
    }
  }
};

}  // namespace tilewright::cuda::hopper
