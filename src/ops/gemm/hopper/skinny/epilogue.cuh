// The epilogue. A tile's sums go through shared memory, so that a thread then has eight neighbouring
// columns of one row. Under split-K that step is also the reduction: the cluster's CTAs own the
// rows in turn, each split stores its sums straight into their owners, and those add them in order.
#pragma once

#include "cuda/ptx/dsmem.cuh"
#include "ops/gemm/activation.cuh"
#include "ops/gemm/hopper/skinny/mainloop.cuh"

namespace tilewright::cuda::skinny_gemm {

template <class Element, int Rows, Shape S, class Policy>
class Epilogue {
 public:
  using TileSums = Sums<Rows, S.subtiles>;

  /// Before the mainloop, which then hides the read of the first residual.
  TW_DEVICE Epilogue(const Params& params, const Policy& policy, Tile tile)
      : params_(params),
        problem_(params.problem),
        policy_(policy),
        batch_(tile.batch),
        column_((tile.column_tile * out_width()) + in_tile()),
        c_(load_c(first_own_row())) {}

  TW_DEVICE void run(TileSums& sums) {
    TW_UNROLL for (float& squares : sums.squares) {
      squares = sum_across_row(squares);
      squares += __shfl_xor_sync(kAllLanes, squares, 4);
    }
    params_.shape.splits == 1 ? stage(sums) : exchange(sums);
    TW_NO_UNROLL for (int own_row = first_own_row(); exists(own_row); own_row += kRowsAtOnce) {
      const Chunk<Element> c = c_;
      c_ = load_c(own_row + kRowsAtOnce);
      finish(own_row, c);
    }
  }

 private:
  using Values = float[kChunkSize];
  static constexpr int kThreadsInRow = S.subtiles * kSubtile / kChunkSize;
  static constexpr int kRowsAtOnce = kConsumerThreads / kThreadsInRow;

  static TW_DEVICE int in_tile() { return static_cast<int>(threadIdx.x % kThreadsInRow) * kChunkSize; }
  static TW_DEVICE int first_own_row() { return static_cast<int>(threadIdx.x / kThreadsInRow); }
  [[nodiscard]] TW_DEVICE int out_width() const { return params_.width >> (problem_.gated() ? 1 : 0); }
  [[nodiscard]] TW_DEVICE int row_of(int own_row) const {
    return (own_row * params_.shape.splits) + split_index();
  }
  [[nodiscard]] TW_DEVICE bool exists(int own_row) const {
    return row_of(own_row) < problem_.rows && in_tile() < out_width() &&
           column_ < problem_.out_columns();
  }
  [[nodiscard]] TW_DEVICE Chunk<Element>& chunk_at(const Matrix& matrix, int own_row) const {
    return *reinterpret_cast<Chunk<Element>*>(static_cast<Element*>(matrix.data) + column_ +
                                              matrix.offset(batch_, row_of(own_row), 0));
  }
  [[nodiscard]] TW_DEVICE Chunk<Element> load_c(int own_row) const {
    Chunk<Element> c{};
    if (problem_.c.data != nullptr && exists(own_row)) c = chunk_at(problem_.c, own_row);
    return c;
  }

  [[nodiscard]] TW_DEVICE float* staged() const {
    return reinterpret_cast<float*>(shared_memory() + params_.shared.sums_start);
  }
  [[nodiscard]] TW_DEVICE int start_of(int split, int own_row) const {
    return ((split * params_.shared.sums_rows) + own_row) * params_.shared.sums_pitch;
  }

  /// Calls to_row(row) for a function that stores a value in a column of that row.
  template <class ToRow>
  TW_DEVICE void scatter(const TileSums& sums, ToRow to_row) const {
    const int first = static_cast<int>(threadIdx.x / 32 * 16) + fragment_row(lane_index(), 0);
    TW_UNROLL for (int i = 0; i < Rows / 4; ++i) {
      const int row = fragment_column(lane_index(), i);
      if (row >= problem_.rows) break;
      const auto store = to_row(row);
      TW_UNROLL for (int j = 0; j < 2 * S.subtiles; ++j) {
        const int column = first + (j / 2 * kSubtile) + (j % 2 * 8);
        if (column < params_.width) store(column, sums.products[j / 2].at(j % 2, i));
      }
    }
    TW_UNROLL for (int i = 0; i < Rows / 16; ++i) {
      const int row = TileSums::row_of_squares(i);
      if (row < problem_.rows && threadIdx.x % 8 == 0) to_row(row)(params_.width, sums.squares[i]);
    }
  }

  TW_DEVICE void stage(const TileSums& sums) const {
    sync_consumer();  // The last tile's sums have been read.
    scatter(sums, [&](int row) {
      return [to = staged() + start_of(0, row)](int column, float value) { to[column] = value; };
    });
    sync_consumer();
  }

  /// A cluster has only one tile, so the owners' buffers are free.
  TW_DEVICE void exchange(const TileSums& sums) const {
    const int splits = params_.shape.splits;
    const int shift = __ffs(splits) - 1;
    const int own_rows = (problem_.rows - split_index() + splits - 1) >> shift;
    ptx::Mbarrier& arrived = barriers().sums;
    if (threadIdx.x == 0) arrived.arrive_expecting(splits * own_rows * (params_.width + 1) * 4);
    scatter(sums, [&](int row) {
      return [owner = ptx::RemoteBuffer(staged(), arrived, row & (splits - 1)),
              start = start_of(split_index(), row >> shift)](int column, float value) {
        owner.store(start + column, value);
      };
    });
    arrived.wait(0);
  }

  TW_DEVICE void finish(int own_row, const Chunk<Element>& c) const {
    // Under a gate a thread takes two runs of b's columns: gates and ups, or sixteen in turn.
    const bool interleaved = problem_.gate.layout == Gate::Layout::kInterleaved;
    const int in_tile_first = interleaved ? 2 * in_tile() : in_tile();
    const int in_tile_second = in_tile_first + (interleaved ? kChunkSize : out_width());

    Values values = {}, ups = {};
    float squares = 0.0F;
    TW_NO_UNROLL for (int split = 0; split < params_.shape.splits; ++split) {
      const float* row = staged() + start_of(split, own_row);
      add(values, 1.0F, *reinterpret_cast<const Chunk<float>*>(row + in_tile_first));
      if (problem_.gated()) {
        add(ups, 1.0F, *reinterpret_cast<const Chunk<float>*>(row + in_tile_second));
      }
      squares += row[params_.width];
    }

    float factor = problem_.alpha;
    if (problem_.norm.exists()) {
      factor *= rsqrtf(quick_quotient(squares, static_cast<float>(problem_.k)) + problem_.norm.eps);
    }
    TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
      values[i] *= factor;
      ups[i] *= factor;
    }
    if (problem_.bias.data != nullptr) {
      const int first = problem_.gated() ? problem_.gate_column(column_) : column_;
      add_bias(values, first);
      if (problem_.gated()) {
        add_bias(ups, interleaved ? first + kChunkSize : problem_.up_column(column_));
      }
    }

    if (problem_.gated()) {
      if (interleaved) deinterleave(values, ups);
      apply_gate(problem_, values, ups);
    } else {
      add(values, problem_.beta, c);
      activate(problem_, values);
    }
    TW_UNROLL for (float& value : values) value *= policy_.output_weight(batch_);
    chunk_at(problem_.out, own_row) = Chunk<Element>::from(values);
  }

  TW_DEVICE void add_bias(Values& values, int column) const {
    const Matrix& bias = problem_.bias;
    TW_NO_UNROLL for (int segment = 0; segment < params_.segments; ++segment) {
      const Element* row =
          static_cast<Element*>(bias.data) + (policy_.matrix_of_b(batch_, segment) * bias.batch);
      add(values, policy_.bias_weight(batch_, segment),
          *reinterpret_cast<const Chunk<Element>*>(row + column));
    }
  }

  template <class Stored>
  static TW_DEVICE void add(Values& values, float weight, Chunk<Stored> chunk) {
    Values terms;
    chunk.to(terms);
    TW_UNROLL for (int i = 0; i < kChunkSize; ++i) values[i] = fmaf(weight, terms[i], values[i]);
  }

  static TW_DEVICE void deinterleave(Values& first, Values& second) {
    float both[2 * kChunkSize];
    TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
      both[i] = first[i];
      both[kChunkSize + i] = second[i];
    }
    TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
      first[i] = both[2 * i];
      second[i] = both[(2 * i) + 1];
    }
  }

  const Params& params_;
  const GemmProblem& problem_;
  const Policy& policy_;
  int batch_, column_;  ///< Of the output.
  Chunk<Element> c_;
};

}  // namespace tilewright::cuda::skinny_gemm
