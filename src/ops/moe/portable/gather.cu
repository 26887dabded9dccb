// Sorts an expert layer's choices, and copies their tokens into that order. A choice's row is the
// number of choices that sort before it, so both ways of finding it just count: they need no
// atomics and no workspace, and take any number of experts.
#include <cstdint>
#include <memory>

#include "cuda/pdl.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/row_walk.cuh"
#include "ops/moe/op.h"
#include "ops/moe/portable/choices.cuh"
#include "ops/quantize/block_scale.cuh"

namespace tilewright::cuda {
namespace {

constexpr int kSortWarps = 32;

struct GatherParams : Choices {
  RowWalk walk;  ///< Over the tokens.

  /// Choices that name no expert have the last rows, which no GEMM needs. But rows that end inside
  /// a 16-byte vector may be repacked, all of them, and none should be read unwritten.
  [[nodiscard]] TW_DEVICE bool fills_unused_rows() const {
    return problem.hidden * size_of(problem.rows.dtype) % 16 != 0;
  }

  /// Padded to whole scale blocks of 128, as half a warp must find its scales together.
  [[nodiscard]] TW_HOST_DEVICE int width() const { return round_up(problem.hidden, kScaleBlock); }
};

/// Reads and rounds a chunk of a token once. for_each_row(write) then calls write(row).
template <class Element, class ForEachRow>
TW_DEVICE void copy_chunk(const GatherProblem& problem, std::int64_t token, std::int64_t column,
                          ForEachRow for_each_row) {
  const Matrix& rows = problem.rows;
  const auto count = static_cast<int>(problem.hidden - column);
  const auto chunk = Chunk<Element>::load(problem.x, problem.x.offset(0, token, column), count);
  if (rows.dtype == problem.x.dtype) {
    for_each_row([&](int row) { chunk.store(rows, rows.offset(0, row, column), count); });
    return;
  }
  float values[kChunkSize];
  chunk.to(values);
  const float scale = find_block_scale(values, DType::kFloat8E4M3, problem.block);
  divide(values, scale);
  const auto rounded = Chunk<Float8E4M3>::from(values);
  if (problem.token_of_row != nullptr) {  // The threads of a scale block share out its copies.
    rounded.store(rows, rows.offset(0, token, column), count);
    const auto in_block = static_cast<int>(column) & (problem.block - 1);
    if (column - in_block >= problem.hidden) return;
    TW_NO_UNROLL for (int k = in_block / kChunkSize; k < problem.top_k;
                      k += problem.block / kChunkSize) {
      const int row = problem.row_of_choice[(token * problem.top_k) + k];
      if (row >= 0) block_scale_at(problem.scales, 0, row, column, problem.block) = scale;
    }
    return;
  }
  for_each_row([&](int row) {
    rounded.store(rows, rows.offset(0, row, column), count);
    if (starts_block(column, problem.hidden, problem.block)) {
      block_scale_at(problem.scales, 0, row, column, problem.block) = scale;
    }
  });
}

/// The whole step for few choices. It has a CTA for each choice, and then one for each expert.
template <class Element>
__global__ void __launch_bounds__(RowWalk::kThreads)
    gather_few_kernel(const __grid_constant__ GatherParams params) {
  const GatherProblem& problem = params.problem;
  const int thread = static_cast<int>(threadIdx.x);
  const int choice = static_cast<int>(blockIdx.x);
  const int token = choice / params.top_k;
  const bool copies = choice < params.choices;
  if (copies && thread * kChunkSize < problem.hidden) {
    ptx::prefetch(static_cast<const Element*>(problem.x.data) +
                  problem.x.offset(0, token, thread * kChunkSize));
  }
  pdl_prologue();

  constexpr int kPasses = kFewChoices / RowWalk::kThreads;
  int others[kPasses];
  TW_UNROLL for (int i = 0; i < kPasses; ++i) {
    others[i] = params.expert_of(thread + (i * RowWalk::kThreads));
  }
  // An expert's rows end where a choice after all the real ones would go.
  const int expert = copies ? params.expert_of(choice) : choice - params.choices;
  int row = 0;
  TW_UNROLL for (int i = 0; i < kPasses; ++i) {
    const bool earlier = thread + (i * RowWalk::kThreads) < choice;
    row += __syncthreads_count(others[i] < expert || (others[i] == expert && earlier));
  }

  if (!copies) {
    if (thread == 0) problem.offsets[expert] = row;
    return;
  }
  if (thread == 0 && expert < problem.experts) params.place(choice, row);
  if (thread == 0 && expert == problem.experts) problem.row_of_choice[choice] = -1;
  if (expert == problem.experts && !params.fills_unused_rows()) return;
  TW_NO_UNROLL for (int column = thread * kChunkSize; column < params.width();
                    column += RowWalk::kThreads * kChunkSize) {
    copy_chunk<Element>(problem, token, column, [&](auto write) { write(row); });
  }
}

/// A CTA places one expert's choices. Each warp counts through its share of all the ids, and
/// then hands out rows. One more CTA marks the choices that name no expert.
__global__ void __launch_bounds__(32 * kSortWarps)
    sort_kernel(const __grid_constant__ GatherParams params) {
  constexpr int kBatch = 8;  // Loads in flight for each thread.
  __shared__ int lower_in[kSortWarps], own_in[kSortWarps];
  const GatherProblem& problem = params.problem;
  const int expert = static_cast<int>(blockIdx.x);
  const int warp = static_cast<int>(threadIdx.x / 32);
  const int lane = lane_index();
  const int share = round_up(ceil_div(params.choices, kSortWarps), 32 * kBatch);
  const int end = min((warp + 1) * share, params.choices);
  const auto for_each_choice = [&](auto visit) {
    TW_NO_UNROLL for (int first = warp * share; first < end; first += 32 * kBatch) {
      int experts[kBatch];
      params.experts_of(first + lane, 32, experts);
      TW_UNROLL for (int i = 0; i < kBatch; ++i) visit(first + (32 * i) + lane, experts[i]);
    }
  };
  pdl_prologue();

  if (expert == problem.experts) {
    for_each_choice([&](int choice, int chosen) {
      if (chosen == expert && choice < params.choices) problem.row_of_choice[choice] = -1;
    });
    return;
  }

  int lower = 0;
  int own = 0;
  unsigned matches = 0;  // A bit for each of the thread's ids, unless it has too many.
  for_each_choice([&](int choice, int chosen) {
    matches |= (chosen == expert ? 1U : 0U) << ((choice - (warp * share)) / 32 % 32);
    lower += chosen < expert ? 1 : 0;
    own += chosen == expert ? 1 : 0;
  });
  lower = __reduce_add_sync(kAllLanes, lower);
  own = __reduce_add_sync(kAllLanes, own);
  if (lane == 0) {
    lower_in[warp] = lower;
    own_in[warp] = own;
  }
  __syncthreads();

  int row = __reduce_add_sync(kAllLanes, lower_in[lane] + (lane < warp ? own_in[lane] : 0));
  if (warp == kSortWarps - 1 && lane == 0) problem.offsets[expert] = row + own;
  if (own == 0) return;
  const auto hand_out = [&](int choice, bool takes) {
    const unsigned takers = __ballot_sync(kAllLanes, takes);
    if (takes) params.place(choice, row + __popc(takers & ((1U << lane) - 1)));
    row += __popc(takers);
  };
  if (share > 32 * 32) {
    return for_each_choice([&](int choice, int chosen) { hand_out(choice, chosen == expert); });
  }
  for (unsigned left = __reduce_or_sync(kAllLanes, matches); left != 0; left &= left - 1) {
    const int nth = __ffs(static_cast<int>(left)) - 1;
    hand_out((warp * share) + (32 * nth) + lane, ((matches >> nth) & 1) != 0);
  }
}

/// After sort_kernel: reads each token once, and writes it to the rows of all its choices.
template <class Element>
__global__ void __launch_bounds__(RowWalk::kThreads)
    spread_kernel(const __grid_constant__ GatherParams params) {
  const GatherProblem& problem = params.problem;
  pdl_prologue();
  const int first_unused =
      params.fills_unused_rows() ? problem.offsets[problem.experts - 1] : params.choices;
  params.walk.for_each_row([&](std::int64_t token) {
    const std::int32_t* rows = problem.row_of_choice + (token * problem.top_k);
    params.walk.for_each_chunk(params.width(), [&](std::int64_t column) {
      copy_chunk<Element>(problem, token, column, [&](auto write) {
        TW_NO_UNROLL for (int k = 0; k < problem.top_k; ++k) {
          if (rows[k] >= 0) write(rows[k]);
          const auto own = static_cast<int>((token * problem.top_k) + k);
          if (own >= first_unused) write(own);
        }
      });
    });
  });
}

template <class Element>
void gather(const GatherProblem& problem, const Launch& launch) {
  const GatherParams params{Choices(problem),
                            RowWalk(problem.tokens, round_up(problem.hidden, kScaleBlock))};
  if (params.choices <= kFewChoices) {
    launch_with_pdl(gather_few_kernel<Element>,
                    grid_of(params.choices + problem.experts, RowWalk::kThreads), launch, params);
    return;
  }
  launch_with_pdl(sort_kernel, grid_of(problem.experts + 1, 32 * kSortWarps), launch, params);
  if (problem.rows.data == nullptr) return;
  launch_with_pdl(spread_kernel<Element>, params.walk.shape(), launch, params);
}

class GatherOperator final : public RowOperator<GatherProblem> {
 public:
  GatherOperator()
      : RowOperator({.name = "portable.gather",
                     .backend = Backend::kPortable,
                     .features = kSmallScaleBlocks}) {}

  [[nodiscard]] double cost(const GatherProblem& problem, const Target& /*target*/) const override {
    if (problem.rows.data == nullptr) return microseconds_to_move(0);
    const double copies =
        (problem.token_of_row != nullptr ? 1.0 : problem.top_k) * size_of(problem.rows.dtype);
    return microseconds_to_move((size_of(problem.x.dtype) + copies) * problem.tokens *
                                problem.hidden);
  }

  void run(const GatherProblem& problem, const Launch& launch) const override {
    if (problem.x.dtype == DType::kFloat16) return gather<Half>(problem, launch);
    if (problem.x.dtype == DType::kBFloat16) return gather<BFloat16>(problem, launch);
    gather<float>(problem, launch);
  }
};

}  // namespace

void add_portable_operators(OperatorList<GatherProblem>& list) {
  list.push_back(std::make_unique<GatherOperator>());
}

}  // namespace tilewright::cuda
