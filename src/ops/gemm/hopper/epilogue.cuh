// The epilogue's arithmetic: activation(alpha * scales * acc + bias + beta * c), in the
// accumulators' registers. choose_epilogue() in plan.cpp says which passes a GEMM needs.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/load.cuh"
#include "cuda/tile/element.cuh"
#include "ops/gemm/activation.cuh"
#include "ops/gemm/hopper/storage.cuh"
#include "ops/gemm/hopper/warp_tile.cuh"

namespace tilewright::cuda::hopper_gemm {

template <Config C>
class Epilogue {
 public:
  TW_DEVICE Epilogue(const Params& params, WarpTile<C> warp_tile)
      : problem_(params.problem), params_(params), warp_tile_(warp_tile) {}

  /// Before the mainloop, so that per-tensor scales and c are in L2 by its end.
  TW_DEVICE void prefetch(const Tile& tile) const {
    if (params_.has_tensor_scale) {
      const OperandScale& scale = warp_tile_.warp % 2 == 0 ? problem_.a_scale : problem_.b_scale;
      if (is_for_epilogue(scale)) ptx::prefetch(scale.address(tile.batch, 0, 0));
    }
    const Matrix& c = problem_.c;
    if (c.data == nullptr) return;
    const int lane = ptx::fresh_lane_index();
    TW_NO_UNROLL for (int subtile = 0; subtile < C.subtiles; ++subtile) {
      // Two lanes to each line of c, which under swap-AB is a column of the tile.
      const int line = (kWarpRows * warp_tile_.warp) + (lane / 2);
      const int along = lane % 2 * kSubtile / 2;
      const bool swap_ab = params_.shape.swap_ab;
      const std::int64_t offset =
          c.offset(tile.batch, row_at(tile, subtile, swap_ab ? along : line),
                   column_at(tile, subtile, swap_ab ? line : along));
      ptx::prefetch(
          static_cast<const std::byte*>(c.data) +
          (offset * (c.dtype == DType::kFloat32 || (C.integer() && problem_.is_exact()) ? 4 : 2)));
    }
  }

  /// alpha and the scales, if the whole GEMM shares them.
  TW_DEVICE void apply_tensor_scale(const Tile& tile, Accumulators<C>& acc) const {
    const auto of = [&](const OperandScale& scale) {
      const int bytes = is_for_epilogue(scale) ? scale.bytes : 0;
      const float bits = ptx::load_bits_or(scale.address(tile.batch, 0, 0), bytes, 1.0F);
      return decode_scale(__float_as_uint(bits), bytes);
    };
    const float factor = problem_.alpha * of(problem_.b_scale) * of(problem_.a_scale);
    acc.for_each([&](float& value, int, int) { value *= factor; });
  }

  /// alpha, the scales and the bias, which are the same along a row or a column. They are all
  /// fetched before any is used, so the tile waits for memory once. `down` is along wgmma's M, and
  /// `across` along its N.
  TW_DEVICE void apply_broadcasts(const Tile tile, Accumulators<C>& acc) const {
    const OperandScale& down_scale = C.transposes() ? problem_.b_scale : problem_.a_scale;
    const OperandScale& across_scale = C.transposes() ? problem_.a_scale : problem_.b_scale;
    const bool bias_across = (C.transposes() ? problem_.bias.row : problem_.bias.column) != 0;
    const Broadcast down_factors = scales</*Across=*/false>(tile, down_scale);
    const Broadcast across_factors = scales</*Across=*/true>(tile, across_scale);
    const Broadcast bias =
        bias_across ? biases</*Across=*/true>(tile) : biases</*Across=*/false>(tile);

    const bool scales_across = is_for_epilogue(across_scale) && across_scale.mn != 0;
    if (scales_across) broadcast(across_factors, acc, [](float& x, float term) { x *= term; });
    const float common = problem_.alpha * (scales_across ? 1.0F : across_factors.of[0][0]);
    acc.for_each([&](float& value, int half, int i) {
      const int subtile = i / Subtile::kPerRow;
      value = fmaf(value, common * down_factors.of[subtile][half],
                   bias_across ? 0.0F : bias.of[subtile][half]);
    });
    if (bias_across) broadcast(bias, acc, [](float& x, float term) { x += term; });
    if (problem_.row_weights != nullptr) apply_row_weights(tile, acc);
  }

  /// The same for most fp8 models, in half the instructions: each thread loads its own pairs of b's
  /// scales, which lie side by side.
  TW_DEVICE void apply_line_scales(const Tile tile, Accumulators<C>& acc) const {
    const auto of = [&](const OperandScale& scale) {
      return static_cast<const float*>(scale.data) + (tile.batch * scale.batch);
    };
    const Broadcast of_rows = gather</*Across=*/false>(
        tile, [&](int row) { return of(problem_.a_scale)[row * problem_.a_scale.mn]; });
    const int first = first_column(params_, tile) + warp_tile_.column(0) +
                      fragment_column(ptx::fresh_lane_index(), 0);
    const auto* pairs = reinterpret_cast<const float2*>(of(problem_.b_scale) + first);
    const int left = problem_.columns - first;
    constexpr int kOwn = Subtile::kPerRow * (C.wide || C.small() ? C.subtiles : 2);
    float of_columns[kOwn];
    TW_UNROLL for (int i = 0; i < kOwn; i += 2) {
      const int column = fragment_column(0, i);
      const float2 pair = ptx::load_or(pairs + (column / 2), column < left, {});
      of_columns[i] = pair.x;
      of_columns[i + 1] = pair.y;
    }
    __syncwarp();  // So that the tile waits for memory once.
    acc.for_each([&](float& value, int half, int i) {
      value =
          value * of_columns[i % kOwn] * (problem_.alpha * of_rows.of[i / Subtile::kPerRow][half]);
    });
  }

  /// c and the activation. A loop cannot index registers, so the subtiles rotate, and each is
  /// worked on while it is at the front.
  TW_DEVICE void apply_elementwise(const Tile tile, Accumulators<C>& acc) const {
    constexpr int kOthers = (C.subtiles - 1) * kSubtileValues;
    TW_NO_UNROLL for (int subtile = 0; subtile < C.subtiles; ++subtile) {
      Subtile front;
      TW_UNROLL for (int i = 0; i < kSubtileValues; ++i) front.values[i] = acc.values[i];
      TW_UNROLL for (int i = 0; i < kOthers; ++i) acc.values[i] = acc.values[i + kSubtileValues];
      if (warp_tile_.row(subtile) < uniform(tile.rows)) {
        add_c(tile, subtile, front);
        if (!problem_.gated()) activate(problem_, front.values);
      }
      TW_UNROLL for (int i = 0; i < kSubtileValues; ++i) acc.values[kOthers + i] = front.values[i];
    }
  }

 private:
  using Subtile = Accumulator<kSubtile>;

  /// A vector that is broadcast over the tile, as two values for each subtile. Down wgmma's M, they
  /// are those of the thread's own two rows. Across its N, the warp's lanes hold the 64 between
  /// them.
  struct Broadcast {
    float of[C.subtiles][2];
  };

  // The GEMM's row or column for a place in a subtile. Places past an edge repeat the last one.
  [[nodiscard]] TW_DEVICE int row_at(const Tile& tile, int subtile, int place) const {
    return tile.row + min(warp_tile_.row(subtile) + place, tile.rows - 1);
  }
  [[nodiscard]] TW_DEVICE int column_at(const Tile& tile, int subtile, int place) const {
    if (C.wide && problem_.gated()) {
      const int along = (first_column(params_, tile) / 2) + (subtile % 2 * kSubtile) + place;
      return min(along + (subtile / 2 * problem_.out_columns()), problem_.columns - 1);
    }
    const int first = first_column(params_, tile) + warp_tile_.column(subtile);
    const int shift = params_.sources[kB].mn_shift;
    if (C.transposes() && params_.gate_store) place = without_gate_runs(place);
    const int ups = shift * (place / (kSubtile / 2)) * ((problem_.columns - kSubtile) / 2);
    return min((first >> shift) + place + ups, problem_.columns - 1);
  }

  /// Fills a Broadcast from load(row or column).
  template <bool Across, class Load>
  [[nodiscard]] TW_DEVICE Broadcast gather(const Tile& tile, Load load) const {
    const int lane = ptx::fresh_lane_index();
    Broadcast vector;
    TW_UNROLL for (int subtile = 0; subtile < C.subtiles; ++subtile) {
      TW_UNROLL for (int i = 0; i < 2; ++i) {
        const int place =
            Across ? (32 * i) + lane : (kWarpRows * warp_tile_.warp) + fragment_row(lane, i);
        vector.of[subtile][i] = load(Across == C.transposes() ? row_at(tile, subtile, place)
                                                              : column_at(tile, subtile, place));
      }
    }
    return vector;
  }

  template <bool Across>
  [[nodiscard]] TW_DEVICE Broadcast scales(const Tile& tile, const OperandScale& scale) const {
    if (!is_for_epilogue(scale)) return gather<Across>(tile, [](int) { return 1.0F; });
    Broadcast vector = gather<Across>(tile, [&](int mn) {
      return ptx::load_bits_or(scale.address(tile.batch, mn, 0), scale.bytes, 0.0F);
    });
    if (params_.has_narrow_scales) [[unlikely]] {
      TW_UNROLL for (int i = 0; i < 2 * C.subtiles; ++i) {
        float& value = vector.of[i / 2][i % 2];
        value = decode_scale(__float_as_uint(value), scale.bytes);
      }
    }
    return vector;
  }

  TW_DEVICE void apply_row_weights(const Tile& tile, Accumulators<C>& acc) const {
    const Broadcast weights =
        gather</*Across=*/C.transposes()>(tile, [&](int row) { return problem_.row_weights[row]; });
    if constexpr (C.transposes()) {
      broadcast(weights, acc, [](float& x, float weight) { x *= weight; });
    } else {
      acc.for_each([&](float& x, int half, int i) { x *= weights.of[i / Subtile::kPerRow][half]; });
    }
  }

  template <bool Across>
  [[nodiscard]] TW_DEVICE Broadcast biases(const Tile& tile) const {
    const Matrix& bias = problem_.bias;
    Broadcast vector{};
    with_elements(bias, [&](const auto* data) {
      // One of the two strides is 0.
      vector = gather<Across>(tile, [&](int mn) {
        return static_cast<float>(
            data[(tile.batch * bias.batch) + (mn * (bias.row + bias.column))]);
      });
    });
    return vector;
  }

  /// Calls combine(value, term) on each accumulator, with its term from the lane that holds that.
  template <class Combine>
  static TW_DEVICE void broadcast(const Broadcast& across, Accumulators<C>& acc, Combine combine) {
    const int lane = ptx::fresh_lane_index();
    TW_UNROLL for (int i = 0; i < acc.kPerRow; ++i) {
      const float held = across.of[i / Subtile::kPerRow][i / 8 % 2];
      const float term = __shfl_sync(kAllLanes, held, fragment_column(lane, i % 8));
      TW_UNROLL for (int half = 0; half < 2; ++half) combine(acc.at(half, i), term);
    }
  }

  TW_DEVICE void add_c(const Tile& tile, int subtile, Subtile& values) const {
    const int lane = ptx::fresh_lane_index();
    with_elements(problem_.c, [&](const auto* data) {
      values.for_each([&](float& value, int half, int i) {
        const int down = (kWarpRows * warp_tile_.warp) + fragment_row(lane, half);
        const int across = fragment_column(lane, i);
        const std::int64_t offset =
            problem_.c.offset(tile.batch, row_at(tile, subtile, C.transposes() ? across : down),
                              column_at(tile, subtile, C.transposes() ? down : across));
        value = fmaf(problem_.beta, static_cast<float>(data[offset]), value);
      });
    });
  }

  /// Chooses the type once, so that all of a term's loads are in flight together.
  template <class Use>
  static TW_DEVICE void with_elements(const Matrix& term, Use use) {
    if (term.data == nullptr) return;
    if (term.dtype == DType::kFloat32) {
      use(static_cast<const float*>(term.data));
    } else if (term.dtype == DType::kFloat16) {
      use(static_cast<const Half*>(term.data));
    } else {
      use(static_cast<const BFloat16*>(term.data));
    }
  }

  const GemmProblem& problem_;
  const Params& params_;
  WarpTile<C> warp_tile_;
};

}  // namespace tilewright::cuda::hopper_gemm
