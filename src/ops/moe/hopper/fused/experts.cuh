// Where each expert's rows and tiles start. Every CTA counts all the choices for itself, which is
// quicker than to wait for one that does. So weights are on their way before anything is sorted.
#pragma once

#include <utility>

#include "ops/moe/hopper/fused/storage.cuh"

namespace tilewright::cuda::fused_moe {

class Experts {
 public:
  explicit TW_DEVICE Experts(const Params& params) : params_(params) {}

  /// At first, how many choices an expert has. After add_up(), the row of its next one.
  [[nodiscard]] TW_DEVICE int& cursor(int expert) const { return table(0)[expert]; }

  [[nodiscard]] TW_DEVICE int rows(int expert) const {
    return first_rows()[expert + 1] - first_rows()[expert];
  }
  [[nodiscard]] TW_DEVICE int all_rows() const { return first_rows()[params_.experts()]; }
  [[nodiscard]] TW_DEVICE int all_tiles(Product product) const {
    return first_row_tiles()[params_.experts()] * params_.tilings[product].column_tiles;
  }

  /// For all the consumers.
  TW_DEVICE void clear() const {
    TW_NO_UNROLL for (int first = 0; first < params_.experts(); first += kConsumerThreads) {
      const int expert = first + static_cast<int>(threadIdx.x);
      if (expert < params_.experts()) cursor(expert) = 0;
    }
  }

  /// For all the consumers. Moves the cursors past some choices.
  TW_DEVICE void count(Range choices) const {
    choices.size() <= 2 * kConsumerThreads ? count<2>(choices) : count<16>(choices);
  }

  /// For a whole warp, once all is counted. Each lane takes a few neighbouring experts.
  TW_DEVICE void add_up() const {
    const int share = ceil_div(params_.experts(), 32);
    const int begin = lane_index() * share;
    const int end = min(begin + share, params_.experts());
    int rows = 0;
    int row_tiles = 0;
    const auto pass = [&](int count) {
      rows += count;
      row_tiles += params_.tilings[kUp].row_tiles(count);
    };
    TW_NO_UNROLL for (int expert = begin; expert < end; ++expert) pass(cursor(expert));
    rows = sum_of_lanes_below(rows);
    row_tiles = sum_of_lanes_below(row_tiles);
    if (begin == 0) first_rows()[0] = first_row_tiles()[0] = 0;
    TW_NO_UNROLL for (int expert = begin; expert < end; ++expert) {
      pass(std::exchange(cursor(expert), rows));
      first_rows()[expert + 1] = rows;
      first_row_tiles()[expert + 1] = row_tiles;
    }
    __syncwarp();
  }

  /// All the up tiles are numbered first, expert by expert, and then the down tiles.
  [[nodiscard]] TW_DEVICE Tile find(int number) const {
    const Product product = number < all_tiles(kUp) ? kUp : kDown;
    if (product == kDown) number -= all_tiles(kUp);
    if (number >= all_tiles(product)) return {.column = number - all_tiles(product)};
    const gemm_schedule::Tiling& tiling = params_.tilings[product];
    const auto before = [&](int expert) { return first_row_tiles()[expert] * tiling.column_tiles; };
    int expert = 0;
    TW_NO_UNROLL for (int past = params_.experts(); past - expert > 1;) {
      const int middle = (expert + past) / 2;
      const bool is_later = before(middle) <= number;
      expert = is_later ? middle : expert;
      past = is_later ? past : middle;
    }
    const gemm_schedule::Tile tile =
        tiling.tile(expert, first_rows()[expert], rows(expert), number - before(expert));
    return {product, expert, tile.row, tile.rows, tile.column};
  }

 private:
  /// Each thread has `Batch` loads in flight.
  template <int Batch>
  TW_DEVICE void count(Range choices) const {
    TW_NO_UNROLL for (int first = choices.begin; first < choices.end;
                      first += Batch * kConsumerThreads) {
      const int own = first + static_cast<int>(threadIdx.x);
      int experts[Batch];
      params_.sort.experts_of(own, kConsumerThreads, experts);
      TW_UNROLL for (int i = 0; i < Batch; ++i) {
        const int one = own + (i * kConsumerThreads) < choices.end ? 1 : 0;
        if (experts[i] < params_.experts()) atomicAdd(&cursor(experts[i]), one);
      }
    }
  }

  [[nodiscard]] TW_DEVICE int* table(int nth) const {
    return reinterpret_cast<int*>(shared_memory() + params_.shared.table(nth));
  }
  [[nodiscard]] TW_DEVICE int* first_rows() const { return table(1); }
  [[nodiscard]] TW_DEVICE int* first_row_tiles() const { return table(2); }

  static TW_DEVICE int sum_of_lanes_below(int own) {
    int sum = own;
    TW_UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const int below = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane_index() >= distance) sum += below;
    }
    return sum - own;
  }

  const Params& params_;
};

}  // namespace tilewright::cuda::fused_moe
