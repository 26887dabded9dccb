// RoPE on any GPU. A thread turns eight pairs of one head, which are two chunks in either layout.
// It asks for them before it follows the token's position into the table, so the two waits overlap.
#include <cmath>
#include <cstdint>
#include <memory>

#include "core/divisor.h"
#include "cuda/pdl.cuh"
#include "cuda/tile/chunk.cuh"
#include "cuda/tile/row_walk.cuh"
#include "ops/rope/op.h"

namespace tilewright::cuda {
namespace {

struct RopeParams {
  RopeProblem problem;
  RowWalk walk;
  Divisor heads;
};

struct Angles {
  float cos[kChunkSize], sin[kChunkSize];
};

/// From `pair` on. A position outside the table gives NaN.
template <class Element>
TW_DEVICE Angles load_angles(const RopeProblem& problem, std::int64_t position, int pair) {
  const Matrix& table = problem.cos_sin;
  const int count = problem.in_table(position) ? problem.pairs - pair : 0;
  const std::int64_t cos_at = table.offset(0, count > 0 ? position : 0, pair);
  const std::int64_t sin_at = cos_at + (problem.pairs * table.column);
  Angles angles;
  const auto convert = [&](const auto& cos, const auto& sin) {
    cos.to(angles.cos);
    sin.to(angles.sin);
  };
  if (count > 0 && table.dtype == DType::kFloat32) {
    convert(Chunk<float>::load(table, cos_at, count), Chunk<float>::load(table, sin_at, count));
  } else if (count > 0 && table.dtype == problem.q.dtype) {
    convert(Chunk<Element>::load(table, cos_at, count), Chunk<Element>::load(table, sin_at, count));
  } else {
    TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
      angles.cos[i] = i < count ? load_float(table, cos_at + (i * table.column)) : NAN;
      angles.sin[i] = i < count ? load_float(table, sin_at + (i * table.column)) : NAN;
    }
  }
  return angles;
}

template <class Element, bool Interleaved>
TW_DEVICE void rotate_chunks(const RopeProblem& problem, int token, int head, int pair) {
  const Strided& tensor = problem.tensor_of(head);
  const int left = problem.pairs - pair;
  const std::int64_t first = problem.pair_at(token, head, pair);
  const std::int64_t offsets[2] = {
      first, first + ((Interleaved ? kChunkSize : problem.pairs) * tensor.column)};
  const int counts[2] = {Interleaved ? 2 * left : left,
                         Interleaved ? (2 * left) - kChunkSize : left};

  Chunk<Element> chunks[2];
  TW_UNROLL for (int i = 0; i < 2; ++i) {
    chunks[i] = Chunk<Element>::load(tensor, offsets[i], counts[i]);
  }
  const Angles angles = load_angles<Element>(problem, problem.positions.at(token), pair);

  float values[2][kChunkSize];
  TW_UNROLL for (int i = 0; i < 2; ++i) chunks[i].to(values[i]);
  TW_UNROLL for (int i = 0; i < kChunkSize; ++i) {
    const int a = Interleaved ? 2 * i : i;
    const int b = a + (Interleaved ? 1 : kChunkSize);
    rotate_pair(values[a / kChunkSize][a % kChunkSize], values[b / kChunkSize][b % kChunkSize],
                angles.cos[i], angles.sin[i]);
  }
  TW_UNROLL for (int i = 0; i < 2; ++i) {
    Chunk<Element>::from(values[i]).store(tensor, offsets[i], counts[i]);
  }
}

template <class Element, bool Interleaved>
__global__ void __launch_bounds__(RowWalk::kThreads)
    rope_kernel(const __grid_constant__ RopeParams params) {
  pdl_prologue();
  params.walk.for_each_row([&](std::int64_t wide_row) {
    const auto row = static_cast<int>(wide_row);
    params.walk.for_each_chunk(params.problem.pairs, [&](std::int64_t pair) {
      rotate_chunks<Element, Interleaved>(params.problem, row / params.heads, row % params.heads,
                                          static_cast<int>(pair));
    });
  });
}

template <class Element>
auto kernel_for(const RopeProblem& problem) {
  return problem.interleaved ? rope_kernel<Element, true> : rope_kernel<Element, false>;
}

class RopeOperator final : public RowOperator<RopeProblem> {
 public:
  RopeOperator() : RowOperator({.name = "portable.rope", .backend = Backend::kPortable}) {}

  [[nodiscard]] double cost(const RopeProblem& problem, const Target& /*target*/) const override {
    return microseconds_to_move(4.0 * problem.tokens * problem.heads() * problem.pairs *
                                size_of(problem.q.dtype));
  }

  void run(const RopeProblem& problem, const Launch& launch) const override {
    const RowWalk walk(std::int64_t{problem.tokens} * problem.heads(), problem.pairs);
    auto* kernel = kernel_for<float>(problem);
    if (problem.q.dtype == DType::kFloat16) kernel = kernel_for<Half>(problem);
    if (problem.q.dtype == DType::kBFloat16) kernel = kernel_for<BFloat16>(problem);
    launch_with_pdl(kernel, walk.shape(), launch,
                    {.problem = problem, .walk = walk, .heads = Divisor(problem.heads())});
  }
};

}  // namespace

void add_portable_operators(OperatorList<RopeProblem>& list) {
  list.push_back(std::make_unique<RopeOperator>());
}

}  // namespace tilewright::cuda
