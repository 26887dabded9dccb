// Sparse attention on tensor cores, for 16-bit queries and aligned keys.
//
// A head's output is 512 floats, so the eight warps share each row, and cut the work differently in
// each phase:
//
//   Q K       Split-K. A warp takes half of the KV block's keys and a quarter of the dims, and so
//             can keep its part of Q in registers. The partial scores meet in shared memory.
//   softmax   A few threads for each head.
//   P V       A warp takes one panel of the values, which are the tile that Q K has just read.
//
// Meanwhile the next KV block is on its way, and so are the slots of the one after it.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/pdl.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/mma_sync.cuh"
#include "cuda/tile/fragment.cuh"
#include "ops/sparse_attention/portable/work.cuh"

namespace tilewright::cuda::sparse {

template <CacheLayout Layout>
using KeyTile = SharedTile<kBlockKeys, columns_of(Layout)>;

inline constexpr int kDimParts = 4;

template <int Rows, CacheLayout Layout>
struct MmaStorage {
  static constexpr int kPadding = 8;  ///< Spreads a fragment's rows over the banks.

  union {
    KeyTile<Layout> keys[2];
    float sums[Rows][kMaxValueDim + kPadding];  ///< After the last KV block.
  };
  float scores[kDimParts][Rows][kBlockKeys + kPadding];
  std::uint32_t probabilities[Rows][(kBlockKeys + kPadding) / 2];  ///< In pairs.
  float marks[2][kBlockKeys];
  float factors[Rows];  ///< What each row's sums have yet to be multiplied by.
};

template <class Element, int Rows, CacheLayout Layout>
class MmaAttention {
 public:
  using Storage = MmaStorage<Rows, Layout>;

  TW_DEVICE MmaAttention(const Params& params, Storage& storage)
      : params_(params), storage_(storage), work_(params) {}

  TW_DEVICE void run() {
    const Range blocks = work_.blocks;
    lookup_ = work_.look_up(blocks.begin, own_row());
    fetch_queries(storage_.keys[1]);
    fetch_keys(blocks.begin, 0);
    ptx::wait_for_copies();
    loader_.finish(storage_.keys[0], own_row());
    __syncthreads();
    hold_queries(storage_.keys[1]);
    __syncthreads();

    TW_NO_UNROLL for (int block = blocks.begin, stage = 0; block < blocks.end;
                      ++block, stage ^= 1) {
      const bool has_next = block + 1 < blocks.end;
      if (has_next) fetch_keys(block + 1, stage ^ 1);
      score(storage_.keys[stage]);
      __syncthreads();
      softmax(storage_.marks[stage]);
      __syncthreads();
      if (has_values()) accumulate(storage_.keys[stage]);
      if (has_next) loader_.finish(storage_.keys[stage ^ 1], own_row());
      __syncthreads();
    }
    finish();
  }

 private:
  using Tile = KeyTile<Layout>;
  static constexpr int kRowTiles = Rows / 16;
  static constexpr int kRowThreads = kThreads / Rows;  ///< In the softmax.
  static constexpr int kOwnKeys = kBlockKeys / kRowThreads;

  static TW_DEVICE int own_row() { return static_cast<int>(threadIdx.x / 8); }
  static TW_DEVICE int warp() { return static_cast<int>(threadIdx.x / 32); }
  static TW_DEVICE int dim_part() { return warp() % kDimParts; }
  static TW_DEVICE int softmax_row() { return static_cast<int>(threadIdx.x / kRowThreads); }
  static TW_DEVICE bool leads_row() { return threadIdx.x % kRowThreads == 0; }
  [[nodiscard]] TW_DEVICE bool has_values() const {
    return warp() * kPanelColumns < params_.problem.value_dim;
  }

  TW_DEVICE void fetch_queries(Tile& tile) const {
    const SparseAttentionProblem& problem = params_.problem;
    copy_own_row(tile, own_row(), problem.q,
                 problem.q.offset(0, work_.first_head + own_row(), work_.query),
                 work_.has_row(own_row()) ? problem.dim : 0);
  }

  /// A warp's quarter of the dims is 16 columns of each panel.
  static TW_DEVICE std::uint32_t own_dims(const Tile& tile, int first_row) {
    return Tile::shifted(tile.fragment_address(first_row), 16 * dim_part());
  }

  TW_DEVICE void hold_queries(const Tile& tile) {
    TW_UNROLL for (int i = 0; i < kRowTiles; ++i) {
      const std::uint32_t address = own_dims(tile, 16 * i);
      TW_UNROLL for (int panel = 0; panel < Tile::kPanels; ++panel) {
        ptx::load_matrices(queries_[i][panel], address + (panel * Tile::kPanelBytes));
      }
    }
  }

  /// `lookup_` is for this block, and then for the next.
  TW_DEVICE void fetch_keys(int block, int stage) {
    const ListedKey key = work_.resolve(lookup_);
    loader_.start(key, storage_.keys[stage], own_row());
    if (own_column() == 0) storage_.marks[stage][own_row()] = key.mark;
    lookup_ = work_.look_up(block + 1, own_row());
  }

  TW_DEVICE void score(const Tile& tile) {
    const int first_key = 16 * (warp() / kDimParts);
    const std::uint32_t address = own_dims(tile, first_key);
    Accumulator<16> scores[kRowTiles] = {};
    TW_UNROLL for (int panel = 0; panel < Tile::kPanels; ++panel) {
      std::uint32_t keys[4];
      ptx::load_matrices(keys, address + (panel * Tile::kPanelBytes));
      const std::uint32_t upper[2] = {keys[0], keys[2]};
      const std::uint32_t lower[2] = {keys[1], keys[3]};
      TW_UNROLL for (int i = 0; i < kRowTiles; ++i) {
        ptx::mma_sync<Element>(scores[i].values, queries_[i][panel], upper);
        ptx::mma_sync<Element>(scores[i].values + 4, queries_[i][panel], lower);
      }
    }
    store_fragments(scores, storage_.scores[dim_part()], first_key);
  }

  TW_DEVICE void softmax(const float (&marks)[kBlockKeys]) {
    struct alignas(4 * kOwnKeys) Run {
      float values[kOwnKeys];
    };
    const int row = softmax_row();
    const int first_key = static_cast<int>(threadIdx.x % kRowThreads) * kOwnKeys;
    const auto own_run = [&](const float* from) {
      return *reinterpret_cast<const Run*>(from + first_key);
    };

    float logits[kOwnKeys] = {};
    TW_UNROLL for (int part = 0; part < kDimParts; ++part) {
      const Run scores = own_run(storage_.scores[part][row]);
      TW_UNROLL for (int i = 0; i < kOwnKeys; ++i) logits[i] += scores.values[i];
    }
    const Run own_marks = own_run(marks);
    float peak = row_.peak;
    TW_UNROLL for (int i = 0; i < kOwnKeys; ++i) {
      logits[i] = logit_of(logits[i], params_.scale, own_marks.values[i]);
      peak = fmaxf(peak, logits[i]);
    }
    TW_UNROLL for (int distance = 1; distance < kRowThreads; distance *= 2) {
      peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, distance));
    }

    const float factor = weight_of(row_.peak, peak);
    if (leads_row()) storage_.factors[row] = factor;
    row_ = {.peak = peak, .sum = row_.sum * factor};
    TW_UNROLL for (int i = 0; i < kOwnKeys; i += 2) {
      const float even = weight_of(logits[i], peak);
      const float odd = weight_of(logits[i + 1], peak);
      row_.sum += even + odd;
      storage_.probabilities[row][(first_key + i) / 2] = pack<Element>(even, odd);
    }
  }

  TW_DEVICE void accumulate(const Tile& tile) {
    const int lane = lane_index();
    TW_UNROLL for (int i = 0; i < kRowTiles; ++i) {
      const Rescaling rescaling{{storage_.factors[(16 * i) + fragment_row(lane, 0)],
                                 storage_.factors[(16 * i) + fragment_row(lane, 1)]}};
      if (__any_sync(kAllLanes, rescaling.factor[0] != 1.0F || rescaling.factor[1] != 1.0F)) {
        rescaling.apply(sums_[i]);
      }
    }
    TW_UNROLL for (int first_key = 0; first_key < kBlockKeys; first_key += 16) {
      std::uint32_t probabilities[kRowTiles][4];
      TW_UNROLL for (int i = 0; i < kRowTiles; ++i) {
        const auto& row = storage_.probabilities[(16 * i) + (lane % 16)];
        ptx::load_matrices(probabilities[i],
                           ptx::shared_address(&row[(first_key / 2) + (lane / 16 * 4)]));
      }
      const std::uint32_t address = tile.fragment_address(first_key) + (warp() * Tile::kPanelBytes);
      TW_UNROLL for (int column = 0; column < kPanelColumns; column += 16) {
        std::uint32_t values[4];
        ptx::load_matrices_transposed(values, Tile::shifted(address, column));
        TW_UNROLL for (int i = 0; i < kRowTiles; ++i) {
          float* sums = sums_[i].values + (column / 2);
          ptx::mma_sync<Element>(sums, probabilities[i], values);
          ptx::mma_sync<Element>(sums + 4, probabilities[i], values + 2);
        }
      }
    }
  }

  TW_DEVICE void finish() {
    TW_UNROLL for (int distance = 1; distance < kRowThreads; distance *= 2) {
      row_.sum += __shfl_xor_sync(kAllLanes, row_.sum, distance);
    }
    if (leads_row()) storage_.factors[softmax_row()] = work_.close(softmax_row(), row_);
    store_fragments(sums_, storage_.sums, warp() * kPanelColumns);
    __syncthreads();
    work_.store(storage_.sums, storage_.factors);
  }

  template <int Columns, int Pitch>
  static TW_DEVICE void store_fragments(const Accumulator<Columns> (&fragments)[kRowTiles],
                                        float (&to)[Rows][Pitch], int first_column) {
    TW_UNROLL for (int i = 0; i < kRowTiles; ++i) {
      TW_UNROLL for (int half = 0; half < 2; ++half) {
        float* row = to[(16 * i) + fragment_row(lane_index(), half)] + first_column;
        TW_UNROLL for (int j = 0; j < Accumulator<Columns>::kPerRow; j += 2) {
          *reinterpret_cast<float2*>(row + fragment_column(lane_index(), j)) = {
              fragments[i].at(half, j), fragments[i].at(half, j + 1)};
        }
      }
    }
  }

  const Params& params_;
  Storage& storage_;
  const Work<Rows> work_;
  typename Work<Rows>::Lookup lookup_;
  KeyLoader<Element, Layout> loader_;
  std::uint32_t queries_[kRowTiles][Tile::kPanels][4];
  Accumulator<kPanelColumns> sums_[kRowTiles] = {};
  Denominator row_{.peak = -INFINITY, .sum = 0.0F};  ///< The sum is of this thread's keys.
};

/// Registers allow two CTAs of 16 rows on an SM.
constexpr int most_ctas_per_sm(int rows) { return rows <= 16 ? 2 : 1; }

template <class Element, int Rows, CacheLayout Layout>
__global__ void __launch_bounds__(kThreads, most_ctas_per_sm(Rows))
    mma_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) std::byte memory[];
  pdl_prologue();
  MmaAttention<Element, Rows, Layout>(params, *reinterpret_cast<MmaStorage<Rows, Layout>*>(memory))
      .run();
}

}  // namespace tilewright::cuda::sparse
